// From a kernel's declaration to its op in the attn dialect.
#pragma once

#include "compiler/frontend/Evaluator.h"

namespace treadle::frontend {

/// The values that the user gave for constants and scalar arguments, by name.
using Overrides = std::map<std::string_view, const Expr *>;

/// What attention and transforms share: constants, scalars and tables.
class KernelBuilder {
public:
  /// Binds the constants.
  KernelBuilder(Evaluator &evaluator, const Declaration &kernel, const Overrides &overrides);
  KernelBuilder(const KernelBuilder &) = delete;
  KernelBuilder &operator=(const KernelBuilder &) = delete;

  /// Binds a parameter's name. Gives null for a scalar that is pinned.
  attn::ParameterAttr declare(const ParameterSyntax &parameter);
  /// A parameter with a storage kind, or attention's q, k or v, without binding its name.
  attn::ParameterAttr tokenTensor(const ParameterSyntax &parameter);

  /// Throws at the parameter that `broken` names, if there is one.
  void enforce(const std::optional<attn::Violation> &broken) const;

  /// Coordinates, which the kernel's own names may hide.
  Scope given;
  Scope scope;

private:
  void bindConstant(const Binding &constant);
  attn::ParameterAttr declareScalar(const ParameterSyntax &parameter);
  attn::ParameterAttr table(const ParameterSyntax &parameter);
  int64_t tableAxis(const Expr &axis);
  mlir::Type element(const ParameterSyntax &parameter);

  Evaluator &evaluator_;
  const Declaration &kernel_;
  const Overrides &overrides_;
};

/// These add the op at the builder's place.
void buildAttention(Evaluator &evaluator, const Declaration &kernel, const Overrides &overrides,
                    mlir::OpBuilder &builder);
void buildTransform(Evaluator &evaluator, const Declaration &kernel, const Overrides &overrides,
                    mlir::OpBuilder &builder);

} // namespace treadle::frontend
