// The Hopper template's roles, and the buffers and rings between them.
//
//   scheduler warp --blocks--> K warp --keys----> consumer warpgroups
//        |                 \-> V warp --values-->
//        \-------------------------queries------>
#pragma once

#include "templates/attention/KeyBlocks.h"
#include "templates/attention/Schedule.h"

namespace treadle {

struct HopperPipeline {
  HopperPipeline(KernelBuilder &b, const AttentionProblem &problem, const HopperSchedule &schedule);

  KernelBuilder &b;
  const AttentionProblem &problem;
  const HopperSchedule &schedule;
  Val q, k, v;
  /// A slot of `queries` carries its tile, one of `keys` its KeyBlock.
  Val queries, keys, values, blocks;
  /// The V warp's own, for a request's last block. A slot is free whenever one of `values` is.
  Val tails;

  /// A tile as a message. The last message has a negative first word.
  static constexpr int tileWords = 7;
  static std::vector<Val> messageOf(const QueryTile &tile);
  QueryTile tileOf(llvm::ArrayRef<Val> message) const;
  /// The last message: a tile none of whose rows is valid.
  std::vector<Val> noTile() const;
  /// Slots with nothing in them that come first in `values`, and last in `keys`.
  int emptySteps() const { return schedule.overlapTiles ? 1 : 0; }
};

/// Takes tiles, loads their Q, and tells the K and V warps which blocks to load.
void emitScheduler(const HopperPipeline &pipeline, const TableRanges &tables, int skipTokens);
void emitKeyLoader(const HopperPipeline &pipeline);
void emitValueLoader(const HopperPipeline &pipeline);
/// One warpgroup's 64 rows of every tile. `warp` counts from the first consumer's.
void emitConsumer(const HopperPipeline &pipeline, Val warp);

} // namespace treadle
