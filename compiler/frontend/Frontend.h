// From a spec's text to the attn dialect, and from there to how the kernel is called.
#pragma once

#include "compiler/Spec.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

namespace treadle::frontend {

/// These two throw an Error of kind Spec.
mlir::OwningOpRef<mlir::ModuleOp> buildModule(const SpecSource &source, mlir::MLIRContext &context);
std::vector<std::string> kernelNames(const SpecSource &source);

/// `kernel` is a verified `attn.attention` or `attn.transform`.
Interface interfaceOf(mlir::Operation *kernel);

} // namespace treadle::frontend
