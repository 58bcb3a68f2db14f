#include "dialect/attn/Gradients.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

#include <fmt/format.h>

namespace treadle::attn {
namespace {

using Verdict = std::optional<Violation>;

constexpr int64_t widestHead = 256;

bool isNarrow(mlir::Type stored) {
  return !stored.isIndex() && stored.getIntOrFloatBitWidth() >= 4 &&
         stored.getIntOrFloatBitWidth() <= 8;
}

Violation tooNarrow(const std::string &name, mlir::Type stored) {
  return {name,
          fmt::format("there is no gradient through '{}', which has {} bits", name,
                      stored.getIntOrFloatBitWidth()),
          "train in f16 or bf16"};
}

Verdict checkAttention(AttentionOp op) {
  if (op.getQueryRest())
    return Violation{"q", "there is no gradient through 'q_rest'", "pass Q as one tensor"};
  for (const auto &[name, isGiven] : {std::pair{"k_rest", op.getKeyRest().has_value()},
                                      {"k_steps", op.getKeySteps().has_value()},
                                      {"v_steps", op.getValueSteps().has_value()}})
    if (isGiven)
      return Violation{name, fmt::format("there is no gradient through '{}'", name),
                       "pass K and V as one tensor each, in f16 or bf16"};
  if (op.getEightBit())
    return Violation{"", "there is no gradient with precision \"8bit\"",
                     "train with the exact precision"};
  if (op.listsKeys())
    return Violation{"k", "there is no gradient through lists of keys",
                     "to train, choose the keys with a mask in 'keep'"};
  for (RowValueOp value : op.getOutput().getOps<RowValueOp>())
    if (op.keyReductions()[value.getIndex()] == KeyReduction::Max)
      return Violation{"", "there is no gradient through key_max, which 'output' uses",
                       "use it only in a 'result' clause"};
  if (op.getK().getStorage() == Storage::Paged)
    return Violation{"k", "there is no gradient through 'k' and 'v', which are paged",
                     "pass them dense or ragged"};
  for (const auto &[name, heads] :
       {std::pair{"q", op.getQ()}, {"k", op.getK()}, {"v", op.getV()}}) {
    if (isNarrow(heads.getElement()))
      return tooNarrow(name, heads.getElement());
    if (heads.getDim() > widestHead)
      return Violation{name, fmt::format("'{}' has a head dim of {}", name, heads.getDim()),
                       fmt::format("a backward pass takes up to {}", widestHead)};
  }
  return isNarrow(op.getOutType()) ? Verdict(tooNarrow("out", op.getOutType())) : std::nullopt;
}

Verdict checkTransform(TransformOp op) {
  for (StoreOp store : op.getOps<StoreOp>()) {
    const std::string name = store.getTensor().str();
    const ParameterAttr target = findParameter(op, name);
    if (!llvm::is_contained(op.getOutputs(), target))
      return Violation{
          name, fmt::format("there is no gradient through '{}', which is written in place", name),
          "assign a result instead"};
    if (isNarrow(target.getElement()))
      return tooNarrow(name, target.getElement());
  }
  return std::nullopt;
}

Verdict checkWanted(mlir::Operation *kernel, const std::string &name) {
  if (auto attention = llvm::dyn_cast<AttentionOp>(kernel)) {
    if (name == "v" && attention.getValuesInKeys())
      return Violation{name, "'v' is a slice of 'k'", "its gradient is a part of that of 'k'"};
    if (name == "q" || name == "k" || name == "v")
      return std::nullopt;
  }
  const ParameterAttr parameter = findParameter(kernel, name);
  if (!parameter ||
      !llvm::is_contained(kernel->getAttrOfType<mlir::ArrayAttr>("parameters"), parameter))
    return Violation{name, fmt::format("'{}' is not an input that has a gradient", name),
                     "name a tensor of reals that the spec declares"};
  if (!parameter.getElement().isFloat() || parameter.getKind() == ParameterKind::Paged)
    return Violation{name, fmt::format("'{}' has no gradient", name),
                     "only tensors of reals that the kernel reads have one"};
  if (parameter.getKind() == ParameterKind::Scalar)
    return Violation{name, fmt::format("'{}' is a scalar, which has no gradient", name),
                     fmt::format("declare it as a table with no axes: {}: f32[]", name)};
  return isNarrow(parameter.getElement()) ? Verdict(tooNarrow(name, parameter.getElement()))
                                          : std::nullopt;
}

Verdict checkNames(mlir::Operation *kernel) {
  llvm::SmallVector<std::string> added{"deterministic"};
  for (const std::string &name : gradientsOf(kernel))
    added.push_back(gradientName(name));
  if (auto transform = llvm::dyn_cast<TransformOp>(kernel))
    for (const auto result : transform.getOutputs().getAsRange<ParameterAttr>())
      added.push_back(gradientName(result.getName()));
  else
    added.append({"d_out", "d_lse"});
  for (const std::string &name : added)
    if (findParameter(kernel, name))
      return Violation{
          name, fmt::format("'{}' is an argument that a backward pass declares itself", name),
          "choose another name"};
  return std::nullopt;
}

Verdict checkCalls(mlir::Operation *kernel) {
  auto attention = llvm::dyn_cast<AttentionOp>(kernel);
  const auto isReal = [](mlir::Type type) { return type.isFloat(); };
  for (mlir::Region &region : kernel->getRegions()) {
    if (attention &&
        llvm::is_contained(
            {&attention.getKeep(), &attention.getDropout(), &attention.getRowResults()}, &region))
      continue;
    for (CallOp call : region.getOps<CallOp>())
      if (isReal(call.getType()) && llvm::any_of(call.getInputs().getTypes(), isReal) &&
          call.function() && call.function().getTwin().empty())
        return Violation{"",
                         fmt::format("'{}' is CUDA C++ and has no twin to differentiate",
                                     call.getCallee().str()),
                         "write 'twin' and the same value in the spec language before its '{'"};
  }
  return std::nullopt;
}

} // namespace

llvm::SmallVector<std::string> gradientsOf(mlir::Operation *kernel) {
  llvm::SmallVector<std::string> names;
  if (const auto array = kernel->getAttrOfType<mlir::ArrayAttr>("gradients"))
    for (const llvm::StringRef name : array.getAsValueRange<mlir::StringAttr>())
      names.push_back(name.str());
  return names;
}

Verdict checkGradients(mlir::Operation *kernel) {
  const llvm::SmallVector<std::string> wanted = gradientsOf(kernel);
  if (wanted.empty())
    return std::nullopt;
  auto attention = llvm::dyn_cast<AttentionOp>(kernel);
  if (Verdict broken =
          attention ? checkAttention(attention) : checkTransform(llvm::cast<TransformOp>(kernel)))
    return broken;
  for (const std::string &name : wanted)
    if (Verdict broken = checkWanted(kernel, name))
      return broken;
  if (Verdict broken = checkNames(kernel))
    return broken;
  return checkCalls(kernel);
}

bool hasSummedGradient(ParameterAttr parameter) {
  return !parameter.followsTokens() || parameter.getShape().empty() ||
         parameter.getElement().isF64();
}

mlir::Value convertedBy(mlir::Operation *op) {
  using mlir::arith::BitcastOp;
  if (op->hasAttr(conversionAttribute))
    return op->getOperand(0);
  // Only such a conversion makes a real of bits, and the real's own bits come first in each step.
  if (!llvm::isa<BitcastOp>(op) || !op->getResult(0).getType().isFloat())
    return {};
  mlir::Value value = op->getOperand(0);
  while (!value.getType().isFloat() && value.getDefiningOp()->getNumOperands() > 0)
    value = value.getDefiningOp()->getOperand(0);
  return value.getType().isFloat() ? value : mlir::Value();
}

} // namespace treadle::attn
