#include "compiler/schedule/ShortCuts.h"

#include "dialect/attn/Precision.h"
#include "dialect/tile/Val.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"

#include <cmath>

using namespace mlir;

namespace treadle::compiler {
namespace {

/// Tells the lowering which ops must be exact, and which may take the hardware's short cuts.
void markPrecision(Operation *kernel, const Target &target) {
  auto attention = dyn_cast<attn::AttentionOp>(kernel);
  const bool tanhServes = attention && target.tanhError <= attn::tanhErrorInScore(attention);
  for (Region &region : kernel->getRegions()) {
    if (region.empty())
      continue;
    const attn::OpSet exact = attn::exactOps(region.front());
    const attn::OpSet afterSums = attn::opsAfterSums(region.front());
    for (Operation *op : exact)
      if (!isa<arith::ConstantOp>(op))
        op->setAttr(attn::exactAttribute, UnitAttr::get(op->getContext()));
    for (auto op : region.getOps<math::ExpOp>())
      if (afterSums.contains(op))
        op.setFastmath(arith::FastMathFlags::afn);
    for (auto op : region.getOps<math::TanhOp>())
      if (tanhServes && !exact.contains(op) &&
          (&region == &attention.getScore() || &region == &attention.getDScore()))
        op.setFastmath(arith::FastMathFlags::afn);
  }
}

/// Whether it is `1 / (1 + exp(x))`.
bool isSigmoid(arith::DivFOp op) {
  const auto isOnePlusExp = [](Value one, Value other) {
    return matchPattern(one, m_OneFloat()) &&
           isa_and_present<math::ExpOp, math::Exp2Op>(other.getDefiningOp());
  };
  auto sum = op.getRhs().getDefiningOp<arith::AddFOp>();
  return sum && matchPattern(op.getLhs(), m_OneFloat()) &&
         (isOnePlusExp(sum.getLhs(), sum.getRhs()) || isOnePlusExp(sum.getRhs(), sum.getLhs()));
}

/// A `weights` region is computed for each pair, and no factor of it can join the softmax's scale.
void cheapenDivisions(Region &region) {
  if (region.empty())
    return;
  const attn::OpSet afterSums = attn::opsAfterSums(region.front());
  for (arith::DivFOp op : llvm::to_vector(region.getOps<arith::DivFOp>())) {
    if (!afterSums.contains(op) || !op.getType().isF32())
      continue;
    if (isSigmoid(op))
      op->setAttr(tile::reciprocalAttribute, UnitAttr::get(op.getContext()));
    APFloat divisor(0.0F);
    if (!matchPattern(op.getRhs(), m_ConstantFloat(&divisor)))
      continue;
    const float inverse = 1 / divisor.convertToFloat();
    if (!std::isnormal(inverse))
      continue;
    OpBuilder builder(op);
    const Value factor =
        arith::ConstantOp::create(builder, op.getLoc(), builder.getF32FloatAttr(inverse));
    op.replaceAllUsesWith(Value(arith::MulFOp::create(builder, op.getLoc(), op.getLhs(), factor)));
    op.erase();
  }
}

} // namespace

void takeShortCuts(Operation *kernel, const Target &target) {
  markPrecision(kernel, target);
  if (auto attention = dyn_cast<attn::AttentionOp>(kernel)) {
    for (Region *region : {&attention.getWeights(), &attention.getDWeights()})
      cheapenDivisions(*region);
    // The limit on lengths keeps the distance between two coordinates within i32.
    kernel->walk([](arith::SubIOp op) {
      if (op.getLhs().getDefiningOp<attn::CoordOp>() && op.getRhs().getDefiningOp<attn::CoordOp>())
        op.setOverflowFlags(arith::IntegerOverflowFlags::nsw);
    });
  }
}

} // namespace treadle::compiler
