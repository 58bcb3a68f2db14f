// How the rows of one assignment are spread over warps.
#pragma once

#include "dialect/attn/Queries.h"
#include "templates/kit/KernelBuilder.h"

namespace treadle::templates {

/// Neighbouring channels that are held as one tile. Each half of a rope's channels is a segment, so
/// a thread holds both elements of its pairs, and writes only what it has read itself.
struct Segment {
  int first = 0;
  int width = 0;
  bool interleaved = false;
  /// The tile's: `width`, padded to the layout's pattern.
  int columns = 0;
  Layout layout{};
};

struct RowLayout {
  /// A thread gets about `elements` elements of input.
  RowLayout(mlir::Operation *assignment, bool aligned, int elements);

  /// The layout of a tile with one column.
  Layout column() const { return {tile::warpSize, lanes, 1}; }
  size_t segmentAt(int64_t channel) const;
  int warps() const { return ceilDiv(heads, headsPerWarp); }

  /// An `attn.store` or an `attn.accumulate`.
  mlir::Operation *assignment;
  /// Whether rows are contiguous and start on 16-byte boundaries.
  bool aligned;
  int heads;
  /// Whether the target holds two channels in each byte.
  bool storesNibbles = false;
  int headsPerWarp = 0;
  /// The threads that share a row.
  int lanes = 1;
  /// Empty if the assignment has only a value per head.
  std::vector<Segment> segments;
};

} // namespace treadle::templates
