// The channels between the roles of a sweep.
#pragma once

#include "templates/attention/parts/backward/SweepTiles.h"
#include "templates/kit/Channel.h"
#include "templates/kit/Roles.h"

namespace treadle::templates {

inline constexpr int warpgroupRows = 64;

/// What is known of a tile without it is not sent, and takes no register.
struct HeldTile {
  SweepTile tile;
  const AttentionProblem *problem;

  Val exists() const { return tile.request.index >= 0; }
  Variables variables();
};

/// A block for the loader to bring.
struct BlockOrder {
  SweepBlock block;
  HeldTile owner;

  Variables variables() { return {block.variables(), owner.variables()}; }
};

/// A block for the consumers. Only a block of queries needs more than its word.
struct LoadedBlock {
  SweepBlock block;
  Val isExtreme;
  bool isOfQueries;

  Variables variables() {
    return isOfQueries ? Variables{block.variables(), isExtreme} : block.block.word;
  }
};

struct SweepPipeline {
  SweepPipeline(KernelBuilder &b, const BackwardProblem &problem, const Sweep &sweep,
                const SweepTiling &tiling);

  int consumers() const { return tiling.rows / warpgroupRows; }
  /// In a slot of `blocks`: 0 for the offsets of its queries, and 1 for their deltas.
  Val statistic(Val slot, int which) const { return b.viewRows(statistics, 2 * slot + which, 1); }

  KernelBuilder &b;
  const Sweep &sweep;
  SweepTiling tiling;
  SweepBuffers buffers;
  Val statistics;
  /// If the sweep adds to dQ: two slots for dS^T, which both warpgroups write and read; and a slot
  /// for each warp's piece of dQ.
  Val dS, stagedDQ;
  Channel<HeldTile> tiles;
  Channel<BlockOrder> orders;
  Channel<LoadedBlock> blocks;
  /// The loader's own, for a block that it clears before it shows it. It is never full.
  Channel<LoadedBlock> uncleared;
};

/// Takes tiles, and tells the loader which blocks each of them meets.
void emitScheduler(const SweepPipeline &pipeline, const Backward &pass, int cacheMegabytes);
void emitLoader(const SweepPipeline &pipeline, const Backward &pass);
/// One warpgroup's 64 rows of every tile.
void emitConsumer(const SweepPipeline &pipeline, const Backward &pass, bool takesTurns, Val warp);

} // namespace treadle::templates
