#include "compiler/frontend/Kernel.h"

#include "runtime/Numeric.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace treadle::frontend {
namespace {

using attn::ParameterAttr;
using attn::ParameterKind;

void checkOverrides(const Declaration &kernel, const Overrides &overrides) {
  std::vector<std::string_view> known;
  for (const Binding &constant : kernel.constants)
    known.push_back(constant.name.text);
  for (const ParameterSyntax &parameter : kernel.parameters)
    if (!parameter.hasAxes)
      known.push_back(parameter.name.text);
  for (const std::string_view name : llvm::make_first_range(overrides))
    if (!llvm::is_contained(known, name))
      reject(kernel.name,
             fmt::format("'{}' has no constant or scalar argument '{}'", kernel.name.text,
                         printable(name)),
             suggest(name, known,
                     known.empty() ? "it has none"
                                   : fmt::format("it has {}", fmt::join(known, ", "))));
}

} // namespace

KernelBuilder::KernelBuilder(Evaluator &evaluator, const Declaration &kernel,
                             const Overrides &overrides)
    : given{&kernel}, scope{&kernel, &given}, evaluator_(evaluator), kernel_(kernel),
      overrides_(overrides) {
  evaluator.graph.place = kernel.name;
  checkOverrides(kernel, overrides);
  for (const Binding &constant : kernel.constants)
    bindConstant(constant);
}

void KernelBuilder::bindConstant(const Binding &constant) {
  const std::string_view name = constant.name.text;
  if (const auto chosen = overrides_.find(name); chosen != overrides_.end())
    scope.declare(constant.name, evaluator_.evaluate(*chosen->second, Scope()));
  else if (constant.value != nullptr)
    scope.declare(constant.name, evaluator_.evaluate(*constant.value, scope));
  else
    reject(constant.name, fmt::format("the constant '{}' has no value", name),
           fmt::format("give it a default, or set it with -D {}=... or in 'constants'", name));
}

mlir::Type KernelBuilder::element(const ParameterSyntax &parameter) {
  if (parameter.sliceEnd != nullptr)
    reject(parameter.element->place, "only attention's v can be a slice", "write v: k[:512]");
  if (parameter.fallback != nullptr && parameter.hasAxes)
    reject(parameter.fallback->place, "a tensor cannot have a default", "only scalars have one");
  return evaluator_.dtype(*parameter.element, scope);
}

ParameterAttr KernelBuilder::declare(const ParameterSyntax &parameter) {
  if (parameter.name.text == "stream" || parameter.name.text == "workspace")
    reject(parameter.name, fmt::format("'{}' is an option of every call", parameter.name.text),
           "choose another name");
  if (parameter.storage == "indexed")
    reject(parameter.name, "only attention's k and v can be indexed",
           "a transform writes such a cache as a paged one");
  if (parameter.storage.empty() && !parameter.hasAxes)
    return declareScalar(parameter);
  const ParameterAttr tensor =
      parameter.storage.empty() ? table(parameter) : tokenTensor(parameter);
  if (tensor.followsTokens())
    scope.declare(parameter.name, Scalar::of(evaluator_.graph.load(tensor)));
  else
    scope.declare(parameter.name, tensor);
  return tensor;
}

ParameterAttr KernelBuilder::declareScalar(const ParameterSyntax &parameter) {
  const std::string_view name = parameter.name.text;
  const mlir::Type type = element(parameter);
  const DType dtype = attn::dtypeOf(type).value_or(DType::I32);
  if (attn::readType(type) != type)
    reject(parameter.element->place, fmt::format("the scalar '{}' has a dtype for tensors", name),
           "a scalar is bool, i32, i64, f32 or f64; a tensor has axes in [ ]");
  const auto valueOf = [&](const Expr &expr, const Scope &names) {
    Scalar value = evaluator_.constant(expr, names, dtype, fmt::format("'{}'", name));
    value.real = roundTo(dtype, value.real);
    return value;
  };
  if (const auto pinned = overrides_.find(name); pinned != overrides_.end()) {
    scope.declare(parameter.name, valueOf(*pinned->second, Scope()));
    return {};
  }
  Graph &graph = evaluator_.graph;
  mlir::Attribute fallback;
  if (parameter.fallback != nullptr) {
    const Scalar value = valueOf(*parameter.fallback, scope);
    fallback = value.isReal() ? mlir::Attribute(graph.types().getFloatAttr(type, value.real))
                              : graph.types().getIntegerAttr(type, value.integer);
  }
  scope.declare(parameter.name, Scalar::of(graph.make<attn::ArgOp>(type, llvm::StringRef(name))));
  return ParameterAttr::get(graph.context(), graph.types().getStringAttr(name),
                            ParameterKind::Scalar, type, {}, 0, fallback);
}

