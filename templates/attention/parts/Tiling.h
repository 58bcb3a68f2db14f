// The parts of a schedule that attention's templates share.
#pragma once

#include "templates/attention/parts/Problem.h"

namespace treadle::templates {

/// It leaves f16 room for the weights.
inline constexpr int usualSlack = 8;

/// What every template has.
struct Tiling {
  /// Rows of Q, each a token and a head, and keys in one step.
  int rows = 0;
  int keys = 0;
  /// Blocks of K and of V in shared memory.
  int stages = 2;
  /// Weights may reach 2^slack before a row's running maximum is raised and its sums are rescaled.
  int slack = usualSlack;

  bool checkTiling(Rules &rules, int mostSlack = usualSlack) const;
};

/// The order in which prefill tiles are taken.
struct TileOrder {
  /// Query heads of one KV head that share a tile.
  int pack = 1;
  /// Heads whose K and V fit in this much of L2 are worked on together.
  int cacheMegabytes = 16;

  void chooseOrder(const AttentionProblem &problem);
  void checkOrder(const AttentionProblem &problem, int rows, Rules &rules) const;
};

/// How the warps of a block share a step, in the templates that use mma.sync.
struct WarpTiling : Tiling {
  int rowWarps = 4;
  int keyWarps = 1;
  /// Warps that each accumulate some of V's channels, and repeat the scores.
  int valueWarps = 1;
  int blocksPerSm = 1;

  int warps() const { return rowWarps * keyWarps * valueWarps; }
  /// The channels of V that one warp accumulates.
  int channelsPerWarp(const AttentionProblem &problem) const;
  /// A block has `teams` sets of such warps.
  bool checkWarps(const AttentionProblem &problem, int teams, Rules &rules) const;
};

} // namespace treadle::templates
