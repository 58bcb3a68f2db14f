// Random operands for the 8-bit products, drawn so that they reach the corners of the arithmetic.
#pragma once

#include "tests/unit/simulator/RecordedCases.h"

namespace treadle::test {

enum class Signs : uint8_t { Mixed, Positive, Negative };

/// A distribution of bit patterns, whose top bit is the sign.
struct Draw {
  /// The range of the other bits.
  uint32_t least = 0;
  uint32_t most = 0;
  /// Of 256 numbers, about this many come from `others` instead.
  uint32_t otherShare = 0;
  Words others = {0};
  Signs signs = Signs::Mixed;
};

struct ByteOperands {
  Draw a;
  Draw b;
  Draw addends;
  /// Neighbours along the depth are opposite in A, and equal in B but for the last bit.
  bool cancels = false;
};

/// Floats from 2^least to just under 2^(most + 1).
Draw floatsBetween(int least, int most);

/// `aBytes` of A, then `bBytes` of B, and then the addends.
Words drawOperands(const ByteOperands &operands, size_t aBytes, size_t bBytes, size_t addends,
                   Noise &noise);

} // namespace treadle::test
