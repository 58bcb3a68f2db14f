// The products of wgmma's 8-bit forms, bit for bit: one warp's 16 rows, over a depth of 32.
#pragma once

#include "runtime/simulator/instructions/Product.h"

#include <span>

namespace treadle::runtime::sim {

constexpr int byteDepth = 32;

enum class ByteFormat : uint8_t { E4M3, E5M2, S8, U8 };

/// A row of A or a column of B.
using ByteLine = std::array<uint8_t, byteDepth>;
using ByteRows = std::array<ByteLine, productRows>;

/// Unpacks the four registers of an A operand.
ByteRows readByteRows(const Warp &warp, const Operand *registers);

/// Holds B, decoded once for all the warps that multiply by it.
class ByteProduct {
public:
  ByteProduct(ByteFormat left, ByteFormat right, bool negates, std::span<const ByteLine> columns);

  /// Sets four registers of `sums` for every eight columns to A x B, or adds that to them.
  void multiplyAdd(Warp &warp, const ByteRows &left, bool accumulates, const Operand *sums) const;

  /// Eight lines by depth, with the even ones first, as the accumulator's registers have them.
  struct alignas(16) Panel {
    float values[byteDepth][panelColumns];
    int16_t exponents[byteDepth][panelColumns];
  };

private:
  ByteFormat left_;
  bool negates_;
  std::vector<Panel> panels_;
};

} // namespace treadle::runtime::sim
