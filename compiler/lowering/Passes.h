#pragma once

#include <memory>

namespace mlir {
class OpPassManager;
class Pass;
} // namespace mlir

namespace treadle {

struct Target;

/// Replaces each tile.kernel by an llvm.func of scalars. NVVM ops and inline PTX do the GPU's work;
/// `arith`, `math` and `scf` remain.
std::unique_ptr<mlir::Pass> createTileToNvvmPass(const Target &target);

/// Lowers what tile-to-nvvm leaves to the LLVM dialect.
void addScalarsToLlvmPasses(mlir::OpPassManager &passes);

} // namespace treadle
