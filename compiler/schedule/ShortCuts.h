// Cheaper arithmetic in a kernel's clauses, as far as dialect/attn/Precision.h allows.
#pragma once

#include "templates/Template.h"

namespace treadle::compiler {

/// For a kernel that a template is about to emit. The reference must not see it afterwards.
void takeShortCuts(mlir::Operation *kernel, const Target &target);

} // namespace treadle::compiler
