#pragma once

namespace mlir {
class DialectRegistry;
} // namespace mlir

namespace treadle {

void registerDialects(mlir::DialectRegistry &registry);

/// Names every pass for treadle-opt. Compiling does not need it.
void registerPasses();

} // namespace treadle
