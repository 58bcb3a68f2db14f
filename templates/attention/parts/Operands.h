// What Hopper's tensor cores multiply, and how Q, K and V come to be that.
#pragma once

#include "templates/attention/parts/Problem.h"

namespace treadle::templates {

/// The values of the key `eight_bits`.
enum EightBits : uint8_t { Never, WhereFaster, Always };

/// Why `precision "8bit"` can change nothing for this spec and these calls, or nothing if it can.
std::string_view obstacleToEightBits(const AttentionProblem &problem);

/// Whether a step does nothing for a pair but the softmax and, at times, a plain mask. Only then do
/// three warpgroups have the registers for 8-bit products.
bool hasPlainPairs(const AttentionProblem &problem);

struct Operands {
  explicit Operands(const AttentionProblem &problem);

  /// Of S = Q K^T and of O = P V.
  mlir::Type q, k, p, v;
  /// Whether the kernel reads copies that earlier launches have rounded to 8 bits.
  bool quantizesQueries = false, quantizesKeysAndValues = false;
  /// The channels of Q and K, in whole steps of the tensor cores.
  int depth;

  bool scoresBytes() const { return tile::bytesOf(k) == 1; }
  /// If so, V is transposed in shared memory.
  bool weighsBytes() const { return tile::bytesOf(v) == 1; }
};

} // namespace treadle::templates
