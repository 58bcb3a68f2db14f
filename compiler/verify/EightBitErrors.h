// What `precision "8bit"` may add to the errors of one row.
#pragma once

#include "compiler/reference/Reference.h"
#include "dialect/attn/Precision.h"

namespace treadle::compiler {

struct EightBitErrors {
  EightBitErrors(const attn::EightBitProducts &products, const AttentionRow &row);

  /// Of each key's dot product.
  std::vector<double> dots;
  /// Relative, and the most that a weight loses after its factor, or an element of V, beyond that.
  double weightRounding = 0, valueRounding = 0;
  double weightUnderflow = 0, valueUnderflow = 0;
};

} // namespace treadle::compiler
