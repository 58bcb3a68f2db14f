// Which blocks of keys a box of queries has to visit, from the spec's `bounds` region.
#pragma once

#include "templates/attention/parts/QueryTile.h"
#include "templates/regions/TableRanges.h"

namespace treadle::templates {

/// A block of keys in one word, so that it can be queued and sent. Negative for no block.
struct KeyBlock {
  Val word;

  static KeyBlock make(Val index, Val masked) { return {index << 2 | toI32(masked) << 1}; }
  Val exists() const { return word >= 0; }
  Val index() const { return word >> 2; }
  /// Whether some of its scores may be hidden, by `keep` or by the request's end.
  Val masked() const { return (word & 2) != 0; }
  Val isLast() const { return (word & 1) != 0; }
  KeyBlock markMasked(Val masked) const { return {word | toI32(masked) << 1}; }
  KeyBlock markLast(Val last) const { return {word | toI32(last)}; }
};

/// Blocks `first` to `end`, the end left out.
struct BlockRange {
  Val first;
  Val end;
};

/// A backward pass also walks blocks of queries, for a box of keys.
struct BlockSize {
  BlockSize(int tokens, Side side = Side::Keys) : tokens(tokens), side(side) {}

  int tokens;
  Side side;
};

/// Outside this range the box sees no key. Found by bisection, without reading tables.
BlockRange visibleBlocks(KernelBuilder &b, const AttentionProblem &problem, const Bindings &box,
                         BlockSize size);

/// The same, or all of the request's blocks if they are few and it need not be `tight`. With lists,
/// the blocks of their entries.
BlockRange blocksToWalk(KernelBuilder &b, const AttentionProblem &problem, const Bindings &box,
                        BlockSize size, Val tight);

/// Walks a range from its last block to its first, and skips the blocks that the box cannot see.
/// The lanes of a warp judge 32 blocks at a time.
class KeyBlockWalk {
public:
  KeyBlockWalk(KernelBuilder &b, const AttentionProblem &problem, Bindings box, BlockSize size,
               BlockRange range, const TableRanges &tables);
  /// Over all of the request's keys.
  static KeyBlockWalk whole(KernelBuilder &b, const AttentionProblem &problem, const Bindings &box,
                            BlockSize size, const TableRanges &tables);

  KeyBlock next() { return next(box_); }
  /// For a part of the box, which may change at each `restart`.
  KeyBlock next(Bindings part);
  void restart() { base_ = end_; }
  Variables variables() { return {base_, visible_, masked_}; }

private:
  KernelBuilder &b_;
  const AttentionProblem &problem_;
  Bindings box_;
  Expression bounds_;
  /// The blocks are then those of a list's entries. None can be skipped, and all need a mask.
  bool walksList_;
  BlockSize size_;
  Val first_, end_;
  /// Bit i of each is about block base_ + i.
  Val base_, visible_, masked_;
};

} // namespace treadle::templates
