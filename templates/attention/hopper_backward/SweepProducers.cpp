#include "templates/attention/hopper_backward/SweepPipeline.h"

namespace treadle::templates {
namespace {

constexpr int orderSlots = 8, statisticRows = 8;

HeldTile noTile(KernelBuilder &b, const AttentionProblem &problem, Side side) {
  const Val zero = b.i32(0);
  const Val queries = problem.q.isRagged() ? zero : b.param32(problem.q.rowCount());
  return {{side, {b.i32(-1), zero, queries, zero, zero}, zero, zero}, &problem};
}

/// Starts the copies of some tokens to a slot of `buffers`. They end at the barrier of `slot`.
template <typename Slot, typename Message>
void load(KernelBuilder &b, const Backward &pass, const SweepTile &tokens, llvm::ArrayRef<Val> maps,
          llvm::ArrayRef<Val> targets, const Slot &slot, const Message &message) {
  int bytes = 0;
  for (const Val &target : targets)
    bytes += target.shared().bytes();
  slot.commit(message, bytes);
  const Val outer = pass.problem.tensorOf(tokens.side).isRagged() ? b.i32(0) : tokens.request.index;
  for (const auto [map, target] : llvm::zip_equal(maps, targets))
    slot.copyBox(map, {tokens.request.startOf(tokens.side) + tokens.first, tokens.head, outer},
                 target);
}

llvm::SmallVector<Val> mapsOf(KernelBuilder &b, const Backward &pass, llvm::ArrayRef<Val> buffers,
                              Side side) {
  llvm::SmallVector<Val> maps;
  for (const auto [buffer, tensor] : llvm::zip(buffers, pass.operandsOf(side)))
    maps.push_back(b.tensorMap(tensor->boxesOf(buffer.shared().getRows())));
  return maps;
}

llvm::SmallVector<Val> inSlot(KernelBuilder &b, llvm::ArrayRef<Val> buffers, Val slot) {
  return llvm::map_to_vector(buffers, [&](Val buffer) { return b.slot(buffer, slot); });
}

/// `follow` is given each order, and its place among them.
void forEachOrder(const SweepPipeline &pipeline, const Variables &assigned,
                  llvm::function_ref<void(const BlockOrder &, const Cursor &)> follow) {
  KernelBuilder &b = pipeline.b;
  Cursor cursor(b);
  b.doWhile({assigned, cursor.variables()}, [&] {
    BlockOrder order = pipeline.orders[cursor].wait();
    // ptxas keeps coordinates in uniform registers only if it knows that these are uniform.
    for (Val *word : order.variables().all())
      *word = b.shuffle(*word, 0);
    pipeline.orders[cursor].release(tile::warpSize);
    b.when(order.block.block.exists(), assigned, [&] { follow(order, cursor); });
    cursor.advance();
    return order.block.block.exists();
  });
}

} // namespace

Variables HeldTile::variables() {
  Request &request = tile.request;
  return {request.index,
          problem->q.isRagged() ? Variables{request.qStart, request.qLen} : Variables(),
          problem->k.isRagged() ? request.kvStart : Variables(),
          request.kvLen,
          tile.head,
          tile.first};
}

SweepPipeline::SweepPipeline(KernelBuilder &b, const BackwardProblem &problem, const Sweep &sweep,
                             const SweepTiling &tiling)
    : b(b), sweep(sweep), tiling(tiling), buffers(b, problem, sweep, tiling),
      statistics(sweep.side == Side::Keys
                     ? b.alloc(b.f32Type(), statisticRows, roundUp(tiling.columns, tile::warpSize))
                     : Val()),
      dS(sweep.addsToQueries ? b.alloc(problem.operandType, tiling.rows, tiling.columns, 2)
                             : Val()),
      stagedDQ(sweep.addsToQueries ? b.alloc(b.f32Type(), QuerySums::groupRows, pieceOfDQ,
                                             consumers() * warpsPerGroup)
                                   : Val()),
      passed(pairsGroups(tiling) ? b.alloc(b.f32Type(), tiling.rows, tiling.columns, tiling.stages)
                                 : Val()),
      tiles(b, {.slots = tiling.buffers, .readers = consumers(), .trails = true},
            noTile(b, problem, sweep.side)),
      orders(b, {.slots = orderSlots, .readers = blockLoaders + 1, .trails = true},
             {{{b.i32(-1)}, b.i32(0)}, tiles.filler()}),
      blocks(b, {.slots = tiling.stages, .readers = consumers()},
             {orders.filler().block, b.i32(0), sweep.side == Side::Keys}),
      uncleared(b, {.slots = blockLoaders, .readers = 1}, blocks.filler()) {}

void emitScheduler(const SweepPipeline &pipeline, const Backward &pass, int cacheMegabytes) {
  KernelBuilder &b = pipeline.b;
  const Formula tilesTaken = b.plan().counters("tiles taken", 4);
  SweepTiles tiles(b, pass.problem, pipeline.sweep.side, pipeline.tiling.rows, cacheMegabytes);
  Val number = b.blockId();
  if (pipeline.sweep.isRare)
    number = select(pass.querySums->hasHugeLse(b), number, tiles.count());
  Cursor cursor(b);
  b.loop(
      {tiles.variables(), number, cursor.variables()}, [&] { return number < tiles.count(); },
      [&] {
        const SweepTile tile = tiles.at(number);
        SweepWalk walk(b, pass, tile, pipeline.tiling);
        // A block is ordered once the next is known, so that the last can be marked.
        SweepBlock waiting{{b.i32(-1)}, walk.head()};
        b.doWhile({walk.variables(), waiting.variables(), cursor.variables()}, [&] {
          const SweepBlock next = walk.next();
          const Val isLast = !next.block.exists();
          b.when(waiting.block.exists() || isLast, cursor.variables(), [&] {
            // A tile that meets nothing takes one block, all of it masked.
            const Val nothing = KeyBlock::make(b.i32(0), b.boolean(true)).word;
            const KeyBlock block{select(waiting.block.exists(), waiting.block.word, nothing)};
            pipeline.orders[cursor].acquire();
            pipeline.orders[cursor].commit(
                {{block.markLast(isLast), waiting.head}, {tile, &pass.problem}});
            cursor.advance();
          });
          waiting = next;
          return !isLast;
        });
        // Every tile counts once, which brings the counter back to 0.
        number = b.blockCount() + b.count(b.param64(tilesTaken), tiles.count(), false);
      });
  pipeline.orders.close(cursor);
}

void emitBlockLoader(const SweepPipeline &pipeline, const Backward &pass, Val parity) {
  KernelBuilder &b = pipeline.b;
  const Side side = pipeline.sweep.side;
  const auto maps = mapsOf(b, pass, pipeline.buffers.streamed, opposite(side));
  // Each loader keeps to one slot of this channel.
  Cursor unclearedCursor(b);
  b.when(parity == 1, unclearedCursor.variables(), [&] { unclearedCursor.advance(); });

  const auto loadBlock = [&](const BlockOrder &order, const Cursor &cursor) {
    const SweepTile &tile = order.owner.tile;
    const SweepTile tokens = order.block.tokens(tile, pipeline.tiling.columns);
    const BlockSurvey survey(b, pass, pipeline.sweep, pipeline.tiling, tile, order.block);
    const LoadedBlock loaded{
        {survey.block, order.block.head}, toI32(survey.isExtreme), side == Side::Keys};
    const auto slot = pipeline.blocks[cursor];
    const auto targets = inSlot(b, pipeline.buffers.streamed, slot.index());
    slot.acquire();
    if (side == Side::Keys) {
      b.store(survey.offset, pipeline.statistic(slot.index(), 0));
      b.store(survey.delta, pipeline.statistic(slot.index(), 1));
      b.syncWarp();
    }
    const auto clearFirst = [&] {
      load(b, pass, tokens, maps, targets, pipeline.uncleared[unclearedCursor], loaded);
      pipeline.uncleared[unclearedCursor].wait();
      for (int loader = 0; loader < blockLoaders; ++loader)
        unclearedCursor.advance();
      survey.clear(targets);
      b.fence();
      b.syncWarp();
      slot.commit(loaded);
    };
    b.when(survey.needsClearing, unclearedCursor.variables(), clearFirst,
           [&] { load(b, pass, tokens, maps, targets, slot, loaded); });
  };
  forEachOrder(pipeline, unclearedCursor.variables(),
               [&](const BlockOrder &order, const Cursor &cursor) {
                 b.when(cursor.parity() == parity, unclearedCursor.variables(),
                        [&] { loadBlock(order, cursor); });
               });
}

void emitTileLoader(const SweepPipeline &pipeline, const Backward &pass) {
  KernelBuilder &b = pipeline.b;
  const auto maps = mapsOf(b, pass, pipeline.buffers.held, pipeline.sweep.side);
  Cursor tileCursor(b);
  Val startsTile = b.boolean(true);
  forEachOrder(pipeline, {tileCursor.variables(), startsTile},
               [&](const BlockOrder &order, const Cursor &) {
                 b.when(startsTile, tileCursor.variables(), [&] {
                   const auto slot = pipeline.tiles[tileCursor];
                   slot.acquire();
                   load(b, pass, order.owner.tile, maps,
                        inSlot(b, pipeline.buffers.held, slot.index()), slot, order.owner);
                   tileCursor.advance();
                 });
                 startsTile = order.block.block.isLast();
               });
  pipeline.tiles.close(tileCursor);
}

} // namespace treadle::templates
