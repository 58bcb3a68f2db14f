// Merges the parts of a decode tile: first the warps of a block, then the blocks that split it.
#pragma once

#include "templates/attention/WarpAttention.h"

namespace treadle {

/// Blocks that share one tile's keys: `count` of them, `first`, `first + stride`, ...
struct Splits {
  Val first, count, stride;

  Val block(Val index) const { return first + index * stride; }
  Variables variables() { return {first, count, stride}; }
};

/// Each warp merges some of the tile's rows. Splits meet in the workspace, a group at a time: the
/// warp that arrives last merges the group in a fixed order and goes on to the next level. So no
/// block waits, and the bits are always the same.
class SplitMerge {
public:
  /// Its shared memory overlays that of `WarpAttention`.
  SplitMerge(KernelBuilder &b, const AttentionProblem &problem, const WarpTiling &schedule);

  static int sharedBytes(const AttentionProblem &problem, const WarpTiling &schedule);

  /// Writes the tile's result if this was its last part to finish. `index` is this block's
  /// among the splits.
  void finish(const QueryTile &tile, const WarpAttention &attention, const Partial &share,
              Splits splits, Val index);

private:
  void storeShare(const WarpAttention &attention, const Partial &share);
  Partial mergeWarps(Val row);
  /// `starter` is the block in whose span the tile starts.
  Partial mergeGroup(Val row, const Splits &group, Val starter);
  Val rowAddress(Val block, Val row, Val starter);
  int rowsPerRound() const;

  KernelBuilder &b_;
  const AttentionProblem &problem_;
  const WarpTiling &schedule_;
  int columns_;
  /// Shared tiles, with a row for each key warp and row.
  Partial shares_;
};

} // namespace treadle
