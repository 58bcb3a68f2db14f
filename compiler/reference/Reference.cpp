#include "compiler/reference/Kernels.h"

#include "mlir/IR/BuiltinOps.h"

namespace treadle {

void runReference(const Spec &spec, std::span<const Argument> arguments,
                  const ReferenceHooks &hooks) {
  NamedArguments named;
  for (const auto [parameter, argument] : llvm::zip(spec.interface().parameters, arguments))
    named[parameter.name] = argument;
  mlir::Operation &kernel = spec.module().getBody()->front();
  if (auto attention = llvm::dyn_cast<attn::AttentionOp>(kernel))
    reference::runAttention(attention, named, hooks);
  else
    reference::runTransform(llvm::cast<attn::TransformOp>(kernel), named);
}

} // namespace treadle
