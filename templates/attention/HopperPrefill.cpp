#include "templates/attention/HopperPipeline.h"
#include "templates/attention/PrefillTiles.h"
#include "templates/attention/Templates.h"

#include <fmt/format.h>

namespace treadle {
namespace {

constexpr int widenerRegisters = 40;

/// The registers of a producer's thread and of a consumer's. The scheduler needs more than 40 to
/// walk ragged requests or to scan a table, and gets them if the consumers' tiles leave room.
std::pair<int, int> registerShares(const AttentionProblem &problem,
                                   const HopperSchedule &schedule) {
  if (problem.hasNarrowCache())
    return {56, 208};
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

} // namespace

int tileRegisters(const AttentionProblem &problem, const HopperSchedule &schedule) {
  return schedule.keys * 3 / 4 + problem.v.paddedDim() / 2 +
         (schedule.queryInRegisters ? problem.q.paddedDim() / 4 : 0);
}

void emitHopperPrefill(mlir::ModuleOp module, const AttentionProblem &problem,
                       const HopperSchedule &schedule, int skipTokens) {
  const int helpers = problem.hasNarrowCache() ? 2 : 1;
  const TableRanges tables(module, problem.op);
  KernelBuilder b(module, problem.op.getName().str() + "_prefill",
                  (helpers + schedule.consumers()) * tile::warpgroupSize, 1,
                  fmt::format("min(max($sms / {0}, 1), {1}) * {0}", schedule.cluster,
                              PrefillTiles::mostTiles(problem, schedule.clusterRows(), schedule)));
  b.kernel().setClusterSize(schedule.cluster);
  if (schedule.cluster == 1)
    b.kernel().setCounterBytes("4");
  const HopperPipeline pipeline(b, problem, schedule);
  b.syncCluster();

  std::vector<Role> producers{[&] { emitScheduler(pipeline, tables, skipTokens); },
                              [&] { emitLoader(pipeline, pipeline.k); },
                              [&] { emitLoader(pipeline, pipeline.v); }};
  if (!pipeline.tables.empty())
    producers.emplace_back([&] { emitTableLoader(pipeline); });
  const std::pair<int, int> registers = registerShares(problem, schedule);
  const Val warp = b.warp();
  const auto consume = [&] {
    b.setRegisters(registers.second);
    emitConsumer(pipeline, warp - helpers * warpsPerGroup);
  };
  const auto widen = [&] {
    b.setRegisters(widenerRegisters);
    emitWideners(pipeline, warp - warpsPerGroup);
  };
  b.when(
      warp < warpsPerGroup,
      [&] {
        b.setRegisters(registers.first);
        assignRoles(b, warp, producers);
      },
      [&] {
        if (problem.hasNarrowCache())
          b.when(warp < helpers * warpsPerGroup, widen, consume);
        else
          consume();
      });
}

} // namespace treadle
