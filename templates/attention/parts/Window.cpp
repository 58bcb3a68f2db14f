#include "templates/attention/parts/Window.h"

#include "dialect/attn/Queries.h"

#include "mlir/Dialect/Math/IR/Math.h"

namespace treadle::templates {
namespace {

using namespace mlir::arith;

bool isDistance(mlir::Value value) {
  if (auto magnitude = value.getDefiningOp<mlir::math::AbsIOp>())
    return isDistance(magnitude.getOperand());
  auto difference = value.getDefiningOp<SubIOp>();
  return difference && isCoordinate(difference.getLhs(), attn::Coordinate::QPos) &&
         isCoordinate(difference.getRhs(), attn::Coordinate::KPos);
}

mlir::Value boundIn(mlir::Value keep) {
  if (auto both = keep.getDefiningOp<AndIOp>()) {
    const mlir::Value left = boundIn(both.getLhs());
    return left ? left : boundIn(both.getRhs());
  }
  auto test = keep.getDefiningOp<CmpIOp>();
  const bool isBound =
      test && llvm::is_contained({CmpIPredicate::slt, CmpIPredicate::sle}, test.getPredicate()) &&
      isDistance(test.getLhs()) &&
      mlir::isa_and_present<ConstantIntOp, attn::ArgOp>(test.getRhs().getDefiningOp());
  return isBound ? test.getRhs() : mlir::Value();
}

} // namespace

mlir::Value windowOf(const AttentionProblem &problem) {
  mlir::Region &keep = problem.op.getKeep();
  return keep.empty() ? mlir::Value() : boundIn(keep.front().getTerminator()->getOperand(0));
}

} // namespace treadle::templates
