// Every warp walks the requests and makes the same decision. Each thread then describes one piece.
#include "templates/attention/parts/KeyList.h"
#include "templates/attention/parts/splits/KeySplits.h"

namespace treadle::templates {
namespace {

using tile::warpSize;

/// A request's work, with no regard to its mask.
struct Work {
  Request request;
  Val tiles, blocks;
};

/// A request with `blocks` of keys cuts each tile into `blocks * piecesPerBlock`, rounded down, if
/// it has more than `leastBlocks`. Only the call's first `mostTiles` such tiles are cut.
struct Rule {
  Val piecesPerBlock, leastBlocks, mostTiles;
};

/// What the requests so far have split.
struct Taken {
  Val tiles, pieces, rows;

  Variables variables() { return {tiles, pieces, rows}; }
};

/// The request that a thread's piece belongs to.
struct Owner {
  Val request, firstPiece, firstRow, cuts;

  Variables variables() { return {request, firstPiece, firstRow, cuts}; }
};

class Planner {
public:
  Planner(KernelBuilder &b, const KeySplits &splits)
      : b_(b), splits_(splits), problem_(splits.problem), batch_(b.param32(problem_.batch())),
        isInvariant_(splits.cutsSegments(b)), number_(b.blockId() * b.threads() + b.threadId()) {}

  void run() {
    const Rule rule = choose();
    const Val zero = b_.i32(0);
    Taken taken{zero, zero, zero};
    Owner owner{zero, zero, zero, b_.i32(1)};
    b_.forRange(0, select(rule.mostTiles == 0, 0, min(batch_, KeySplits::mostRequests)), warpSize,
                {taken.variables(), owner.variables()},
                [&](Val first) { allot(first, rule, taken, owner); });
    b_.keepRolled();
    splits_.setPieceCount(b_, taken.pieces, number_ == 0);
    b_.when(number_ < taken.pieces,
            [&] { splits_.setPiece(b_, number_, describe(owner), b_.boolean(true)); });
  }

private:
  /// Splits the tiles of 32 requests, while there is room.
  void allot(Val firstRequest, const Rule &rule, Taken &taken, Owner &owner) {
    const Work work = workOf(firstRequest + b_.lane());
    const Val cuts = cutsOf(work, rule), rowsOfTile = cuts * splits_.rowsOfPart(work.request);
    Val tiles = select(cuts > 1, work.tiles, 0);
    const auto limit = [&](Val room, Val each) {
      const Val wanted = toI64(tiles) * each;
      const Val left = max(room - (b_.runningSum(wanted) - wanted), 0);
      tiles = min(tiles, toI32(left) / max(each, 1));
    };
    limit(rule.mostTiles - taken.tiles, b_.i32(1));
    limit(b_.param32(splits_.mostPieces) - taken.pieces, cuts);
    limit(b_.param32(splits_.plannedRows()) - taken.rows, rowsOfTile);
    splits_.setSplitTiles(b_, firstRequest + b_.lane(), tiles, number_ < warpSize);

    const Val pieceEnds = taken.pieces + b_.runningSum(tiles * cuts);
    const Val rowEnds = taken.rows + b_.runningSum(tiles * rowsOfTile);
    const Val lane = firstLaneAbove(pieceEnds, number_);
    Owner found{firstRequest + lane, b_.shuffle(pieceEnds - tiles * cuts, lane),
                b_.shuffle(rowEnds - tiles * rowsOfTile, lane), b_.shuffle(cuts, lane)};
    for (const auto [own, other] :
         llvm::zip_equal(owner.variables().all(), found.variables().all()))
      *own = select(number_ >= taken.pieces, *other, *own);
    taken = {taken.tiles + b_.overLanes(tiles, tile::operator+),
             b_.shuffle(pieceEnds, warpSize - 1), b_.shuffle(rowEnds, warpSize - 1)};
  }

  Work workOf(Val index) {
    const Request request = Request::load(b_, problem_, min(index, batch_ - 1));
    const Val counts = index < batch_ && request.qLen > b_.param32(problem_.mostDecodeTokens());
    const Val keys =
        problem_.listsKeys() ? listLength(b_, problem_, bindingsOf(request)) : request.kvLen;
    return {request, select(counts, splits_.grid.heightOf(request) * splits_.grid.packs, 0),
            select(counts, ceilDiv(keys, splits_.keys), 0)};
  }

  Val cutsOf(const Work &work, const Rule &rule) {
    constexpr int most = 1 << 16;
    const Val blocks = toF32(work.blocks);
    const Val cuts = select(isInvariant_, ceilDiv(work.blocks, splits_.segmentBlocks()),
                            toI32(blocks * rule.piecesPerBlock));
    return select(blocks > rule.leastBlocks, clamp(cuts, 1, most), 1);
  }

  /// `ends` rise from lane to lane, and each lane has its own `position`.
  Val firstLaneAbove(Val ends, Val position) {
    Val lane = b_.i32(0);
    for (int step = warpSize / 2; step > 0; step /= 2)
      lane = lane + select(b_.shuffle(ends, lane + (step - 1)) <= position, step, b_.i32(0));
    return lane;
  }

