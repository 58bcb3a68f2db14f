// From a spec's text to the attn dialect, and from there to how the kernel is called.
#pragma once

#include "compiler/Spec.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

namespace treadle::frontend {

/// These two throw an Error of kind Spec.
mlir::OwningOpRef<mlir::ModuleOp> buildModule(const SpecSource &source, mlir::MLIRContext &context);
std::vector<std::string> kernelNames(const SpecSource &source);

/// A mistake in the CUDA C++ of an extern function.
struct CudaMistake {
  std::string message;
  std::string remedy;
  /// In the function's body, counting from 1 at its '{'. 0 blames the function as a whole.
  int line = 0;
  /// In bytes, from 0.
  size_t column = 0;
};

/// Throws an Error of kind Spec that points into `source`.
[[noreturn]] void rejectExtern(const SpecSource &source, std::string_view function,
                               const CudaMistake &mistake);

/// `kernel` is a verified `attn.attention` or `attn.transform`.
Interface interfaceOf(mlir::Operation *kernel);

} // namespace treadle::frontend