int64_t KernelBuilder::tableAxis(const Expr &axis) {
  const std::string_view name = axis.place.text;
  if (axis.kind == Expr::Kind::Name && !scope.values.contains(name)) {
    if (name == "_")
      return ParameterAttr::anyAxis;
    if (name == "batch")
      return ParameterAttr::batchAxis;
    if (name == "tokens")
      return ParameterAttr::tokensAxis;
  }
  if (axis.kind == Expr::Kind::Member && axis.member.text == "len" &&
      kernel_.kind == Declaration::Kind::Attention && (name == "q" || name == "k"))
    return name == "q" ? ParameterAttr::queriesAxis : ParameterAttr::keysAxis;
  const int64_t size = evaluator_.constant(axis, scope, DType::I32, "an axis").integer;
  if (size < 0)
    reject(axis.place, fmt::format("an axis has size {}", size), "write _ for any size");
  return size;
}

ParameterAttr KernelBuilder::table(const ParameterSyntax &parameter) {
  const mlir::Type type = element(parameter);
  if (attn::isNibble(type))
    reject(parameter.element->place, "a table cannot hold i4",
           "only k, v and the targets of a transform can; read the bytes as u8");
  if (parameter.axes.size() > Tensor::maxRank)
    reject(parameter.name, fmt::format("a table has at most {} axes", Tensor::maxRank),
           "merge some of them");
  const auto shape =
      llvm::map_to_vector(parameter.axes, [&](auto *axis) { return tableAxis(*axis); });
  Graph &graph = evaluator_.graph;
  return ParameterAttr::get(graph.context(), graph.types().getStringAttr(parameter.name.text),
                            ParameterKind::Table, type, shape, 0, {});
}

ParameterAttr KernelBuilder::tokenTensor(const ParameterSyntax &parameter) {
  const mlir::Type type = element(parameter);
  if (!parameter.hasAxes)
    reject(parameter.element->place, fmt::format("'{}' has no axes", parameter.name.text),
           "write [heads, dim] after the dtype, or [] for one value per token");
  const auto shape = llvm::map_to_vector(parameter.axes, [&](const Expr *axis) {
    if (axis->place.text == "_")
      reject(axis->place, "heads and head dims cannot have any size", "write a constant");
    return evaluator_.constant(*axis, scope, DType::I32, "an axis").integer;
  });
  int64_t pageSize = 0;
  if (parameter.pageSize != nullptr) {
    pageSize = evaluator_.constant(*parameter.pageSize, scope, DType::I32, "the page size").integer;
    if (pageSize < 1)
      reject(parameter.pageSize->place, fmt::format("the page size is {}", pageSize),
             "write plain 'paged' to accept any page size");
  }
  Graph &graph = evaluator_.graph;
  return ParameterAttr::get(
      graph.context(), graph.types().getStringAttr(parameter.name.text),
      attn::symbolizeParameterKind(parameter.storage).value_or(ParameterKind::Dense), type, shape,
      pageSize, {});
}

void KernelBuilder::enforce(const std::optional<attn::Violation> &broken) const {
  if (!broken)
    return;
  Place place = kernel_.name;
  for (const ParameterSyntax &parameter :
       llvm::concat<const ParameterSyntax>(kernel_.parameters, kernel_.results))
    if (parameter.name.text == broken->parameter)
      place = parameter.name;
  reject(place, broken->message, broken->remedy);
}

} // namespace treadle::frontend
