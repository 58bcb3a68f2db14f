#include "templates/attention/parts/Tiling.h"

#include <numeric>

namespace treadle::templates {

bool Tiling::checkTiling(Rules &rules, int mostSlack) const {
  rules.require(keys >= 16 && keys <= 256 && keys % 16 == 0,
                "keys must be a multiple of 16, up to 256");
  rules.require(stages >= 2 && stages <= 8, "stages must be from 2 to 8");
  return rules.require(slack <= mostSlack, "slack must be at most " + std::to_string(mostSlack));
}

void TileOrder::chooseOrder(const AttentionProblem &problem) {
  pack = std::gcd(problem.groupSize(), 64);
  // With no mask all tiles are equally long, so there is nothing to gain from mixing heads.
  cacheMegabytes = problem.op.getKeep().empty() ? 0 : 16;
}

void TileOrder::checkOrder(const AttentionProblem &problem, int rows, Rules &rules) const {
  rules.require(pack >= 1 && problem.groupSize() % pack == 0 && rows % pack == 0,
                "pack must divide the rows, and the query heads of a KV head");
  rules.require(cacheMegabytes <= 1024, "cache_mb must be at most 1024");
}

int WarpTiling::channelsPerWarp(const AttentionProblem &problem) const {
  if (valueWarps == 1)
    return problem.v.paddedDim();
  const int panel =
      tile::panelWidthBytes / problem.v.elementBytes() * problem.v.channelsPerElement();
  const bool takesGroups = !problem.computesV && problem.vCache.groups() > 1;
  return roundUp(ceilDiv(problem.v.dim, valueWarps),
                 takesGroups ? std::lcm(panel, problem.vCache.groupDim) : panel);
}

bool WarpTiling::checkWarps(const AttentionProblem &problem, int teams, Rules &rules) const {
  const auto isCount = [](int warps) { return warps <= 8 && llvm::isPowerOf2_32(warps); };
  rules.require(isCount(rowWarps) && isCount(keyWarps) && isCount(valueWarps) && isCount(warps()),
                "warps must be powers of two, and at most 8 in all");
  rules.require(rows == 16 * rowWarps || rows == 32 * rowWarps,
                "each row warp must have 16 or 32 rows");
  rules.require(blocksPerSm >= 1 && blocksPerSm <= 4, "blocks_per_sm must be from 1 to 4");
  if (!checkTiling(rules))
    return false;
  rules.require(keys % (16 * keyWarps) == 0, "each key warp must have a multiple of 16 keys");
  rules.require(keys % (4 * warps()) == 0, "each warp must copy a multiple of 4 keys");
  constexpr int otherRegisters = 48;
  const int tiles = rows / rowWarps * (keys / keyWarps + channelsPerWarp(problem)) / tile::warpSize;
  return rules.require(tiles + otherRegisters <=
                           registersPerThread(warps() * teams * blocksPerSm * tile::warpSize),
                       "the tiles do not fit in registers");
}

} // namespace treadle::templates