  /// Times are counted in steps, of one block each.
  Rule choose() {
    Val tiles = b_.f32(0), longest = tiles, steps = tiles, spared = tiles;
    const auto add = [&](const Work &work) {
      const Val count = toF32(work.tiles), blocks = toF32(work.blocks);
      tiles = tiles + count;
      longest = max(longest, blocks);
      steps = steps + count * blocks;
      // A mask is taken for causal.
      if (!problem_.op.getKeep().empty() && !problem_.listsKeys())
        spared =
            spared + count * min(toF32(work.request.qLen) * (1.0 / splits_.keys), blocks) * 0.5;
    };
    // Batches on pages are large, and each round waits for DRAM.
    const int atOnce = problem_.k.isPaged() ? 4 * warpSize : warpSize;
    b_.forRange(0, batch_, atOnce, {tiles, longest, steps, spared}, [&](Val first) {
      for (int offset = 0; offset < atOnce; offset += warpSize)
        add(workOf(first + offset + b_.lane()));
    });
    b_.keepRolled();
    for (Val *sum : {&tiles, &steps, &spared})
      *sum = b_.overLanes(*sum, tile::operator+);
    longest = max(b_.overLanes(longest, tile::max), 1);

    // Uneven tiles: those that would outlast the others are cut into short pieces, which go first.
    const Val workers = toF32(b_.param32(splits_.workers));
    const double least = splits_.leastBlocks;
    const Rule uneven{1.0 / max(steps / (workers * KeySplits::waves), 2 * least),
                      (steps - spared) / workers * 0.5 + 2 * least, b_.i32(INT32_MAX)};
    const Rule even = ofEvenTiles(toI32(min(tiles, 1 << 30)), longest);
    constexpr double evenShare = 0.85;
    const Val areEven = steps - spared >= tiles * longest * evenShare && !isInvariant_;
    return {select(areEven, even.piecesPerBlock, uneven.piecesPerBlock),
            select(areEven, even.leastBlocks, uneven.leastBlocks),
            select(areEven, even.mostTiles, uneven.mostTiles)};
  }

  /// Tiles of about one length run in waves. Those of a last wave that is not full are cut, so that
  /// their pieces just fill one or more.
  Rule ofEvenTiles(Val tiles, Val length) {
    const double costOfPiece = 0.6 * splits_.leastBlocks, costOfMerge = 0.75 * splits_.leastBlocks;
    const Val workers = b_.param32(splits_.workers), rest = tiles % workers;
    Val best = b_.i32(1), leastTime = length;
    for (int waves = 1; waves <= KeySplits::waves; ++waves) {
      const Val cuts =
          max(min(waves * workers / max(rest, 1), toI32(length) / splits_.leastBlocks), 1);
      const Val time = (length / toF32(cuts) + costOfPiece) * waves + costOfMerge;
      best = select(time < leastTime, cuts, best);
      leastTime = min(time, leastTime);
    }
    return {(toF32(best) + 0.99) / length, b_.f32(0), select(best == 1, 0, rest)};
  }

  /// A tile that the mask shortens leaves some of its pieces unused.
  Piece describe(const Owner &owner) {
    const Request request = Request::load(b_, problem_, owner.request);
    const Val number = number_ - owner.firstPiece, cuts = owner.cuts;
    const QueryTile tile = splits_.grid.numbered(request, number / cuts);
    const Val index = number % cuts;
    const auto [first, end] = blocksToWalk(b_, problem_, tile.box(problem_, splits_.grid.rows),
                                           splits_.keys, b_.boolean(true));
    const int segment = splits_.segmentBlocks();
    const Val lastSegment = max(end - 1, first) / segment;
    const Val count = select(isInvariant_, lastSegment - first / segment + 1,
                             clamp((end - first) / splits_.leastBlocks, 1, cuts));
    const Val each = (end - first) / count, longer = end - first - each * count;
    const auto endOf = [&](Val index) {
      return select(isInvariant_, clamp((lastSegment + 1 - index) * segment, first, end),
                    end - index * each - min(index, longer));
    };
    const Destination part = Destination::make(
        owner.firstRow + number * splits_.rowsOfPart(request), b_.i32(Destination::Part));
    return {request.index,
            tile.firstHead,
            tile.firstToken,
            {endOf(index + 1), endOf(index)},
            {select(count == 1, Destination::result(b_).word, part.word)},
            index,
            select(index < count, count, 0)};
  }

  KernelBuilder &b_;
  const KeySplits &splits_;
  const AttentionProblem &problem_;
  Val batch_, isInvariant_;
  /// Of the thread's piece.
  Val number_;
};

} // namespace

void emitPlan(const KeySplits &splits) {
  constexpr int threads = 4 * warpSize;
  KernelBuilder b(splits.plan, splits.problem.op.getName().str() + "_plan", threads, 1,
                  select(splits.isPlanned, ceilDiv(splits.mostPieces, threads), 0));
  b.kernel().setStartsEarly(true);
  Planner(b, splits).run();
}

} // namespace treadle::templates
