// Merges the parts of a decode tile: first the warps of a block, then the blocks that split it.
#pragma once

#include "templates/attention/WarpAttention.h"

namespace treadle {

/// The blocks that share one tile's keys: `count` of them, `first`, `first + stride`, ...
struct Splits {
  Val first;
  Val count;
  int stride;
};

/// Each warp merges some of the tile's rows. Splits meet in the workspace, where the warp that
/// arrives last merges them in a fixed order, so no block waits and the bits are always the same.
class SplitMerge {
public:
  /// Its shared memory overlays that of `WarpAttention`.
  SplitMerge(KernelBuilder &b, const AttentionProblem &problem, const WarpTiling &schedule);

  static int sharedBytes(const AttentionProblem &problem, const WarpTiling &schedule);

  /// Writes the tile's result if this was its last part to finish.
  void finish(const QueryTile &tile, const WarpAttention &attention, const Partial &share,
              const Splits &splits);

private:
  void forEachRow(const QueryTile &tile, llvm::function_ref<void(Val)> body);
  Partial mergeWarps(Val row);
  Partial mergeSplits(Val row, const Splits &splits);
  std::array<GlobalRows, 3> inWorkspace(Val block, Val row, const Splits &splits, Val valid);

  KernelBuilder &b_;
  const AttentionProblem &problem_;
  const WarpTiling &schedule_;
  int columns_;
  /// Shared tiles, with a row for each key warp and row.
  Partial shares_;
};

} // namespace treadle
