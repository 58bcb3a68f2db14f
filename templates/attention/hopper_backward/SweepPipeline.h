// The channels between the roles of a sweep.
#pragma once

#include "templates/attention/parts/backward/SweepTiles.h"
#include "templates/kit/Channel.h"
#include "templates/kit/Roles.h"

namespace treadle::templates {

/// They take blocks in turn. A survey waits for DRAM, and one warp would fall behind.
inline constexpr int blockLoaders = 2;

/// Whether two warpgroups have the same keys: one sums dV, and the other dK.
inline bool pairsGroups(const SweepTiling &tiling) { return tiling.rows == warpgroupRows; }
inline int consumersOf(const SweepTiling &tiling) {
  return pairsGroups(tiling) ? 2 : tiling.rows / warpgroupRows;
}

/// What is known of a tile without it is not sent, and takes no register.
struct HeldTile {
  SweepTile tile;
  const AttentionProblem *problem;

  Val exists() const { return tile.request.index >= 0; }
  Variables variables();
};

/// A block for the loaders to bring.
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

  int consumers() const { return consumersOf(tiling); }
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
  /// If warpgroups are paired: for each slot of `blocks`, the G that one passes to the other.
  Val passed;
  Channel<HeldTile> tiles;
  Channel<BlockOrder> orders;
  Channel<LoadedBlock> blocks;
  /// The block loaders' own, for a block that is cleared before it is shown. It is never full.
  Channel<LoadedBlock> uncleared;
};

/// Takes tiles, and tells the loaders which blocks each of them meets.
void emitScheduler(const SweepPipeline &pipeline, const Backward &pass, int cacheMegabytes);
void emitBlockLoader(const SweepPipeline &pipeline, const Backward &pass, Val parity);
void emitTileLoader(const SweepPipeline &pipeline, const Backward &pass);
/// One warpgroup's 64 rows of every tile. With `readsAhead` it has the registers to read a block's
/// offsets before the products.
void emitConsumer(const SweepPipeline &pipeline, const Backward &pass, bool takesTurns,
                  bool readsAhead, Val warp);

} // namespace treadle::templates
