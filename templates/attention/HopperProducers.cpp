#include "templates/attention/HopperPipeline.h"
#include "templates/attention/PrefillTiles.h"
#include "templates/attention/Templates.h"

#include <fmt/format.h>

#include <numeric>

namespace treadle {
namespace {

constexpr int panelColumns = tile::panelWidthBytes / 2;

TensorMapRecipe queryMap(const HeadsTensor &q, const HopperSchedule &schedule) {
  return {.address = q.address(),
          .extents = {std::to_string(q.dim), std::to_string(q.heads), q.rowCount(), q.outerCount()},
          .strides = {q.headStride(), q.rowStride(), q.outerStride()},
          .box = {panelColumns, schedule.pack, schedule.rows / schedule.pack, 1}};
}

/// Slots past a request's end may hold NaN, and 0 x NaN is NaN, so they must arrive as zeros. TMA
/// gives zeros only past the end of an axis. So rows have two axes with one stride: a window as
/// long as the box, and the row at which that window ends. A box with n live rows starts n before
/// the window's end.
TensorMapRecipe keyMap(const HeadsTensor &tensor, int rows) {
  return {.address = fmt::format("{} - {} * {}", tensor.address(), rows, tensor.rowStride()),
          .extents = {std::to_string(tensor.dim), std::to_string(rows),
                      fmt::format("{0} > 0 ? {0} + 1 : 0", tensor.rowCount()),
                      std::to_string(tensor.heads), tensor.outerCount()},
          .strides = {tensor.rowStride(), tensor.rowStride(), tensor.headStride(),
                      tensor.outerStride()},
          .box = {panelColumns, rows, 1, 1, 1}};
}

/// What the scheduler tells the K and V warps.
struct BlockMessage {
  KeyBlock block;
  Val request, kvHead, kvStart, kvLen;

