// A thread's columns are one base plus constants. Keeping the constants outermost lets a row's
// elements share the rest of the work, and leaves the columns out of registers.
#pragma once

#include "compiler/lowering/Emitter.h"

namespace treadle::lowering {

/// `base + offset`, which must not overflow, in a form that `foldOffsets` recognises.
Val withOffset(Val base, int64_t offset);

/// `op` on these operands, if it can work on their base and keep or absorb their offset.
std::optional<Val> foldOffsets(Emitter &e, mlir::Operation &op, llvm::ArrayRef<Val> operands);

} // namespace treadle::lowering
