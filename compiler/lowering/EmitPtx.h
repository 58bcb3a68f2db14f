#pragma once

#include "runtime/device/Targets.h"

#include <future>
#include <span>
#include <string>

namespace mlir {
class DialectRegistry;
class ModuleOp;
} // namespace mlir

namespace treadle {

void registerLlvmTranslation(mlir::DialectRegistry &registry);

/// The LLVM IR of a module in the LLVM and NVVM dialects, as the back end is given it.
std::string printLlvm(mlir::ModuleOp module, const Target &target);

/// Takes such a module through LLVM's NVPTX back end, on another thread. The module is not needed
/// once this returns.
std::future<std::string> emitPtx(mlir::ModuleOp module, const Target &target);

/// One PTX module with the entries of all these, which `emitPtx` made for one target. Only the
/// first one's declarations are kept.
std::string joinPtx(std::span<std::future<std::string>> modules);

} // namespace treadle
