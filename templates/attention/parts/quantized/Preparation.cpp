// The launch before the copies. Its first block decides, and each other warp finds one mean.
#include "templates/attention/parts/UnseenKeys.h"
#include "templates/attention/parts/quantized/QuantizedCopies.h"

#include <numbers>

namespace treadle::templates {
namespace {

using tile::warpSize;

constexpr int warps = 16;

/// How many more keys each row of a tile sees than it must to pay for its share of the copies.
Val surplusOf(KernelBuilder &b, const QuantizedCopies &copies, const QueryTile &tile,
              const TableRanges &tables) {
  const AttentionProblem &problem = copies.problem;
  KeyBlockWalk walk = KeyBlockWalk::whole(b, problem, tile.box(problem, copies.tiling.rows),
                                          copies.tiling.keys, tables);
  Val blocks = b.i32(0);
  b.doWhile({walk.variables(), blocks}, [&] {
    const Val exists = walk.next().exists();
    blocks = blocks + toI32(exists);
    return exists;
  });
  const CopyCosts costs(problem);
  const Val rows = toF32(tile.request.qLen) * problem.groupSize();
  return toF32(blocks) * copies.tiling.keys - costs.ofRow -
         toF32(tile.request.kvLen) * costs.ofKeys / rows;
}

/// Each warp judges one tile.
void decide(KernelBuilder &b, const QuantizedCopies &copies, const TableRanges &tables) {
  constexpr Layout column{warpSize, 1, 1};
  Val pays = b.boolean(true);
  if (copies.problem.common.eightBits != Always) {
    PrefillTiles tiles(b, copies.problem, copies.tiling.rows, copies.order);
    // Even spacing could fall in step with the order of the tiles.
    constexpr int whole = 1024, golden = static_cast<int>(whole / std::numbers::phi);
    const Val place = b.warp() * whole + (b.warp() + 1) * golden % whole;
    Val surplus = b.f32(0);
    b.when(tiles.count() > 0, {tiles.variables(), surplus}, [&] {
      const Val number = toI32(toI64(tiles.count()) * place / (warps * whole));
      surplus = surplusOf(b, copies, tiles.at(number), tables);
    });
    const Val shared = b.alloc(b.f32Type(), warps, 1);
    b.store(b.splat(surplus, 1, 1, column), b.viewRows(shared, b.warp(), 1));
    b.syncBlock();
    const Val each = b.element(b.load(b.viewRows(shared, b.lane() % warps, 1), column));
    pays = b.overLanes(each, [](Val x, Val y) { return x + y; }) > 0;
  }
  b.scatter(b.splat(toI32(pays), 1, 1, column), {b.param64(copies.decision), b.warp() == 0, 1});
}

/// Any vector keeps the dot products right, and one near the keys keeps them precise. So the mean
/// is that of a sample, without its hidden keys and each channel's two extremes: these may be wild.
void findMean(KernelBuilder &b, const QuantizedCopies &copies, const Request &request, Val head) {
  const AttentionProblem &problem = copies.problem;
  const HeadsTensor &k = problem.k;
  const Val key = toI32(toI64(request.kvLen) * (2 * b.lane() + 1) / (2 * warpSize));
  const Val address = k.rowAddress(b, PageLookup(b, problem, request.index, key).outer(),
                                   rowOfKey(problem, request.kvStart, key), head);
  Val sampled = b.ballot(key < request.kvLen);
  if (!problem.op.getKeep().empty()) {
    const Val seen =
        sampled & b.ballot(isSeenByNearest(b, problem, request, head * problem.groupSize(), key));
    sampled = select(seen != 0, seen, sampled);
  }

  constexpr Layout layout{warpSize, warpSize, 4};
  constexpr int together = 8;
  const int columns = roundUp(k.dim, layout.columnStep());
  // The extremes join the sum only once others have taken their place, so they cannot swamp it.
  Val sum = b.splat(0.0, 1, columns, layout), count = sum, low = sum, high = sum;
  b.forRange(0, b.i32(warpSize), together, {sum, count, low, high}, [&](Val first) {
    std::vector<Val> rows;
    for (int i = 0; i < together; ++i)
      rows.push_back(
          b.gather({b.shuffle(address, first + i), (sampled >> first + i & 1) != 0, k.dim},
                   b.regs(k.element, 1, columns, layout)));
    for (int i = 0; i < together; ++i) {
      const Val x = b.convert(rows[i], b.f32Type());
      const Val counts =
          (sampled >> first + i & 1) != 0 && x - x == 0; // NOLINT(misc-redundant-expression)
      sum = select(counts && count >= 2, sum + clamp(x, low, high), sum);
      low = select(counts, select(count == 0, x, min(low, x)), low);
      high = select(counts, select(count == 0, x, max(high, x)), high);
      count = select(counts, count + 1, count);
    }
  });
  b.keepRolled();
  b.scatter(select(count > 2, sum / (count - 2), 0.5 * low + 0.5 * high),
            {copies.meanAddress(b, request.index, head), b.boolean(true), k.dim});
}

} // namespace

void emitPreparation(const QuantizedCopies &copies, const TableRanges &tables) {
  const AttentionProblem &problem = copies.problem;
  const bool needsMeans = copies.operands.quantizesKeysAndValues;
  const Formula means = needsMeans ? problem.batch() * problem.k.heads : 0;
  KernelBuilder b(copies.plan, problem.op.getName().str() + "_prepare", warps * warpSize, 1,
                  1 + ceilDiv(means, warps));
  b.when(b.blockId() == 0, [&] { decide(b, copies, tables); });
  if (!needsMeans)
    return;
  const Val number = (b.blockId() - 1) * warps + b.warp();
  b.when(inRange(number, b.param32(means)), [&] {
    findMean(b, copies, Request::load(b, problem, number / problem.k.heads),
             number % problem.k.heads);
  });
}

} // namespace treadle::templates