  std::vector<Val> words() const { return {block.word, request, kvHead, kvStart, kvLen}; }
  static BlockMessage of(llvm::ArrayRef<Val> words) {
    return {{words[0]}, words[1], words[2], words[3], words[4]};
  }
};

void emitLoader(const HopperPipeline &pipeline, const HeadsTensor &tensor, Val buffer, Val ring,
                bool forwardsBlock) {
  KernelBuilder &b = pipeline.b;
  const AttentionProblem &problem = pipeline.problem;
  const HopperSchedule &schedule = pipeline.schedule;
  const int ownKeys = schedule.keys / schedule.cluster;
  const Val firstOwn = b.blockId() % schedule.cluster * ownKeys;
  const int rows = boxRows(problem, schedule);
  const int boxes = ownKeys / rows;
  const Val map = b.tensorMap(keyMap(tensor, rows));

  Val step = b.i32(0);
  b.doWhile(step, [&] {
    const BlockMessage message = BlockMessage::of(b.wait(pipeline.blocks, step));
    b.release(pipeline.blocks, step, tile::warpSize);
    b.when(message.block.exists(), [&] {
      const Val firstKey = message.block.index() * schedule.keys + firstOwn;
      // Each lane looks up the page of one box, while the slot is still in use.
      const PageLookup lookup(b, problem, message.request, firstKey + b.lane() % boxes * rows);
      b.acquire(ring, step);
      b.commit(ring, step, buffer.shared().bytes(),
               llvm::ArrayRef(message.block.word).take_front(forwardsBlock ? 1 : 0));
      const Val outer = lookup.outer();
      const Val slot = b.slot(buffer, step % schedule.stages);
      for (int box = 0; box < boxes; ++box) {
        const Val key = firstKey + box * rows;
        const Val live = clamp(message.kvLen - key, 0, rows);
        const Val row = tensor.isPaged() ? key % problem.pageSize : message.kvStart + key;
        b.copyBox(map, {rows - live, row + live, message.kvHead, b.shuffle(outer, box)},
                  b.viewRows(slot, firstOwn + box * rows, rows), ring, step, false);
      }
    });
    step = step + 1;
    return message.block.exists();
  });
  // The block must outlast the other blocks' releases, which land in its shared memory.
  if (schedule.cluster > 1)
    for (int slot = 0; slot < schedule.stages; ++slot)
      b.acquire(ring, step + (slot - 1));
}

} // namespace

int boxRows(const AttentionProblem &problem, const HopperSchedule &schedule) {
  return std::gcd(problem.pageSize, schedule.keys / schedule.cluster);
}

void emitKeyLoader(const HopperPipeline &pipeline) {
  emitLoader(pipeline, pipeline.problem.k, pipeline.k, pipeline.keys, true);
}

void emitValueLoader(const HopperPipeline &pipeline) {
  emitLoader(pipeline, pipeline.problem.v, pipeline.v, pipeline.values, false);
}

void emitScheduler(const HopperPipeline &pipeline, const TableRanges &tables, int skipTokens) {
  KernelBuilder &b = pipeline.b;
  const AttentionProblem &problem = pipeline.problem;
  const HopperSchedule &schedule = pipeline.schedule;
  const Val map = b.tensorMap(queryMap(problem.q, schedule));
  PrefillTiles tiles(b, problem, schedule.clusterRows(), schedule, skipTokens);
  Val number = b.blockId() / schedule.cluster;
  Val tileStep = b.i32(0);
  Val blockStep = b.i32(0);

  const auto post = [&](const BlockMessage &message) {
    b.acquire(pipeline.blocks, blockStep);
    b.commit(pipeline.blocks, blockStep, 0, message.words());
    blockStep = blockStep + 1;
  };
  const auto loadQuery = [&](const QueryTile &tile) {
    b.acquire(pipeline.queries, tileStep);
    b.commit(pipeline.queries, tileStep, pipeline.q.shared().bytes(), pipeline.messageOf(tile));
    b.copyBox(map,
              {tile.firstHead, tile.request.qStart + tile.firstToken,
               problem.q.isRagged() ? 0 : tile.request.index},
              b.slot(pipeline.q, tileStep % schedule.queryBuffers), pipeline.queries, tileStep,
              true);
  };

  b.loop(
      {tiles.variables(), number, tileStep, blockStep}, [&] { return number < tiles.count(); },
      [&] {
        // The blocks of a cluster walk the keys of all their rows, so that they stay in step.
        QueryTile tile = tiles.at(number);
        KeyBlockWalk walk = KeyBlockWalk::whole(
            b, problem, tile.box(problem, schedule.clusterRows()), schedule.keys, tables);
        tile.firstToken =
            tile.firstToken + b.blockId() % schedule.cluster * (schedule.rows / schedule.pack);
        // A block is posted once the next is known, so that the last can be marked.
        KeyBlock held{b.i32(-1)};
        Val posted = b.i32(0);
        b.doWhile({walk.variables(), held.word, posted, blockStep}, [&] {
          const KeyBlock next = walk.next();
          const Val isLast = !next.exists();
          b.when(held.exists() || isLast, {posted, blockStep}, [&] {
            // A tile that sees nothing takes one block, all of it masked.
            const Val nothing = KeyBlock::make(b.i32(0), b.boolean(true)).word;
            post({KeyBlock{select(held.exists(), held.word, nothing)}.markLast(isLast),
                  tile.request.index, tile.kvHead(problem), tile.request.kvStart,
                  tile.request.kvLen});
            // Q comes second, because its buffer may be the later to come free.
            b.when(posted == 0, [&] { loadQuery(tile); });
            posted = b.i32(1);
          });
          held = next;
          return !isLast;
        });
        tileStep = tileStep + 1;
        // Every tile counts once, which brings the counter back to 0. A cluster's blocks have to
        // agree on the next tile, so they take a fixed stride.
        number = schedule.cluster > 1
                     ? number + b.blockCount() / schedule.cluster
                     : b.blockCount() + b.count(b.param64("$counters"), tiles.count(), false);
      });

  post({{-1}, 0, 0, 0, 0});
  b.acquire(pipeline.queries, tileStep);
  b.commit(pipeline.queries, tileStep, 0, std::vector<Val>(HopperPipeline::tileWords, -1));
}

} // namespace treadle
