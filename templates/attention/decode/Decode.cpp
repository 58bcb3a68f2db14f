#include "templates/attention/decode/Decode.h"

#include "dialect/attn/Queries.h"
#include "templates/attention/decode/Division.h"
#include "templates/attention/decode/SplitMerge.h"
#include "templates/attention/parts/KeyList.h"

namespace treadle::templates {
namespace {

/// Starting and finishing a tile costs about a step. From this length on it is not counted, so that
/// equal tiles divide evenly.
constexpr int longTileSteps = 32;

/// A request's peak on the line is the cost of each tile, or this if some tiles have no seats.
constexpr int tooManyTiles = INT32_MAX;

Val costOfTile(BlockRange blocks) {
  return blocks.end - blocks.first + toI32(blocks.end - blocks.first < longTileSteps);
}

/// The blocks that any of a request's queries may see.
BlockRange blocksOf(KernelBuilder &b, const AttentionProblem &problem, const Request &request,
                    int keys) {
  if (problem.listsKeys())
    return {b.i32(0), ceilDiv(listLength(b, problem, bindingsOf(request)), keys)};
  // The line is the same for all heads, so a mask that depends on the KV head cannot shorten it.
  mlir::Region &bounds = problem.op.getBounds();
  const auto byKvHead = [](mlir::Value value) { return attn::variesBy(value, attn::ByKvHead); };
  if (!bounds.empty() && llvm::any_of(bounds.front().getTerminator()->getOperands(), byKvHead))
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

  RequestWork(const Request &request, BlockRange blocks, int tokenRows, int rows)
      : blocks(blocks), tilesPerHead(toI32(ceilDiv(toI64(request.qLen) * tokenRows, rows))),
        tileCost(costOfTile(blocks)) {}

  Val amount(int headSets) const { return toI64(tilesPerHead) * tileCost * headSets; }
};

/// What a worker takes of the line. No worker takes more than `span`.
struct Stretch {
  Val first, end, span;
};

/// It also readies `line` for that. A request's details start with its blocks.
Stretch stretchOf(KernelBuilder &b, const Division &division, WorkLine &line, Val worker,
                  Val isShort) {
  Val span = division.spanOf(b, line.total(), isShort);
  Val first = worker * span, end = min(first + span, line.total());
  const Val ofSeat = division.spanOfSeat(b, line.greatestPeak());
  b.when(
      line.greatestPeak() != tooManyTiles && division.prefersSeats(b, ofSeat, span),
      {line.variables(), span, first, end},
      [&] {
        const Division::Seat seat = division.seatOf(b, worker);
        const WorkLine::Work work = line.narrowTo(seat.request);
        const Val cost = costOfTile({work.details[0], work.details[1]});
        const Val tileStart = toI64(seat.tile) * cost;
        span = ofSeat;
        first = tileStart + seat.place * span;
        end = min(min(first + span, tileStart + cost), work.amount);
      },
      [&] { line.skipTo(first); });
  return {first, end, span};
}

/// The part of its worker's blocks that a team takes.
BlockRange partOf(BlockRange blocks, const Team &team, const Worker &worker) {
  const Val middle = (blocks.first + blocks.end) >> 1;
  return {select(worker.isWholeBlock && team.index() == 1, middle, blocks.first),
          select(worker.isWholeBlock && team.index() == 0, middle, blocks.end)};
}

} // namespace

int teamSharedBytes(const AttentionProblem &problem, const DecodeSchedule &s) {
  return sharedBytesAfter(
      problem.op.getContext(), s.warps() * tile::warpSize, [&](KernelBuilder &b) {
        const Team team(b);
        const WarpAttention attention(b, team, problem, s);
        const SplitMerge merger(b, team, {b.i32(0), b.boolean(false)}, problem, s);
      });
}

void Decode::emit(const Problem &problem, const Schedule &s, Plan &plan) {
  const Formula mostTokens =
      problem.hasPrefill() ? select(problem.isLeftToDecode(), INT32_MAX, problem.mostDecodeTokens())
                           : INT32_MAX;
  const int together = s.headsTogether;
  const int headSets = problem.k.heads / together;
  const int group = problem.groupSize();
  const int tokenRows = s.rowsOfToken(problem);
  const Division division(problem, s, mostTokens);
  KernelBuilder b(plan, problem.op.getName().str() + "_decode",
                  s.teams * s.warps() * tile::warpSize, s.blocksPerSm,
                  select(problem.batch() > 0 && mostTokens > 0, division.blocks(), 0));
  b.kernel().setStartsEarly(problem.target.isHopper);
  const Team team(b, s.teams, teamSharedBytes(problem, s));
  const Val teamsShare = b.param32(division.teamsShare()) != 0;
  // Second teams come last, so that they are the first to be left idle.
  const Worker worker{b.blockId() + select(teamsShare, 0, team.index() * b.blockCount()),
                      teamsShare};
  WarpAttention attention(b, team, problem, s);
  SplitMerge merger(b, team, worker, problem, s);
  WorkLine line(b, problem, [&](const Request &request) {
    const RequestWork work(request, blocksOf(b, problem, request, s.keys), tokenRows, s.rows);
    const Val isOurs =
        problem.hasPrefill() ? request.qLen <= b.param32(mostTokens) : b.boolean(true);
    const Val longest = select(work.tilesPerHead > b.param32(division.mostTilesOfHead()),
                               tooManyTiles, work.tileCost);
    return WorkLine::Work{select(isOurs, work.amount(headSets), 0),
                          {work.blocks.first, work.blocks.end, request.qStart, request.qLen,
                           request.kvStart, request.kvLen},
                          select(isOurs && request.qLen > 0, longest, 0)};
  });
  const TableRanges tables;

  const Val headLane = worker.index % together;
  const int stepBytes = together * s.keys * problem.bytesPerKey();
  const Val isShort = line.total() <= b.i64((int64_t{s.shortMegabytes} << 20) / stepBytes);
  // The tiles of a request that needs several read the same keys.
  const Val readOnce = s.rowWarps == 1 && !problem.listsKeys()
                           ? isShort && b.param32(division.mostTilesOfHead()) == 1
                           : Val();
  const Stretch stretch = stretchOf(b, division, line, worker.index / together, isShort);
  Val position = stretch.first;
  const Val end = stretch.end, narrowSpan = toI32(min(stretch.span, INT32_MAX));
  // Split points depend on the whole batch. Without splits, a tile goes to the span it starts in.
  const Val keepsTilesWhole = b.param32(Problem::isBatchInvariant()) != 0;

  b.loop(
      {line.variables(), position}, [&] { return position < end; },
      [&] {
        const WorkLine::Place place = line.find(position);
        const std::vector<Val> &found = place.details;
        const Request request{place.request, found[2], found[3], found[4], found[5]};
        const RequestWork work(request, {found[0], found[1]}, tokenRows, s.rows);
        const Val offset = work.amount(headSets) - place.remaining;
        Val headSet = b.i32(0);
        Val firstRow = b.i64(0);
        Val done = toI32(offset);
        // Divisions are slow, and a request often has one place in the line.
        b.when(offset >= work.tileCost, {headSet, firstRow, done}, [&] {
          // ptxas calls a function for a 64-bit division, and would take its result for divergent.
          const Val number = b.shuffle(toI32(offset / work.tileCost), 0);
          done = toI32(offset - toI64(number) * work.tileCost);
          headSet = number / work.tilesPerHead;
          firstRow = toI64(number - headSet * work.tilesPerHead) * s.rows;
        });
        const Val tileEnd = position + (work.tileCost - done);

        b.when(!keepsTilesWhole || done == 0, [&] {
          const QueryTile tile{request, (headSet * together + headLane) * group,
                               toI32(firstRow / tokenRows), toI32(firstRow % tokenRows), group};
          const Val left = select(keepsTilesWhole, 0, toI32(max(tileEnd - end, 0)));
          const auto beforeEnd = [&](Val steps) {
            return max(work.blocks.end - steps, work.blocks.first);
          };
          const BlockRange blocks{beforeEnd(work.tileCost - done), beforeEnd(left)};
          KeyBlockWalk walk(b, problem, tile.box(problem, s.rows), s.keys,
                            partOf(blocks, team, worker), tables);
          const WarpAttention::Upcoming first = attention.start(tile, walk);
          const Val before = ceilDiv(done, narrowSpan);
          const Val spans = before + 1 + ceilDiv(left, narrowSpan);
          merger.finish(tile, attention, attention.attend(tile, walk, first, readOnce),
                        {worker.index - before * together, spans, b.i32(together)}, before);
        });
        position = tileEnd;
      });
}

} // namespace treadle::templates
