#include "dialect/attn/Precision.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace treadle::attn {
namespace {

/// Whether the least change of a real operand may change the result by much.
bool jumps(Operation &op) {
  // A test for NaN does not, nor one by which a derivative follows a function's own choice.
  if (auto comparison = dyn_cast<arith::CmpFOp>(op))
    return comparison.getLhs() != comparison.getRhs() &&
           comparison.getFastmath() != arith::FastMathFlags::afn;
  return isa<arith::FPToSIOp, arith::BitcastOp, arith::RemFOp, math::FloorOp, math::CeilOp,
             math::TruncOp, math::RoundEvenOp>(op);
}

bool isByte(Type element) { return element.getIntOrFloatBitWidth() == 8; }

} // namespace

OpSet opsAfterSums(Block &block) {
  OpSet ops;
  const auto isAfterSum = [&](Value value) { return ops.contains(value.getDefiningOp()); };
  for (Operation &op : block)
    if (isa<DotOp, WeightedSumOp, RowValueOp, SoftmaxOp, IncomingOp, ReduceOp, RotateOp>(op) ||
        llvm::any_of(op.getOperands(), isAfterSum))
      ops.insert(&op);
  return ops;
}

OpSet exactOps(Block &block) {
  const OpSet afterSums = opsAfterSums(block);
  OpSet ops;
  for (Operation &op : llvm::reverse(block))
    if (ops.contains(&op) || (jumps(op) && !afterSums.contains(&op)))
      for (const Value operand : op.getOperands())
        if (operand.getType().isFloat() && operand.getDefiningOp())
          ops.insert(operand.getDefiningOp());
  return ops;
}

Type operandTypeOf(AttentionOp kernel) {
  for (const HeadsAttr heads : {kernel.getQ(), kernel.getK(), kernel.getV()})
    if (heads.getElement().isBF16())
      return heads.getElement();
  // Every 8-bit value is exact in both types, and f16 gives more precise weights.
  return Float16Type::get(kernel.getContext());
}

bool multipliesAsStored(AttentionOp kernel) {
  const Type q = kernel.getQ().getElement(), k = kernel.getK().getElement();
  return isByte(q) && isByte(k) && q.isInteger() == k.isInteger() && kernel.getQuery().empty() &&
         !kernel.getQueryRest();
}

EightBitProducts::EightBitProducts(AttentionOp kernel)
    : roundsKeysAndValues(!isByte(kernel.getK().getElement()) ||
                          !isByte(kernel.getV().getElement())),
      q(kernel.getQ().getElement()), k(kernel.getK().getElement()), v(kernel.getV().getElement()) {
  const Type e4m3 = Float8E4M3FNType::get(kernel.getContext());
  if (roundsKeysAndValues) {
    k = IntegerType::get(kernel.getContext(), 8);
    v = e4m3;
  }
  roundsQueries = roundsKeysAndValues || !multipliesAsStored(kernel);
  if (roundsQueries)
    q = k.isInteger() ? k : e4m3;
  // Weights in whole steps would lose the small ones, and V in e4m3 its own precision.
  if (v.isInteger())
    v = {};
}

double tanhErrorInScore(AttentionOp kernel) {
  return operandTypeOf(kernel).isBF16() ? 0x1p-11 : 0x1p-16;
}

} // namespace treadle::attn
