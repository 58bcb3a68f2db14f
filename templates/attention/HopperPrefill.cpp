#include "templates/attention/HopperPipeline.h"
#include "templates/attention/PrefillTiles.h"
#include "templates/attention/Templates.h"

#include <fmt/format.h>

namespace treadle {
namespace {

constexpr int blockSlots = 4;
constexpr int blockWords = 5;
/// More than the rings can take.
constexpr int ringBytes = 1024;

/// The registers of a producer's thread and of a consumer's. The scheduler needs more than 40 to
/// walk ragged requests or to scan a table, and gets them if the consumers' tiles leave room.
std::pair<int, int> registerShares(const AttentionProblem &problem,
                                   const HopperSchedule &schedule) {
  if (schedule.consumers() == 3)
    return {32, 160};
  const bool isBusy =
      problem.q.isRagged() || !problem.op.getBounds().getOps<attn::ReadRangeOp>().empty();
  if (isBusy && tileRegisters(problem, schedule) <= 176)
    return {56, 224};
  return {40, 232};
}

using Role = std::function<void()>;

/// Gives each warp from `first` on a role. The branches nest, because ptxas takes a role that
/// follows another for divergent.
void assignRoles(KernelBuilder &b, Val warp, llvm::ArrayRef<Role> roles, int first = 0) {
  if (roles.size() == 1)
    b.when(warp == first, roles.front());
  else
    b.when(warp == first, roles.front(),
           [&] { assignRoles(b, warp, roles.drop_front(), first + 1); });
}

std::vector<attn::ReadOp> stagedReads(const AttentionProblem &problem,
                                      const HopperSchedule &schedule) {
  return schedule.stageTables ? readsByKey(problem) : std::vector<attn::ReadOp>();
}

} // namespace

int tileRegisters(const AttentionProblem &problem, const HopperSchedule &schedule) {
  return schedule.keys * 3 / 4 + problem.v.paddedDim() / 2 +
         (schedule.queryInRegisters ? problem.q.paddedDim() / 4 : 0);
}

HopperPipeline::HopperPipeline(KernelBuilder &b, const AttentionProblem &problem,
                               const HopperSchedule &schedule)
    : b(b), problem(problem), schedule(schedule),
      q(b.alloc(problem.operandType, schedule.rows, problem.q.paddedDim(), schedule.queryBuffers)),
      k(b.alloc(problem.operandType, schedule.keys, problem.k.paddedDim(), schedule.stages)),
      v(b.alloc(problem.operandType, schedule.keys, problem.v.paddedDim(), schedule.stages)),
      tables(b, stagedReads(problem, schedule), schedule.keys),
      queries(b.ring(schedule.queryBuffers, tileWords, schedule.consumers())),
      keys(b.ring(schedule.stages, 1, schedule.consumers(), schedule.cluster)),
      values(b.ring(schedule.stages, 0, schedule.consumers(), schedule.cluster)),
      blocks(b.ring(blockSlots, blockWords, tables.empty() ? 2 : 3)),
      tails(b.ring(schedule.stages, 0, 1, schedule.cluster)) {
  if (!tables.empty())
    entries = b.ring(StagedTables::slots, 0, schedule.consumers() * warpsPerGroup);
}

std::vector<Val> HopperPipeline::messageOf(const QueryTile &tile) {
  const Request &request = tile.request;
  return {request.index, request.qStart, request.qLen,   request.kvStart,
          request.kvLen, tile.firstHead, tile.firstToken};
}

std::vector<Val> HopperPipeline::noTile() const {
  const Val zero = b.i32(0);
  return messageOf(
      {{b.i32(-1), zero, zero, zero, zero}, zero, b.i32(-schedule.rows), zero, schedule.pack});
}

QueryTile HopperPipeline::tileOf(llvm::ArrayRef<Val> message) const {
  // What is known without the message stays a constant, and takes no register.
  const Val zero = b.i32(0);
  return {{message[0], problem.q.isRagged() ? message[1] : zero,
           problem.q.isRagged() ? message[2] : b.param32(problem.q.rowCount()),
           problem.k.isRagged() ? message[3] : zero, message[4]},
          message[5],
          message[6],
          zero,
          schedule.pack};
}

int sharedBytes(const AttentionProblem &problem, const HopperSchedule &schedule) {
  return schedule.queryBuffers * sharedBytesOf(schedule.rows, problem.q.dim, 2) +
         schedule.stages * (sharedBytesOf(schedule.keys, problem.k.dim, 2) +
                            sharedBytesOf(schedule.keys, problem.v.dim, 2)) +
         StagedTables::sharedBytes(stagedReads(problem, schedule), schedule.keys) + ringBytes;
}

void emitHopperPrefill(mlir::ModuleOp module, const AttentionProblem &problem,
                       const HopperSchedule &schedule, int skipTokens) {
  const int consumers = schedule.consumers();
  const TableRanges tables(module, problem.op);
  KernelBuilder b(module, problem.op.getName().str() + "_prefill",
                  (1 + consumers) * tile::warpgroupSize, 1,
                  fmt::format("min(max($sms / {0}, 1), {1}) * {0}", schedule.cluster,
                              PrefillTiles::mostTiles(problem, schedule.clusterRows(), schedule)));
  b.kernel().setClusterSize(schedule.cluster);
  if (schedule.cluster == 1)
    b.kernel().setCounterBytes("4");
  const HopperPipeline pipeline(b, problem, schedule);
  b.syncCluster();

  std::vector<Role> producers{[&] { emitScheduler(pipeline, tables, skipTokens); },
                              [&] { emitKeyLoader(pipeline); }, [&] { emitValueLoader(pipeline); }};
  if (!pipeline.tables.empty())
    producers.emplace_back([&] { emitTableLoader(pipeline); });
  const std::pair<int, int> registers = registerShares(problem, schedule);
  const Val warp = b.warp();
  b.when(
      warp < warpsPerGroup,
      [&] {
        b.setRegisters(registers.first);
        assignRoles(b, warp, producers);
      },
      [&] {
        b.setRegisters(registers.second);
        emitConsumer(pipeline, warp - warpsPerGroup);
      });
}

} // namespace treadle
