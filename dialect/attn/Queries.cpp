#include "dialect/attn/Queries.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

namespace treadle::attn {

std::optional<DType> dtypeOf(mlir::Type stored) {
  if (stored.isIndex())
    return DType::I64;
  for (int i = 0; i <= static_cast<int>(DType::E5M2); ++i)
    if (storedType(stored.getContext(), static_cast<DType>(i)) == stored)
      return static_cast<DType>(i);
  return std::nullopt;
}

mlir::Type storedType(mlir::MLIRContext *context, DType dtype) {
  mlir::Builder types(context);
  switch (dtype) {
  case DType::Bool:
    return types.getI1Type();
  case DType::I8:
  case DType::I16:
  case DType::I32:
  case DType::I64:
    return types.getIntegerType(8 * sizeOf(dtype));
  case DType::U8:
    return types.getIntegerType(8, /*isSigned=*/false);
  case DType::F16:
    return types.getF16Type();
  case DType::BF16:
    return types.getBF16Type();
  case DType::F32:
    return types.getF32Type();
  case DType::F64:
    return types.getF64Type();
  case DType::E4M3:
    return types.getType<mlir::Float8E4M3FNType>();
  case DType::E5M2:
    return types.getType<mlir::Float8E5M2Type>();
  }
  return {};
}

mlir::Type readType(mlir::Type stored) {
  mlir::Builder types(stored.getContext());
  if (stored.isInteger(1) || stored.isSignlessInteger(64) || stored.isF64())
    return stored;
  return stored.isIntOrIndex() ? mlir::Type(types.getI32Type()) : types.getF32Type();
}

bool isHeadElement(mlir::Type stored) {
  return stored.isF16() || stored.isBF16() || stored.isSignlessInteger(8) ||
         llvm::isa<mlir::Float8E4M3FNType, mlir::Float8E5M2Type>(stored);
}

llvm::SmallVector<ParameterAttr> parametersOf(mlir::Operation *kernel) {
  llvm::SmallVector<ParameterAttr> all;
  for (const char *list : {"parameters", "outputs"})
    if (auto array = kernel->getAttrOfType<mlir::ArrayAttr>(list))
      llvm::append_range(all, array.getAsRange<ParameterAttr>());
  return all;
}

ParameterAttr findParameter(mlir::Operation *kernel, llvm::StringRef name) {
  for (const ParameterAttr parameter : parametersOf(kernel))
    if (parameter.getName() == name)
      return parameter;
  return {};
}

bool AttentionOp::hasWeightFactor() {
  return !getWeights().empty() &&
         (!hasSoftmax() ||
          !matchPattern(getWeights().front().getTerminator()->getOperand(0), mlir::m_OneFloat()));
}

bool AttentionOp::outputUsesRowValues() { return !getOutput().getOps<RowValueOp>().empty(); }

llvm::SmallVector<KeyReduction> AttentionOp::keyReductions() {
  llvm::SmallVector<KeyReduction> kinds;
  if (const mlir::ArrayAttr names = getReductionsAttr())
    for (const llvm::StringRef name : names.getAsValueRange<mlir::StringAttr>())
      kinds.push_back(symbolizeKeyReduction(name).value_or(KeyReduction::Sum));
  return kinds;
}

llvm::SmallVector<std::string> AttentionOp::rowResultNames() {
  llvm::SmallVector<std::string> all;
  if (const mlir::ArrayAttr names = getResultNamesAttr())
    for (const llvm::StringRef name : names.getAsValueRange<mlir::StringAttr>())
      all.push_back(name.str());
  return all;
}

ParameterAttr leaderOf(TransformOp transform) {
  for (const auto parameter : transform.getParameters().getAsRange<ParameterAttr>())
    if (parameter.followsTokens())
      return parameter;
  return {};
}

void inlineTwin(CallOp call) {
  mlir::Block &twin = call.function().getTwin().front();
  mlir::IRMapping copies;
  copies.map(twin.getArguments(), call.getInputs());
  mlir::OpBuilder builder(call);
  for (mlir::Operation &step : twin.without_terminator())
    builder.clone(step, copies);
  call.replaceAllUsesWith(copies.lookup(twin.getTerminator()->getOperand(0)));
  call.erase();
}

bool isCoordinate(mlir::Value value, Coordinate which) {
  auto coord = value.getDefiningOp<CoordOp>();
  return coord && coord.getWhich() == which;
}

llvm::SmallVector<mlir::Operation *> sliceOf(mlir::ValueRange roots) {
  llvm::SetVector<mlir::Operation *> found;
  const auto add = [&](mlir::ValueRange values) {
    for (const mlir::Value value : values)
      if (mlir::Operation *op = value.getDefiningOp())
        found.insert(op);
  };
  add(roots);
  for (size_t next = 0; next < found.size(); ++next) // NOLINT(modernize-loop-convert): it grows
    add(found[next]->getOperands());
  llvm::SmallVector<mlir::Operation *> slice(found.begin(), found.end());
  llvm::sort(slice, [](auto *a, auto *b) { return a->isBeforeInBlock(b); });
  return slice;
}

unsigned variationOf(mlir::Operation *op, unsigned ofOperands, ParameterAttr loaded) {
  return llvm::TypeSwitch<mlir::Operation *, unsigned>(op)
      .Case<CoordOp, CoordRangeOp>([](auto coord) -> unsigned {
        switch (coord.getWhich()) {
        case Coordinate::QHead:
          return ByHead | ByQuery;
        case Coordinate::KHead:
          return ByHead | ByKvHead;
        case Coordinate::QRow:
        case Coordinate::QPos:
          return ByToken | ByQuery;
        case Coordinate::Channel:
          return ByChannel;
        case Coordinate::KPos:
        case Coordinate::Entry:
          return ByKey;
        default:
          return ByToken;
        }
      })
      .Case([&](LoadOp) {
        const size_t rank = loaded ? loaded.getShape().size() : 0;
        return ByToken | (rank > 0 ? ByHead : 0) | (rank > 1 ? ByChannel : 0);
      })
      .Case([](PairOp) { return ByPair; })
      .Case([&](RotateOp) { return (ofOperands & ~ByPair) | ByChannel; })
      .Case([&](ReduceOp) { return ofOperands & ~ByChannel; })
      .Case<DotOp, SoftmaxOp>([](auto) { return ByToken | ByHead | ByQuery | ByKey; })
      .Case([](IncomingOp) { return ByToken | ByHead | ByQuery | ByKey | ByChannel; })
      .Case([&](KeyElementOp) { return ofOperands | ByHead | ByKvHead | ByKey; })
      .Case([](RowValueOp) { return ByToken | ByHead | ByQuery; })
      .Case([](WeightedSumOp) { return ByToken | ByHead | ByChannel; })
      .Case([&](QueryElementOp) { return ofOperands | ByToken | ByHead; })
      .Default(ofOperands);
}

llvm::DenseMap<mlir::Value, unsigned> variationsIn(mlir::Region &region) {
  llvm::DenseMap<mlir::Value, unsigned> variations;
  for (mlir::Operation &op : region.getOps()) {
    unsigned ofOperands = 0;
    for (const mlir::Value operand : op.getOperands())
      ofOperands |= variations.lookup(operand);
    auto load = llvm::dyn_cast<LoadOp>(op);
    for (const mlir::Value result : op.getResults())
      variations[result] = variationOf(&op, ofOperands,
                                       load ? findParameter(region.getParentOp(), load.getTensor())
                                            : ParameterAttr());
  }
  return variations;
}

bool variesBy(mlir::Value value, Variation variation) {
  return (variationsIn(*value.getParentRegion()).lookup(value) & variation) != 0;
}

std::string misplacedIn(llvm::StringRef region, mlir::Operation *op) {
  const auto unless = [](bool allowed, const char *name) { return allowed ? "" : name; };
  const bool isDerivative = region.consume_front("d_");
  const bool hasDot = region == "score" || region == "weights";
  const bool isOfKey = region == "key" || region == "value";
  const bool hasChannels = isOfKey || region == "query" || region == "output";
  return llvm::TypeSwitch<mlir::Operation *, std::string>(op)
      .Case([&](CoordOp coord) {
        switch (coord.getWhich()) {
        case Coordinate::KPos:
          return unless(hasDot || isOfKey || region == "keep" || region == "dropout", "k.pos");
        case Coordinate::Entry:
          return unless(region == "keys", "an entry of a list");
        case Coordinate::QHead:
          return unless(!isOfKey && region != "keys", "q.head");
        case Coordinate::QRow:
        case Coordinate::QPos:
          return unless(!isOfKey, "the position of a query");
        default:
          return unless(coord.getWhich() != Coordinate::Channel || hasChannels, "channel");
        }
      })
      .Case([&](KeyElementOp element) {
        return element.getTensor() == "k" ? unless(region == "key", "an element of k")
                                          : unless(region == "value", "an element of v");
      })
      .Case([&](ReduceOp) { return unless(hasChannels, "a function of a row"); })
      .Case([&](DotOp) { return unless(hasDot, "dot(q, k)"); })
      .Case([&](RowValueOp) {
        return unless(region == "output" || region == "result", "key_sum or key_max");
      })
      .Case([&](SoftmaxOp) { return unless(isDerivative && region == "weights", "softmax"); })
      .Case([&](WeightedSumOp) { return unless(region == "output", "out"); })
      .Case([&](QueryElementOp) { return unless(region == "query", "an element of q"); })
      .Case<CoordRangeOp, ReadRangeOp>([&](auto) { return unless(region == "bounds", "a range"); })
      .Case<AccumulateOp, IncomingOp>([&](auto) { return unless(isDerivative, "a gradient"); })
      .Default(std::string());
}

llvm::SmallVector<ParameterAttr> inputsOf(mlir::Operation *assignment) {
  llvm::SmallVector<ParameterAttr> inputs;
  for (mlir::Operation *op : sliceOf(assignment->getOperands()))
    if (auto load = llvm::dyn_cast<LoadOp>(op))
      inputs.push_back(findParameter(assignment->getParentOp(), load.getTensor()));
  return inputs;
}

RowShape shapeOf(mlir::Operation *assignment) {
  if (auto accumulate = llvm::dyn_cast<AccumulateOp>(assignment)) {
    const llvm::ArrayRef<int64_t> rows = accumulate.getRowsAttr();
    return {rows[0], rows[1]};
  }
  auto store = llvm::cast<StoreOp>(assignment);
  const ParameterAttr target = findParameter(store->getParentOp(), store.getTensor());
  if (target.getShape().size() == 2)
    return {target.getShape()[0], target.getShape()[1]};
  for (const ParameterAttr input : inputsOf(store))
    if (input.getShape().size() == 2)
      return {target.getShape()[0], input.getShape()[1]};
  return {target.getShape()[0], 0};
}

} // namespace treadle::attn
