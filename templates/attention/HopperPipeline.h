// The Hopper template's roles, and the buffers and rings between them.
//
//   scheduler warp --blocks--> K warp --keys----> consumer warpgroups
//        |                 |-> V warp --values-->
//        |                 \-> table warp, if tables are staged --entries-->
//        \-------------------------queries------>
#pragma once

#include "templates/attention/KeyBlocks.h"
#include "templates/attention/Schedule.h"
#include "templates/attention/StagedTables.h"

namespace treadle {

inline constexpr int warpsPerGroup = tile::warpgroupSize / tile::warpSize;

struct HopperPipeline {
  HopperPipeline(KernelBuilder &b, const AttentionProblem &problem, const HopperSchedule &schedule);

  KernelBuilder &b;
  const AttentionProblem &problem;
  const HopperSchedule &schedule;
  Val q, k, v;
  StagedTables tables;
  /// A slot of `queries` carries its tile, one of `keys` its KeyBlock.
  Val queries, keys, values, blocks;
  /// The V warp's own, for a request's last block. A slot is free whenever one of `values` is.
  Val tails;
  /// In step with `keys`, but each warp releases it, after its scores. Only with `tables`.
  Val entries;

  /// A tile as a message. The last message has a negative first word.
  static constexpr int tileWords = 7;
  static std::vector<Val> messageOf(const QueryTile &tile);
  QueryTile tileOf(llvm::ArrayRef<Val> message) const;
  /// The last message: a tile none of whose rows is valid.
  std::vector<Val> noTile() const;
  /// Slots with nothing in them that come first in `values`, and last in `keys` and `entries`.
  int emptySteps() const { return schedule.overlapTiles ? 1 : 0; }
};

/// Takes tiles, loads their Q, and tells the other producers which blocks to load.
void emitScheduler(const HopperPipeline &pipeline, const TableRanges &tables, int skipTokens);
void emitKeyLoader(const HopperPipeline &pipeline);
void emitValueLoader(const HopperPipeline &pipeline);
void emitTableLoader(const HopperPipeline &pipeline);
/// One warpgroup's 64 rows of every tile. `warp` counts from the first consumer's.
void emitConsumer(const HopperPipeline &pipeline, Val warp);

} // namespace treadle
