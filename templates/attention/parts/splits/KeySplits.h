// Split keys for a persistent prefill kernel. Three launches share the workspace:
//
//   plan      decides from the lengths which tiles to split, and lists their pieces
//   prefill   takes the pieces first, and then the other tiles. A piece leaves a part
//   merge     folds each tile's parts, from the last keys to the first
//
// With `batch_invariant`, keys are cut at the multiples of a segment. A tile that was not planned
// takes its segments in turn, and its block folds them by the same code, to the same bits.
#pragma once

#include "templates/attention/parts/KeyBlocks.h"
#include "templates/attention/parts/PrefillTiles.h"

namespace treadle::templates {

/// What becomes of attention over some of a tile's keys, in one word.
struct Destination {
  enum Kind : uint8_t { Part, FirstSegment, LaterSegment, LastSegment, OnlySegment };
  Val word;

  /// These are all of the tile's keys.
  static Destination result(KernelBuilder &b) { return {b.i32(-1)}; }
  /// `row` counts the rows of all parts.
  static Destination make(Val row, Val kind) { return {row << 3 | kind}; }
  Val isResult() const { return word < 0; }
  Val row() const { return word >> 3; }
  Val is(Kind kind) const { return (word & 7) == static_cast<int>(kind); }
};

/// Some blocks of a tile's keys.
struct Piece {
  Val request, firstHead, firstToken;
  BlockRange blocks;
  Destination destination;
  /// Among the tile's pieces. A `count` of 0 marks a piece that is not used.
  Val index, count;

  Variables variables() {
    return {request,    firstHead,        firstToken, blocks.first,
            blocks.end, destination.word, index,      count};
  }
};

class KeySplits {
public:
  /// Later requests are never planned.
  static constexpr int mostRequests = 4096;
  /// The parts of a call have room for this many whole tiles on each SM.
  static constexpr int waves = 3;

  /// `workers` is how many blocks the prefill kernel may have, and `leastBlocks` the fewest blocks
  /// of keys that are worth a piece.
  KeySplits(Plan &plan, const AttentionProblem &problem, const Tiling &tiling,
            const TileOrder &order, const Formula &workers, int leastBlocks);

  /// Whether this call cuts keys at fixed points. Only kernels for a cache of pages can, since the
  /// code for it adds to every compile.
  bool canCutSegments() const { return problem.k.hasPages(); }
  Formula cutsSegments() const {
    return canCutSegments() ? AttentionProblem::isBatchInvariant() : 0;
  }
  Val cutsSegments(KernelBuilder &b) const {
    return canCutSegments() ? b.param32(cutsSegments()) != 0 : b.boolean(false);
  }
  int segmentBlocks() const { return 4 * leastBlocks; }
  /// A part takes as many rows as the request's fullest tile has.
  Val rowsOfPart(const Request &request) const {
    return min(request.qLen, grid.tokens) * grid.pack;
  }
  Formula plannedRows() const { return workers * (waves * grid.rows); }
  /// Where a block that takes a tile's segments in turn puts one. It folds them all into the first.
  Destination ofSegment(KernelBuilder &b, Val isFirst, Val isLast) const;

  /// What the plan has written. Without one, nothing is split.
  Val pieceCount(KernelBuilder &b) const;
  Piece piece(KernelBuilder &b, Val number) const;
  Val isSplit(KernelBuilder &b, const QueryTile &tile) const;
  void setPieceCount(KernelBuilder &b, Val count, Val valid) const;
  void setPiece(KernelBuilder &b, Val number, Piece piece, Val valid) const;
  /// A request's first `count` tiles are split.
  void setSplitTiles(KernelBuilder &b, Val request, Val count, Val valid) const;

  Plan &plan;
  const AttentionProblem &problem;
  TileGrid grid;
  int keys, leastBlocks;
  Formula workers;
  /// Whether the call has the launches that plan and merge. Where shapes show that a split is not
  /// likely to pay, they are saved.
  Formula isPlanned;
  /// Whether the workspace has room for that. It never shrinks as a call grows, so that a caller
  /// can size it on the largest.
  Formula hasRoom;
  Formula mostPieces;
  /// If set, says on the device whether another kernel takes the call. Nothing is split then.
  std::function<Val(KernelBuilder &)> standsDown;

private:
  /// The count, then the pieces; and a count for each request.
  Formula pieces_, splitTiles_;
};

void emitPlan(const KeySplits &splits);
void emitMerge(const KeySplits &splits);

} // namespace treadle::templates
