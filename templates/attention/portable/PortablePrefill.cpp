#include "templates/attention/portable/PortablePrefill.h"

#include "templates/attention/parts/Epilogue.h"
#include "templates/attention/parts/PrefillTiles.h"
#include "templates/attention/parts/WarpAttention.h"
#include "templates/attention/parts/survey/MaskSurvey.h"

namespace treadle::templates {
namespace {

/// The driver keeps this much of an SM's shared memory for each block.
constexpr int reservedSharedBytes = 1024;

int sharedBytes(const AttentionProblem &problem, const PortableSchedule &s) {
  return sharedBytesAfter(
      problem.op.getContext(), s.warps() * tile::warpSize,
      [&](KernelBuilder &b) { const WarpAttention buffers(b, Team(b), problem, s); });
}

} // namespace

bool PortablePrefill::applies(const Problem &problem) {
  return problem.hasPrefill() && !problem.isWide() && !problem.suitsHopperPrefill();
}

PortableSchedule PortablePrefill::choose(const Problem &problem) {
  PortableSchedule s;
  const int widest = std::max(problem.q.dim, problem.v.dim);
  // At dim 128, 128 rows leave no registers for conversions or for state between tiles.
  const bool isPlain = !problem.hasNarrowCache() && problem.op.getQuery().empty() &&
                       !problem.q.isRagged() && problem.op.getWeights().empty() &&
                       !problem.op.computesKeysOrValues();
  s.rows = widest <= (isPlain ? 128 : 64) ? 128 : 64;
  s.keys = s.rows * widest <= 128 * 64 ? 64 : 32;
  s.chooseOrder(problem);
  s.blocksPerSm = std::clamp(
      problem.target.sharedBytesPerSm / (sharedBytes(problem, s) + reservedSharedBytes), 1, 2);
  return s;
}

void PortablePrefill::check(const Problem &problem, const Schedule &s, Rules &rules) {
  s.checkOrder(problem, s.rows, rules);
  if (s.checkWarps(problem, 1, rules))
    rules.requireSharedBytes(sharedBytes(problem, s), problem.target);
}

Axes PortablePrefill::candidates(const Problem & /*problem*/, const Schedule & /*s*/) {
  return {{"rows=64 row_warps=4", "rows=128 row_warps=4", "rows=128 row_warps=8"},
          {"keys=32", "keys=64", "keys=128"},
          {"stages=2", "stages=3"},
          {"blocks_per_sm=1", "blocks_per_sm=2"}};
}

Description PortablePrefill::describe(const Problem &problem, const Schedule &s) {
  Description description{s.rows / s.pack, s.keys, problem.notes()};
  if (problem.target.isHopper)
    description.notes.emplace_back(
        !problem.aligned || problem.op.computesKeysOrValues()
            ? "Prefill uses mma.sync and not wgmma, because TMA cannot load these rows."
            : "Prefill uses mma.sync and not wgmma, because the cache has k_rest, or steps for "
              "groups of channels.");
  return description;
}

void PortablePrefill::emit(const Problem &problem, const Schedule &s, Plan &plan) {
  // A block for each tile lets the hardware balance the load. Blocks of a ragged batch each walk
  // its requests, so their number is limited.
  Formula blocks = PrefillTiles::mostTiles(problem, s.rows, s);
  if (problem.q.isRagged())
    blocks = min(blocks, 64 * Formula::sms());
  const TableRanges tables(plan, problem.op, problem.mostPairs());
  emitMaskSurvey(plan, problem, tables);
  KernelBuilder b(plan, problem.op.getName().str() + "_prefill", s.warps() * tile::warpSize,
                  s.blocksPerSm, blocks);
  WarpAttention attention(b, Team(b), problem, s);
  PrefillTiles tiles(b, problem, s.rows, s);

  const auto work = [&](Val number) {
    const QueryTile tile = tiles.at(number);
    KeyBlockWalk walk = KeyBlockWalk::whole(b, problem, tile.box(problem, s.rows), s.keys, tables);
    const Partial whole = attention.attend(tile, walk, attention.start(tile, walk));
    writeResult(b, problem, tile, attention.rowsOf(tile), whole);
  };
  if (problem.q.isRagged())
    b.forRange(b.blockId(), tiles.count(), b.blockCount(), tiles.variables(), work);
  else
    work(b.blockId());
}

} // namespace treadle::templates
