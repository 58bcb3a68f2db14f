// Reads the launch plan out of the tile dialect.
#pragma once

#include "dialect/tile/Tile.h"
#include "runtime/plan/Plan.h"

#include "mlir/IR/BuiltinOps.h"

namespace treadle {

/// A kernel's parameters in order. Each is the list of the equal ops that ask for it.
std::vector<std::vector<mlir::Operation *>> parametersOf(tile::KernelOp kernel);

Plan planOf(mlir::ModuleOp module);

} // namespace treadle
