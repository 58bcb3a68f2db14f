// Few queries over many keys. A tile is the rows of one KV head's whole group, so each key is read
// once. The steps of all tiles are laid in one line, and each block takes an equal span of it.
#include "templates/attention/SplitMerge.h"
#include "templates/attention/Templates.h"

#include <fmt/format.h>

namespace treadle {
namespace {

/// What starting and finishing a tile costs, in steps.
constexpr int tileOverhead = 1;

/// A request's part of the line. Heads that run side by side share a place in it.
struct RequestWork {
  BlockRange blocks;
  Val tilesPerHead;
  Val tileCost;

  RequestWork(KernelBuilder &b, const AttentionProblem &problem, const DecodeSchedule &schedule,
              const Request &request) {
    Bindings box = boxOf(request, {b.i32(0), b.i32(problem.q.heads - 1)},
                         {b.i32(0), max(request.qLen - 1, 0)});
    // The line is the same for all heads, so a mask that depends on the KV head cannot shorten it.
    bool usesKvHead = false;
    problem.op.getBounds().walk(
        [&](attn::CoordOp coord) { usesKvHead |= coord.getWhich() == attn::Coordinate::KHead; });
    blocks = usesKvHead ? BlockRange{b.i32(0), ceilDiv(request.kvLen, schedule.keys)}
                        : visibleBlocks(b, problem, box, schedule.keys);
    tilesPerHead = ceilDiv(toI64(request.qLen) * problem.groupSize(), schedule.rows);
    tileCost = toI64(blocks.end - blocks.first + tileOverhead);
  }
};

} // namespace

int sharedBytes(const AttentionProblem &problem, const DecodeSchedule &schedule) {
  return std::max(sharedBytes(problem, static_cast<const WarpTiling &>(schedule)),
                  SplitMerge::sharedBytes(problem, schedule));
}

void emitDecode(mlir::ModuleOp module, const AttentionProblem &problem,
                const DecodeSchedule &schedule, int mostTokens) {
  const int together = schedule.headsTogether;
  const int group = problem.groupSize();
  KernelBuilder b(module, problem.op.getName().str() + "_decode", schedule.warps() * tile::warpSize,
                  schedule.blocksPerSm,
                  fmt::format("{0} > 0 ? max($sms * {1} / {2}, 1) * {2} : 0", problem.batch(),
                              schedule.blocksPerSm, together));
  WarpAttention attention(b, problem, schedule);
  SplitMerge merger(b, problem, schedule);
  WorkLine line(b, problem, b.i64Type(), [&](const Request &request) {
    const RequestWork work(b, problem, schedule, request);
    return select(request.qLen <= mostTokens,
                  work.tilesPerHead * work.tileCost * (problem.k.heads / together), 0);
  });

  const Val headLane = b.blockId() % together;
  const Val span = max(ceilDiv(line.total(), b.blockCount() / together), schedule.leastSpan);
  Val position = b.blockId() / together * span;
  const Val end = min(position + span, line.total());
  // Split points depend on the whole batch. Without splits, a tile goes to the span it starts in.
  const Val keepsTilesWhole = b.param32("batch_invariant") != 0;

  b.loop(
      {line.variables(), position}, [&] { return position < end; },
      [&] {
        const WorkLine::Place place = line.find(position);
        const Request request = Request::load(b, problem, place.request);
        const RequestWork work(b, problem, schedule, request);
        const Val number = place.offset / work.tileCost;
        const Val done = place.offset - number * work.tileCost;
        const Val tileStart = position - done;
        const Val tileEnd = tileStart + work.tileCost;

        b.when(!keepsTilesWhole || done == 0, [&] {
          const Val headSet = number / work.tilesPerHead;
          const Val firstRow = (number - headSet * work.tilesPerHead) * schedule.rows;
          const QueryTile tile{request, (toI32(headSet) * together + headLane) * group,
                               toI32(firstRow / group), toI32(firstRow % group), group};
          const auto blockAt = [&](Val point) {
            return work.blocks.first + toI32(max(point - tileStart - tileOverhead, 0));
          };
          const Val stop = select(keepsTilesWhole, tileEnd, min(tileEnd, end));
          KeyBlockWalk walk(b, problem, tile.box(problem, schedule.rows), schedule.keys,
                            {blockAt(position), blockAt(stop)});
          const Val firstSpan = toI32(tileStart / span);
          const Val spans = select(keepsTilesWhole, 1, toI32((tileEnd - 1) / span) - firstSpan + 1);
          merger.finish(tile, attention, attention.attend(tile, walk),
                        {firstSpan * together + headLane, spans, together});
        });
        position = tileEnd;
      });
}

} // namespace treadle
