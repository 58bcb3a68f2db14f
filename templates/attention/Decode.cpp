// Few queries over many keys. A tile is the rows of one KV head's whole group, so each key is read
// once. The steps of all tiles are laid in one line, and each block takes an equal span of it.
#include "templates/attention/SplitMerge.h"
#include "templates/attention/Templates.h"

#include <fmt/format.h>

namespace treadle {
namespace {

/// What starting and finishing a tile costs, in steps.
constexpr int tileOverhead = 1;

/// The blocks that any of a request's queries may see.
BlockRange blocksOf(KernelBuilder &b, const AttentionProblem &problem, const Request &request,
                    int keys) {
  // The line is the same for all heads, so a mask that depends on the KV head cannot shorten it.
  const auto isKvHead = [](attn::CoordOp coord) {
    return coord.getWhich() == attn::Coordinate::KHead;
  };
  if (llvm::any_of(problem.op.getBounds().getOps<attn::CoordOp>(), isKvHead))
    return {b.i32(0), ceilDiv(request.kvLen, keys)};
  const Bindings box =
      boxOf(request, {b.i32(0), b.i32(problem.q.heads - 1)}, {b.i32(0), max(request.qLen - 1, 0)});
  return visibleBlocks(b, problem, box, keys);
}

/// A request's part of the line. Heads that run side by side share a place in it.
struct RequestWork {
  BlockRange blocks;
  Val tilesPerHead;
  Val tileCost;

  RequestWork(const Request &request, BlockRange blocks, int group, int rows)
      : blocks(blocks), tilesPerHead(toI32(ceilDiv(toI64(request.qLen) * group, rows))),
        tileCost(blocks.end - blocks.first + tileOverhead) {}
};

/// Lengths, pages and keys are read one after the other, and each would wait for DRAM.
void prefetchInputs(KernelBuilder &b, const AttentionProblem &problem) {
  constexpr int lineBytes = 128;
  const auto prefetch = [&](const std::string &name, int rank, Val thread) {
    Formula last = "0";
    for (int axis = 0; axis < rank; ++axis)
      last += fmt::format(" + ({0}.shape[{1}] - 1) * {0}.stride[{1}]", name, axis);
    const Val offset = toI64(thread) * lineBytes;
    const Val address = b.param64(name + ".address");
    b.prefetch(address + offset, address != 0 && offset < b.param64(last));
  };
  // These only warm the translation of addresses.
  for (const HeadsTensor *tensor : {&problem.q, &problem.k, &problem.v, &problem.out})
    b.prefetch(b.param64(tensor->address()),
               b.threadId() == 0 && b.param64(tensor->address()) != 0);
  prefetch("kv_lens", 1, b.threadId());
  if (problem.k.isPaged())
    prefetch("page_table", 2, b.threadId() * b.blockCount() + b.blockId());
}

/// The steps that each block takes. Equally long requests need no splits if that is a whole number
/// of tiles, which is worth leaving some blocks idle for.
Val spanOf(KernelBuilder &b, const AttentionProblem &problem, const DecodeSchedule &schedule,
           Val total, Val isShort) {
  constexpr int leastBusyIfLong = 85;
  const Formula spans =
      fmt::format("max($sms * {} / {}, 1)", schedule.blocksPerSm, schedule.headsTogether);
  const Formula tiles =
      fmt::format("max({} * {}, 1)", problem.batch(), problem.k.heads / schedule.headsTogether);
  const Formula each = fmt::format("cdiv({}, {})", tiles, spans);
  const Val busy = b.param32(fmt::format("100 * {} / ({} * {})", tiles, each, spans));
  const Val isWhole = busy >= select(isShort, b.i32(schedule.leastBusy),
                                     std::max(schedule.leastBusy, leastBusyIfLong));
  return max(ceilDiv(total * select(isWhole, b.param32(each), 1),
                     select(isWhole, b.param32(tiles), b.param32(spans))),
             schedule.leastSpan);
}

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
  prefetchInputs(b, problem);
  WorkLine line(b, problem, [&](const Request &request) {
    const RequestWork work(request, blocksOf(b, problem, request, schedule.keys), group,
                           schedule.rows);
    const Val amount = toI64(work.tilesPerHead) * work.tileCost * (problem.k.heads / together);
    return std::vector{select(request.qLen <= mostTokens, amount, 0),
                       work.blocks.first,
                       work.blocks.end,
                       request.qStart,
                       request.qLen,
                       request.kvStart,
                       request.kvLen};
  });
  const TableRanges tables;

  const Val headLane = b.blockId() % together;
  const int stepBytes = together * schedule.keys * problem.bytesPerKey();
  const Val isShort = line.total() <= b.i64((int64_t{schedule.shortMegabytes} << 20) / stepBytes);
  // Requests that need more rows may take several tiles, which read the same keys.
  const Val readOnce = schedule.rowWarps == 1 ? isShort : Val();
  // ptxas calls a function for a 64-bit division, and would take its result for divergent.
  const Val span = b.shuffle(spanOf(b, problem, schedule, line.total(), isShort), 0);
  Val position = b.blockId() / together * span;
  const Val end = min(position + span, line.total());
  // Split points depend on the whole batch. Without splits, a tile goes to the span it starts in.
  const Val keepsTilesWhole = b.param32("batch_invariant") != 0;

  b.loop(
      {line.variables(), position}, [&] { return position < end; },
      [&] {
        const WorkLine::Place place = line.find(position);
        const std::vector<Val> &found = place.details;
        const Request request{place.request, found[2], found[3], found[4], found[5]};
        const RequestWork work(request, {found[0], found[1]}, group, schedule.rows);
        const Val number = b.shuffle(toI32(place.offset / work.tileCost), 0);
        const Val done = place.offset - toI64(number) * work.tileCost;
        const Val tileStart = position - done;
        const Val tileEnd = tileStart + work.tileCost;

        b.when(!keepsTilesWhole || done == 0, [&] {
          const Val headSet = number / work.tilesPerHead;
          const Val firstRow = toI64(number - headSet * work.tilesPerHead) * schedule.rows;
          const QueryTile tile{request, (headSet * together + headLane) * group,
                               toI32(firstRow / group), toI32(firstRow % group), group};
          const auto blockAt = [&](Val point) {
            return work.blocks.first + toI32(max(point - tileStart - tileOverhead, 0));
          };
          const Val stop = select(keepsTilesWhole, tileEnd, min(tileEnd, end));
          KeyBlockWalk walk(b, problem, tile.box(problem, schedule.rows), schedule.keys,
                            {blockAt(position), blockAt(stop)}, tables);
          const auto spansIn = [&](Val steps) {
            return ceilDiv(toI32(steps), toI32(min(span, INT32_MAX)));
          };
          const Val before = spansIn(done);
          const Val spans = before + 1 + spansIn(tileEnd - stop);
          merger.finish(tile, attention, attention.attend(tile, walk, readOnce),
                        {b.blockId() - before * together, spans, b.i32(together)}, before);
        });
        position = tileEnd;
      });
}

} // namespace treadle
