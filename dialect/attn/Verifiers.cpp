#include "dialect/attn/Gradients.h"

#include "mlir/IR/BuiltinOps.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/ADT/TypeSwitch.h"

namespace treadle::attn {
namespace {

using mlir::failed;
using mlir::failure;
using mlir::LogicalResult;
using mlir::success;

LogicalResult report(mlir::Operation *op, const std::optional<Violation> &broken) {
  return broken ? op->emitOpError(broken->message) : success();
}

LogicalResult verifyParameters(mlir::Operation *kernel) {
  llvm::StringSet<> names;
  for (const ParameterAttr parameter : parametersOf(kernel)) {
    if (!names.insert(parameter.getName()).second)
      return kernel->emitOpError("declares ") << parameter.getName() << " twice";
    const mlir::Type element = parameter.getElement();
    const bool isHeads = parameter.followsTokens() || parameter.getKind() == ParameterKind::Paged;
    if (!(dtypeOf(element) || (isHeads && isNibble(element))) ||
        (parameter.getKind() == ParameterKind::Scalar && readType(element) != element))
      return kernel->emitOpError("parameter ") << parameter.getName() << " cannot be " << element;
  }
  return report(kernel, checkGradients(kernel));
}

/// Checks that an op that names a parameter agrees with its declaration.
LogicalResult verifyUse(mlir::Operation *kernel, mlir::Operation *op) {
  const auto check = [&](llvm::StringRef name, auto agrees) -> LogicalResult {
    const ParameterAttr parameter = findParameter(kernel, name);
    if (!parameter)
      return op->emitOpError("names \"") << name << "\", which is not a parameter";
    if (!agrees(parameter))
      return op->emitOpError("does not agree with ") << parameter;
    return success();
  };
  const auto checkTable = [&](auto use, size_t rank, mlir::Type result) {
    return check(use.getTable(), [&](ParameterAttr table) {
      return table.getKind() == ParameterKind::Table && table.getShape().size() == rank &&
             table.getElement() == use.getStored() && readType(use.getStored()) == result;
    });
  };
  return llvm::TypeSwitch<mlir::Operation *, LogicalResult>(op)
      .Case([&](ArgOp arg) {
        return check(arg.getName(), [&](ParameterAttr scalar) {
          return scalar.getKind() == ParameterKind::Scalar && scalar.getElement() == arg.getType();
        });
      })
      .Case([&](ReadOp read) { return checkTable(read, read.getIndices().size(), read.getType()); })
      .Case([&](SearchOp search) { return checkTable(search, 1, search.getType()); })
      .Case([&](ExtentOp extent) {
        return check(extent.getTable(), [&](ParameterAttr tensor) {
          if (tensor.getKind() == ParameterKind::Paged)
            return extent.getAxis() < 2;
          return tensor.getKind() == ParameterKind::Table &&
                 extent.getAxis() < tensor.getShape().size();
        });
      })
      .Case([&](LoadOp load) {
        return check(load.getTensor(), [&](ParameterAttr tensor) {
          const bool isRow = tensor.getShape().size() == 2;
          return tensor.followsTokens() &&
                 (isRow ? load.getType().isF32() : load.getType() == readType(tensor.getElement()));
        });
      })
      .Case([&](StoreOp store) {
        return check(store.getTensor(), [&](ParameterAttr tensor) {
          return store.getValue().getType().isF32() != tensor.getElement().isInteger(32);
        });
      })
      .Default(success());
}

LogicalResult verifyBlock(mlir::Operation *kernel, llvm::StringRef name, mlir::Block &block,
                          llvm::ArrayRef<mlir::Type> results) {
  if (block.getNumArguments() != 0 || !llvm::isa<YieldOp>(block.back()) ||
      !llvm::equal(block.back().getOperandTypes(), results))
    return kernel->emitOpError("region '")
           << name << "' must have no arguments and yield (" << results << ")";
  const bool declaresParameters = kernel->hasAttr("parameters");
  for (mlir::Operation &op : block) {
    if (!llvm::is_contained({"attn", "arith", "math"}, op.getName().getDialectNamespace()))
      return op.emitOpError("is not a scalar op");
    if (declaresParameters && failed(verifyUse(kernel, &op)))
      return failure();
  }
  return success();
}

LogicalResult verifyWeights(AttentionOp kernel) {
  const size_t terms = kernel.keyReductions().size();
  if (const mlir::ArrayAttr kinds = kernel.getReductionsAttr())
    for (const llvm::StringRef kind : kinds.getAsValueRange<mlir::StringAttr>())
      if (!symbolizeKeyReduction(kind))
        return kernel.emitOpError("has no reduction '") << kind << "'";
  if (kernel.getWeights().empty() && (terms > 0 || !kernel.hasSoftmax()))
    return kernel.emitOpError("needs the region 'weights'");
  if (kernel.getRowResults().empty() != kernel.rowResultNames().empty())
    return kernel.emitOpError("needs 'row_results' and 'resultNames' together");
  if (!kernel.hasSoftmax() && !(kernel.getSink().empty() && kernel.getDropout().empty()))
    return kernel.emitOpError("needs a softmax for its sink or its dropout");
  const mlir::WalkResult walked = kernel->walk([&](mlir::Operation *op) {
    auto value = llvm::dyn_cast<RowValueOp>(op);
    auto incoming = llvm::dyn_cast<IncomingOp>(op);
    if ((value && value.getIndex() >= terms) || (incoming && incoming.getIndex() > terms))
      return mlir::WalkResult(op->emitOpError("names no reduction"));
    return mlir::WalkResult::advance();
  });
  return failure(walked.wasInterrupted());
}

bool belongsInTransform(mlir::Operation *op) {
  if (auto coord = llvm::dyn_cast<CoordOp>(op))
    return llvm::is_contained(
        {Coordinate::Request, Coordinate::QRow, Coordinate::QHead, Coordinate::Channel},
        coord.getWhich());
  if (auto accumulate = llvm::dyn_cast<AccumulateOp>(op))
    return accumulate.getRowsAttr() && accumulate.getRowsAttr().size() == 2;
  return llvm::isa<ReduceOp>(op) || misplacedIn("", op).empty();
}

LogicalResult verifyRotation(RotateOp rotate,
                             const llvm::DenseMap<mlir::Value, unsigned> &variations) {
  const PairingAttr pairing = rotate.getPairing();
  if (pairing.getDim() < 2 || pairing.getDim() % 2 != 0 || pairing.getOffset() < 0 ||
      pairing.getDim() > maxTransformDim || pairing.getOffset() > maxTransformDim)
    return rotate.emitOpError("needs an even number of channels within a row");
  if (((variations.lookup(rotate.getCos()) | variations.lookup(rotate.getSin())) & ByChannel) != 0)
    return rotate.emitOpError("has an angle that depends on the channel");
  return success();
}

bool takesPairs(mlir::OpOperand &operand) {
  mlir::Operation *op = operand.getOwner();
  if (llvm::isa<RotateOp>(op))
    return operand.getOperandNumber() != 0;
  return !llvm::isa<StoreOp, AccumulateOp, ReduceOp>(op);
}

} // namespace

LogicalResult ReadRangeOp::inferReturnTypes(mlir::MLIRContext *context,
                                            std::optional<mlir::Location> /*location*/,
                                            Adaptor adaptor,
                                            llvm::SmallVectorImpl<mlir::Type> &inferred) {
  const mlir::TypeAttr stored = adaptor.getStoredAttr();
  if (!stored)
    return failure();
  inferred.assign(2, mlir::IntegerType::get(context, stored.getValue().isInteger(64) ? 64 : 32));
  return success();
}

FunctionOp CallOp::function() {
  if (auto module = (*this)->getParentOfType<mlir::ModuleOp>())
    for (FunctionOp candidate : module.getOps<FunctionOp>())
      if (candidate.getName() == getCallee())
        return candidate;
  return {};
}

LogicalResult CallOp::verify() {
  FunctionOp callee = function();
  if (!callee || callee.getSignature() !=
                     mlir::FunctionType::get(getContext(), getInputs().getTypes(), getType()))
    return emitOpError("names no function of its type");
  return success();
}

LogicalResult FunctionOp::verifyRegions() {
  const mlir::FunctionType type = getSignature();
  const auto isScalar = [](mlir::Type scalar) { return readType(scalar) == scalar; };
  if (type.getNumInputs() != getInputs().size() || type.getNumResults() != 1 ||
      !llvm::all_of(type.getInputs(), isScalar) || !isScalar(type.getResult(0)))
    return emitOpError("needs a scalar for each input, and one as its result");
  if (getTwin().empty())
    return success();
  mlir::Block &twin = getTwin().front();
  const auto isArithmetic = [](mlir::Operation &op) {
    return llvm::is_contained({"arith", "math"}, op.getName().getDialectNamespace());
  };
  if (!llvm::isa<YieldOp>(twin.back()) || !llvm::all_of(twin.without_terminator(), isArithmetic) ||
      !llvm::equal(twin.getArgumentTypes(), type.getInputs()) ||
      !llvm::equal(twin.back().getOperandTypes(), type.getResults()))
    return emitOpError("needs a twin of its own type, made of arith and math");
  return success();
}

LogicalResult AttentionOp::verify() {
  if (failed(report(*this, checkHeads(getQ(), getK(), getV(), getValuesInKeys()))) ||
      failed(report(*this, checkCache(*this))))
    return failure();
  if (!isHeadElement(getOutType()) && !getOutType().isF32())
    return emitOpError("cannot store ") << getOutType();
  return verifyParameters(*this);
}

LogicalResult AttentionOp::verifyRegions() {
  const mlir::Type f32 = mlir::Float32Type::get(getContext());
  const mlir::Type i1 = mlir::IntegerType::get(getContext(), 1);
  const mlir::Type i32 = mlir::IntegerType::get(getContext(), 32);
  const auto check = [&](llvm::StringRef name, mlir::Region &region,
                         llvm::ArrayRef<mlir::Type> results) {
    if (region.empty())
      return true;
    for (mlir::Operation &op : region.front())
      if (!misplacedIn(name, &op).empty()) {
        op.emitOpError("cannot be in region '") << name << "'";
        return false;
      }
    return succeeded(verifyBlock(*this, name, region.front(), results));
  };
  if (!check("keys", getKeys(), {i32, i32}) || failed(report(*this, checkKeyList(*this))))
    return failure();
  const auto reals = [&](size_t count) { return llvm::SmallVector<mlir::Type>(count, f32); };
  const size_t terms = keyReductions().size();
  if (failed(verifyWeights(*this)) || !check("weights", getWeights(), reals(1 + terms)) ||
      !check("result", getRowResults(), reals(rowResultNames().size())) ||
      !check("d_weights", getDWeights(), reals(2)))
    return failure();
  if (getQueryRest() && (!getQuery().empty() || storedQueryDim() <= 0))
    return emitOpError("cannot have 'query', or no channels in 'q', if Q has two parts");
  if (getValuesInKeys() && computesKeysOrValues())
    return emitOpError("cannot have 'key' or 'value' if V is a slice of K");
  return success(check("query", getQuery(), f32) && check("key", getKey(), f32) &&
                 check("value", getValue(), f32) && check("d_key", getDKey(), {}) &&
                 check("d_value", getDValue(), {}) && check("keep", getKeep(), i1) &&
                 check("score", getScore(), f32) && check("scale", getScale(), f32) &&
                 check("sink", getSink(), f32) && check("output", getOutput(), f32) &&
                 check("dropout", getDropout(), {i1, f32}) &&
                 check("bounds", getBounds(), {i1, i1}) && check("d_query", getDQuery(), {}) &&
                 check("d_score", getDScore(), {f32, f32}) && check("d_sink", getDSink(), {}) &&
                 check("d_output", getDOutput(), reals(outputUsesRowValues() ? 1 + terms : 1)));
}

LogicalResult TransformOp::verify() {
  if (failed(verifyParameters(*this)))
    return failure();
  return report(*this, checkTransformParameters(*this));
}

LogicalResult TransformOp::verifyRegions() {
  mlir::Block &body = getBody().front();
  if (failed(verifyBlock(*this, "body", body, {})))
    return failure();
  const auto variations = variationsIn(getBody());
  for (mlir::Operation &op : body) {
    if (!belongsInTransform(&op))
      return op.emitOpError("cannot be in a transform");
    for (mlir::OpOperand &operand : op.getOpOperands())
      if ((variations.lookup(operand.get()) & ByPair) != 0 && !takesPairs(operand))
        return op.emitOpError("uses a pair outside the angle of a rotation");
    auto rotate = llvm::dyn_cast<RotateOp>(op);
    if (rotate && failed(verifyRotation(rotate, variations)))
      return failure();
    auto store = llvm::dyn_cast<StoreOp>(op);
    if (store && failed(report(store, checkStore(store))))
      return failure();
  }
  return success();
}

} // namespace treadle::attn
