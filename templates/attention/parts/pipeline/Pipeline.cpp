// With `overlapTiles` a consumer's every step has two products, of this block's K and of the last
// block's V. So its first step meets an empty slot of V, and its last an empty slot of K.
#include "templates/attention/parts/pipeline/Pipeline.h"

#include "templates/attention/parts/Epilogue.h"
#include "templates/attention/parts/LoadQuery.h"
#include "templates/attention/parts/UnseenKeys.h"
#include "templates/attention/parts/splits/Parts.h"

#include <numeric>

namespace treadle::templates {
namespace {

constexpr int blockSlots = 4;

/// A tile none of whose rows is valid.
TileMessage noTile(KernelBuilder &b, const AttentionProblem &problem, const HopperSchedule &s) {
  const Val zero = b.i32(0);
  const Val queries = problem.q.isRagged() ? zero : b.param32(problem.q.rowCount());
  return {TileGrid(problem, s.rows, s)
              .startingAt({b.i32(-1), zero, queries, zero, zero}, zero, b.i32(-s.rows)),
          &problem, s.splitBlocks == 0 ? Destination() : Destination::result(b)};
}

/// Warpgroups that read V, and the message of a tile.
int allConsumers(const AttentionProblem &problem, const HopperSchedule &s) {
  return problem.isWide() ? 2 : s.consumers();
}

} // namespace

Variables TileMessage::variables() {
  Request &request = tile.request;
  return {request.index,
          problem->q.isRagged() ? Variables{request.qStart, request.qLen} : Variables(),
          problem->k.isRagged() ? request.kvStart : Variables(),
          request.kvLen,
          tile.firstHead,
          tile.firstToken,
          destination.word.isAbsent() ? Variables() : destination.word};
}

Variables BlockMessage::variables() {
  return {place(), mayMeetUnseenKeys(*owner.problem) || owner.problem->listsKeys() || stagesPairs
                       ? owner.variables()
                       : Variables()};
}

int boxRows(const AttentionProblem &problem, const HopperSchedule &schedule) {
  return Operands(problem).quantizesKeysAndValues ? schedule.keys
                                                  : std::gcd(problem.pageSize, schedule.keys);
}

int widenedStreams(const AttentionProblem &problem) {
  const Operands operands(problem);
  return (problem.k.elementBytes() == 1 && !operands.scoresBytes() ? 1 : 0) +
         (problem.v.elementBytes() == 1 && !operands.weighsBytes() ? 1 : 0);
}

Pipeline::Pipeline(KernelBuilder &b, const AttentionProblem &problem,
                   const HopperSchedule &schedule, const PipelineInputs &inputs)
    : b(b), problem(problem), schedule(schedule), splits(inputs.splits), copies(inputs.copies),
      operands(problem),
      queryTiles_(b.alloc(operands.q, schedule.rows, operands.depth, schedule.queryBuffers)),
      keyTiles_(allocate(true)), valueTiles_(holdsValuesInKeys() ? keyTiles_ : allocate(false)),
      weights(problem.isWide() ? b.alloc(problem.operandType, schedule.rows, schedule.keys)
                               : Val()),
      factors(problem.isWide() ? b.alloc(b.f32Type(), warpRows, tile::warpSize) : Val()),
      blockSteps(
          operands.quantizesKeysAndValues
              ? b.alloc(b.f32Type(),
                        roundUp(schedule.stages * QuantizedCopies::stepRows(schedule.keys), 8),
                        QuantizedCopies::stepColumns)
              : Val()),
      tables(b, schedule.stageTables ? readsByKey(problem) : std::vector<attn::ReadOp>(),
             schedule.keys),
      steps(b, problem, schedule.keys),
      distances(b, problem,
                schedule.stagePairs != 0 ? termsByDistance(problem) : std::vector<mlir::Value>(),
                schedule.rows / schedule.pack, schedule.pack, schedule.keys),
      matrices(b, problem,
               schedule.stagePairs != 0 && !schedule.speculative
                   ? readsOfMatrices(problem, schedule.pack)
                   : std::vector<attn::ReadOp>(),
               {schedule.consumers(), schedule.pack, schedule.keys, schedule.stagePairs,
                schedule.overlapTiles}),
      queries(b,
              {.slots = schedule.queryBuffers,
               .readers = allConsumers(problem, schedule),
               .trails = true},
              noTile(b, problem, schedule), queryTiles_),
      k(connect(true, keyTiles_)), v(holdsValuesInKeys() ? k : connect(false, valueTiles_)),
      blocks(b, {.slots = blockSlots, .readers = blockReaders(), .trails = true},
             {{b.i32(-1)},
              b.i32(0),
              b.i32(0),
              b.i32(0),
              b.i32(0),
              {queries.filler().tile, &problem},
              stagesPairs()}),
      held(b, {.slots = schedule.stages, .readers = 1}, {{}, false}) {
  if (!tables.empty() || !steps.empty() || !distances.empty())
    entries.emplace(
        b,
        ChannelShape{.slots = distances.empty() ? StagedTables::slots : StagedDistances::slots,
                     .readers = schedule.consumers() * warpsPerGroup,
                     .trails = schedule.overlapTiles},
        BlockLabel{{}, false});
}

int Pipeline::blockReaders() const {
  if (widensAsItLoads(problem))
    return wideningLoaders;
  if (holdsValuesInKeys() && loadsByTma(problem))
    return 1;
  return (operands.weighsBytes() ? 1 : 2) + (hasTableWarp() ? 1 : 0);
}

int Pipeline::convertersPerStream() const {
  if (operands.weighsBytes())
    return hasTableWarp() ? 1 : 2;
  return warpsPerGroup / widenedStreams(problem);
}

Val Pipeline::stepsOf(const Cursor &cursor) const {
  const int rows = QuantizedCopies::stepRows(schedule.keys);
  return b.viewRows(blockSteps, k.ready[cursor].index() * rows, rows);
}

Pipeline::StreamTiles Pipeline::allocate(bool isKeys) {
  const HeadsTensor &tensor = isKeys ? problem.k : problem.v;
  const auto tilesOf = [&](mlir::Type element) {
    return b.alloc(element, schedule.keys, tensor.paddedDim(), schedule.stages);
  };
  if (isKeys && operands.scoresBytes())
    return {b.alloc(operands.k, schedule.keys, operands.depth, schedule.stages)};
  if (!isKeys && operands.weighsBytes())
    return {b.alloc(operands.v, tensor.paddedDim(), schedule.keys, schedule.stages),
            tilesOf(operands.v)};
  if (widensAsItLoads(problem))
    return {tilesOf(operands.k)};
  if (tensor.hasNibbles)
    return {tilesOf(isKeys ? operands.k : operands.v),
            b.alloc(tensor.element, schedule.keys, tensor.columns(), schedule.stages)};
  return {tilesOf(isKeys ? operands.k : operands.v),
          tensor.elementBytes() == 1 ? tilesOf(tensor.element) : Val()};
}

Stream Pipeline::connect(bool isKeys, const StreamTiles &tiles) {
  const bool readsCopy = copies && operands.quantizesKeysAndValues;
  const HeadsTensor &tensor =
      readsCopy ? (isKeys ? copies->k : copies->v) : (isKeys ? problem.k : problem.v);
  const int teams = operands.quantizesKeysAndValues ? warpsPerGroup : 1;
  const ChannelShape shape{.slots = schedule.stages,
                           .readers = isKeys && !holdsValuesInKeys()
                                          ? schedule.consumers() * teams
                                          : allConsumers(problem, schedule),
                           .leads = schedule.overlapTiles && !isKeys,
                           .trails = schedule.overlapTiles && isKeys};
  Stream stream{tensor, isKeys, {b, shape, {{b.i32(0)}, isKeys || problem.isWide()}, tiles.ready}};
  if (!tiles.narrow.isAbsent())
    stream.narrow.emplace(
        b, ChannelShape{.slots = schedule.stages, .readers = convertersPerStream(), .trails = true},
        BlockLabel{{b.i32(-1)}, true}, tiles.narrow);
  return stream;
}

int Pipeline::sharedBytes(const AttentionProblem &problem, const HopperSchedule &schedule) {
  return sharedBytesAfter(problem.op.getContext(), tile::warpgroupSize, [&](KernelBuilder &b) {
    const Pipeline pipeline(b, problem, schedule, {});
  });
}

/// A thread has few columns, so that what depends on the channel alone, such as RoPE's frequency,
/// is seldom computed.
void Pipeline::computeQuery(const QueryTile &tile, const Cursor &cursor, Val warp,
                            Val barrier) const {
  constexpr Layout layout{tile::warpSize, 16, 4};
  constexpr int rows = 8;
  loadQuery(b, problem, tile, {warp * warpRows, (warp + 1) * warpRows, rows, rows, layout},
            queries[cursor].tile());
  b.fence();
  b.barrier(barrier, tile::warpgroupSize);
}

void Pipeline::write(const TileMessage &message, Val warp, const Partial &part, int firstChannel,
                     std::optional<int> sharedBarrier) const {
  const QueryTile &tile = message.tile;
  const Val firstRow = warp * warpRows;
  const auto writeWhole = [&] {
    writeResult(b, problem, tile, tile.rows(problem, b.rowIndices(firstRow, warpRows, fragment)),
                part, firstChannel);
  };
  if (!splits)
    return writeWhole();
  b.when(message.destination.isResult(), writeWhole, [&] {
    const Parts parts(b, *splits);
    parts.store(tile, message.destination, part, firstRow, firstChannel);
    const int rows = sharedBarrier ? warpRows / 2 : warpRows;
    parts.foldSegment(tile, message.destination, firstRow + (firstChannel == 0 ? 0 : rows), rows,
                      [&] {
                        b.barrier(sharedBarrier.value_or(0),
                                  sharedBarrier ? 2 * tile::warpgroupSize : tile::warpSize);
                      });
  });
}

Scoring Pipeline::scoringOf(const QueryRows &rows, Val warp, const Cursor &cursor) const {
  const auto supply = [this, warp, &cursor](Expression &expression) {
    if (!entries)
      return;
    const Val slot = (*entries)[cursor].index();
    tables.supply(expression, slot);
    if (!distances.empty())
      distances.supply(expression, slot, b.rowIndices(warp * warpRows, warpRows, fragment));
  };
  return {b, problem, rows, supply, matrices.supplyFor(warp, cursor)};
}

BlockMessage Pipeline::receiveBlock(const Cursor &cursor) const {
  BlockMessage message = blocks[cursor].wait();
  // ptxas keeps coordinates in uniform registers only if it knows that these are uniform.
  for (Val *word : message.place().all())
    *word = b.shuffle(*word, 0);
  blocks[cursor].release(tile::warpSize);
  return message;
}

} // namespace treadle::templates
