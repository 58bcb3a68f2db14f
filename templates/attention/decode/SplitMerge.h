// Merges the parts of a decode tile: first the warps of a block, then the workers that split it.
#pragma once

#include "templates/attention/parts/PartRows.h"
#include "templates/attention/parts/WarpAttention.h"

namespace treadle::templates {

/// Who takes a span of the work: a team, or both teams of a block.
struct Worker {
  Val index;
  Val isWholeBlock;
};

/// Workers that share one tile's keys: `count` of them, `first`, `first + stride`, ...
struct Splits {
  Val first, count, stride;

  Val worker(Val index) const { return first + index * stride; }
  Variables variables() { return {first, count, stride}; }
};

/// Each warp merges some of the tile's rows. Splits meet in the workspace, a group at a time: the
/// warp that arrives last merges the group in a fixed order and goes on to the next level. So no
/// worker waits, and the bits are always the same.
class SplitMerge {
public:
  /// Its shared memory overlays that of `WarpAttention`.
  SplitMerge(KernelBuilder &b, const Team &team, const Worker &worker,
             const AttentionProblem &problem, const WarpTiling &schedule);

  /// Writes the tile's result if this was its last part to finish. `index` is this worker's
  /// among the splits.
  void finish(const QueryTile &tile, const WarpAttention &attention, const Partial &share,
              Splits splits, Val index);

private:
  void storeShare(const WarpAttention &attention, const Partial &share, Val rows);
  void syncWorker();
  void mergeLevels(const QueryTile &tile, Val rows, Splits splits, Val index);
  /// Of the first `teams` of `shares_`.
  Partial mergeWarps(Val row, int teams);
  /// `starter` is the worker in whose span the tile starts.
  Partial mergeSmallGroup(Val row, const Splits &group, Val starter);
  Partial mergeGroup(Val row, const Splits &group, Val starter);
  Val rowAddress(Val worker, Val row, Val starter);
  int rowsPerRound() const;

  KernelBuilder &b_;
  Team team_;
  Worker worker_;
  const AttentionProblem &problem_;
  const WarpTiling &schedule_;
  llvm::SmallVector<attn::KeyReduction> kinds_;
  int columns_;
  PartRows format_;
  /// Those of the worker.
  Val warps_;
  /// In global memory: each worker's partial results, and its counts of finished splits.
  Val parts_, arrivals_;
  /// Shared tiles, with a row for each key warp and row: this team's, then the other's.
  std::vector<Partial> shares_;
};

} // namespace treadle::templates
