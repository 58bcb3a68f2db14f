// Conversions of the elements that are packed in an i32, the first in the low bits.
#pragma once

#include "compiler/lowering/Emitter.h"

namespace treadle::lowering {

/// The first `count` elements of `word`, as f32.
Registers unpack(Emitter &e, Val word, mlir::Type element, int count);

/// As many f32 as fit in a word, or fewer.
Val pack(Emitter &e, llvm::ArrayRef<Val> values, mlir::Type element);

/// Four 8-bit elements as two words of f16 or bf16. Every value is exact in both.
std::array<Val, 2> widenBytes(Emitter &e, Val word, mlir::Type from, mlir::Type to);
/// The same, but the first word has bytes 0 and 2, and the second 1 and 3.
std::array<Val, 2> widenAlternateBytes(Emitter &e, Val word, mlir::Type from, mlir::Type to);
/// Of the eight i4 in a word, those numbered `first` and `first + 4`, as f16 or bf16.
Val widenNibbles(Emitter &e, Val word, int first, mlir::Type to);

/// Each hex digit of `selector` picks one of the bytes of `low` (0 to 3) and `high` (4 to 7).
Val permuteBytes(Emitter &e, Val low, Val high, int selector);

} // namespace treadle::lowering
