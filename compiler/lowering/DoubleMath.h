// Maths functions on f64, which a rope's frequencies need, as branch-free sequences.
#pragma once

#include "compiler/lowering/Emitter.h"

namespace treadle::lowering {

/// Coefficients from the highest power down.
Val polynomial(Val x, llvm::ArrayRef<double> coefficients);

/// `base ** exponent`, given `abs(base) ** exponent`.
Val signedPower(Emitter &e, Val base, Val exponent, Val magnitude);

/// An op whose result is f64. Sine and cosine have the hardware's f32 accuracy at any angle. The
/// others are within a few units in the last place, but may take subnormal numbers as zero.
Val lowerDoubleOp(Emitter &e, mlir::Operation &op, llvm::ArrayRef<Val> operands);

} // namespace treadle::lowering
