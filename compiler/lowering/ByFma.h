// An SM has 16 lanes for special functions, and 128 for FMAs. Where the former hold a kernel up,
// some elements of a tile take these forms instead.
#pragma once

#include "compiler/lowering/Emitter.h"

#include <optional>

namespace treadle::lowering {

/// `op` on a thread's element `index` of a row, if `tile::byFmaAttribute` picks that element.
std::optional<Val> lowerByFma(Emitter &e, mlir::Operation &op, llvm::ArrayRef<Val> operands,
                              int index);

} // namespace treadle::lowering
