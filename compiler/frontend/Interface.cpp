#include "compiler/frontend/Interface.h"

#include "compiler/frontend/Frontend.h"

#include "llvm/ADT/StringExtras.h"

#include <fmt/format.h>

namespace treadle::frontend {
namespace {

constexpr int64_t countLimit = (int64_t{1} << 31) - 1024;
constexpr int vectorBytes = 16;

std::vector<DType> accepted(mlir::Type element) {
  if (element.isIndex())
    return {DType::I32, DType::I64};
  return {attn::isNibble(element) ? DType::U8 : attn::dtypeOf(element).value_or(DType::F32)};
}

Argument fallbackOf(attn::ParameterAttr scalar) {
  if (const auto real = llvm::dyn_cast_if_present<mlir::FloatAttr>(scalar.getFallback()))
    return real.getValueAsDouble();
  const auto integer = llvm::dyn_cast_if_present<mlir::IntegerAttr>(scalar.getFallback());
  if (!integer)
    return {};
  if (scalar.getElement().isInteger(1))
    return !integer.getValue().isZero();
  return integer.getInt();
}

} // namespace

Parameter tensorParameter(std::string name, mlir::Type element, std::vector<Formula> leading,
                          llvm::ArrayRef<int64_t> declared, const NamedAxes &named) {
  for (const int64_t axis : declared) {
    const auto meaning = named.find(axis);
    leading.push_back(axis >= 0                ? std::to_string(axis)
                      : meaning != named.end() ? meaning->second
                                               : "");
  }
  if (attn::isNibble(element))
    leading.back() = std::to_string(declared.back() / 2);
  return {.name = std::move(name),
          .isTensor = true,
          .dtypes = accepted(element),
          .shape = std::move(leading)};
}

void addScalarOrTable(Interface &interface, attn::ParameterAttr declared, const NamedAxes &named) {
  const std::string name = declared.getName().str();
  if (declared.getKind() == attn::ParameterKind::Scalar) {
    interface.parameters.push_back({.name = name,
                                    .dtypes = accepted(declared.getElement()),
                                    .optional = static_cast<bool>(declared.getFallback()),
                                    .fallback = fallbackOf(declared)});
    return;
  }
  const Parameter &table = interface.parameters.emplace_back(
      tensorParameter(name, declared.getElement(), {}, declared.getShape(), named));
  for (const auto [axis, size] : llvm::enumerate(table.shape))
    if (size.empty())
      interface.checks.push_back(fitsInIndex(fmt::format("{}.shape[{}]", name, axis),
                                             fmt::format("axis {} of '{}'", axis, name)));
}

Check fitsInIndex(const Formula &count, std::string_view what) {
  return {fmt::format("({}) < {}", count, countLimit),
          fmt::format("{} is {{{}}}, but must be below {}", what, count, countLimit)};
}

Trait alignment(const Interface &interface, llvm::ArrayRef<std::string> tensors) {
  std::vector<Formula> conditions;
  std::vector<Formula> addresses;
  for (const Parameter &tensor : interface.parameters) {
    if (!llvm::is_contained(tensors, tensor.name))
      continue;
    const int size = sizeOf(tensor.dtypes.front());
    if (std::stoll(tensor.shape.back()) * size % vectorBytes != 0)
      return {trait::aligned, "0", {0}};
    const size_t last = tensor.shape.size() - 1;
    addresses.push_back(fmt::format("{}.address % {} == 0", tensor.name, vectorBytes));
    conditions.push_back(fmt::format("{}.stride[{}] == {}", tensor.name, last, size));
    for (size_t axis = 0; axis < last; ++axis)
      conditions.push_back(fmt::format("{0}.stride[{1}] % {2} == 0 && {0}.stride[{1}] >= 0",
                                       tensor.name, axis, vectorBytes));
  }
  // A warm call evaluates again all that follows the first address.
  llvm::append_range(conditions, addresses);
  return {trait::aligned, conditions.empty() ? "1" : llvm::join(conditions, " && "), {1}};
}

Interface interfaceOf(mlir::Operation *kernel) {
  auto attention = llvm::dyn_cast<attn::AttentionOp>(kernel);
  Interface forward = attention ? attentionInterface(attention)
                                : transformInterface(llvm::cast<attn::TransformOp>(kernel));
  return kernel->hasAttr("gradients") ? backwardInterface(std::move(forward), kernel) : forward;
}

} // namespace treadle::frontend
