// Stores made-up rows of K or V as a cache with steps, or of i4, holds them.
#pragma once

#include "compiler/verify/Random.h"

namespace treadle::compiler {

/// `rows` is [tokens, heads, dim], and `stored` is U8 if it holds i4. `steps` is [tokens, heads],
/// or [tokens, heads, groups], or null. Neighbouring steps differ up to fourfold, so that a kernel
/// which takes the wrong one shows it.
void quantize(const Tensor &rows, const Tensor &stored, const Tensor *steps, Random &random);

} // namespace treadle::compiler
