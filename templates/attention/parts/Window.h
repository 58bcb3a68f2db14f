#pragma once

#include "templates/attention/parts/Problem.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace treadle::templates {

/// The constant or the scalar argument by which `keep` plainly bounds `q.pos - k.pos`, or its
/// magnitude. Null if there is none. It only guides choices.
mlir::Value windowOf(const AttentionProblem &problem);

} // namespace treadle::templates
