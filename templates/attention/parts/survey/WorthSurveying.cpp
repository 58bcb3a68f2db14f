// Which masks get a survey unless the schedule says otherwise.
#include "dialect/attn/Queries.h"
#include "templates/attention/parts/LongMask.h"
#include "templates/attention/parts/Scoring.h"
#include "templates/attention/parts/survey/MaskSurvey.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"

namespace treadle::templates {
namespace {

using namespace mlir;
using namespace mlir::arith;

bool isReadLoosely(attn::ReadOp read, const AttentionProblem &problem) {
  if (isa<FloatType>(read.getType()))
    return true;
  const auto slice = attn::sliceOf(read.getIndices());
  // A table of blocks has few entries under a tile, and a mask matrix has a summary of its own.
  return attn::variesBy(read, attn::ByQuery) &&
         llvm::none_of(slice, llvm::IsaPred<DivSIOp, FloorDivSIOp, ShRSIOp>) &&
         !llvm::is_contained(readsOfBits(problem), read);
}

/// Whether a table is indexed by what a query or a key has read. The intervals then take in every
/// entry between the least index and the greatest, and scan both tables for it.
bool isIndirect(attn::ReadOp read) {
  return llvm::any_of(attn::sliceOf(read.getIndices()), [](Operation *op) {
    return isa<attn::ReadOp>(op) && (attn::variesBy(op->getResult(0), attn::ByKey) ||
                                     attn::variesBy(op->getResult(0), attn::ByQuery));
  });
}

/// Whether the intervals give wide bounds, or none, for an op that varies with the key.
bool isJudgedLoosely(Operation &op, const AttentionProblem &problem,
                     function_ref<bool(Value)> isByKey) {
  if (auto read = dyn_cast<attn::ReadOp>(op))
    return isReadLoosely(read, problem);
  if (isa<attn::CallOp, RemFOp, math::SinOp, math::CosOp, math::TanhOp, math::ErfOp>(op))
    return true;
  // A test of one bit is cheap, as in a tree of drafts.
  if (isa<AndIOp>(op) && matchPattern(op.getOperand(1), m_One()))
    return false;
  const Type type = op.getResult(0).getType();
  return isa<FloatType>(type) || isa<RemSIOp, RemUIOp>(op) ||
         (isa<AndIOp, OrIOp, XOrIOp>(op) && !type.isInteger(1)) ||
         (isa<MulIOp>(op) && llvm::all_of(op.getOperands(), isByKey));
}

} // namespace

bool isWorthSurveying(const AttentionProblem &problem) {
  constexpr int mostCheapSteps = 24;
  if (!problem.canSurveyMask())
    return false;
  Region &keep = problem.op.getKeep();
  if (hasLongMask(problem) || stepsByKey(keep) > mostCheapSteps ||
      llvm::any_of(keep.getOps<attn::ReadOp>(), isIndirect))
    return true;
  const auto variations = attn::variationsIn(keep);
  const auto isByKey = [&](Value value) { return (variations.lookup(value) & attn::ByKey) != 0; };
  return llvm::any_of(keep.front().without_terminator(), [&](Operation &op) {
    return isByKey(op.getResult(0)) && isJudgedLoosely(op, problem, isByKey);
  });
}

} // namespace treadle::templates
