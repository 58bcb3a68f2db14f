// Terms of the score that read a table by the distance between query and key. One warp computes
// them once for each diagonal of a tile's block, for the whole thread block.
#pragma once

#include "templates/attention/parts/QueryTile.h"

namespace treadle::templates {

/// Whether these stay the same when the query and the key both move by one, and some vary by key.
bool dependOnDistance(mlir::ValueRange values);

/// Each such read of `score`, or the last value that follows from it and from nothing else of the
/// pair.
std::vector<mlir::Value> termsByDistance(const AttentionProblem &problem);

/// A buffer in shared memory for each term. The caller orders the accesses with a channel of as
/// many slots.
class StagedDistances {
public:
  static constexpr int slots = 4;

  /// A tile has `tokens` tokens of `pack` heads.
  StagedDistances(KernelBuilder &b, const AttentionProblem &problem,
                  llvm::ArrayRef<mlir::Value> terms, int tokens, int pack, int keys);

  bool empty() const { return buffers_.empty(); }
  /// Done by one warp.
  void fill(const QueryTile &tile, Val firstKey, Val slot) const;
  /// Lets `expression` take its terms from the slot, for these `rows` of the tile.
  void supply(Expression &expression, Val slot, Val rows) const;

private:
  /// It has a line of diagonals for each slot, and for each head if they differ.
  struct Buffer {
    mlir::Value term;
    int heads;
    Val lines;
  };
  int diagonals() const { return roundUp(keys_ + tokens_ - 1, tile::warpSize); }
  /// The lines of neighbouring heads start in different banks.
  int lineLength() const { return diagonals() + 8; }

  KernelBuilder &b_;
  const AttentionProblem &problem_;
  int tokens_, pack_, keys_;
  std::vector<Buffer> buffers_;
};

} // namespace treadle::templates
