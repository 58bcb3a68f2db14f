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

/// What the intervals make of an op that varies with the key.
enum class Grip : uint8_t { Tight, Loose, None };

Grip gripOnRead(attn::ReadOp read, const AttentionProblem &problem) {
  if (isa<FloatType>(read.getType()))
    return Grip::None;
  const auto slice = attn::sliceOf(read.getIndices());
  // A table of blocks has few entries under a tile, and a mask matrix has a summary of its own.
  const bool isByPair = attn::variesBy(read, attn::ByQuery) &&
                        llvm::none_of(slice, llvm::IsaPred<DivSIOp, FloorDivSIOp, ShRSIOp>) &&
                        !llvm::is_contained(readsOfBits(problem), read);
  return isByPair ? Grip::Loose : Grip::Tight;
}

/// Whether a table is indexed by what a query or a key has read. The intervals then take in every
/// entry between the least index and the greatest, and scan both tables for it.
bool isIndirect(attn::ReadOp read) {
  return llvm::any_of(attn::sliceOf(read.getIndices()), [](Operation *op) {
    return isa<attn::ReadOp>(op) && (attn::variesBy(op->getResult(0), attn::ByKey) ||
                                     attn::variesBy(op->getResult(0), attn::ByQuery));
  });
}

Grip gripOn(Operation &op, const AttentionProblem &problem, function_ref<bool(Value)> isByKey) {
  if (auto read = dyn_cast<attn::ReadOp>(op))
    return gripOnRead(read, problem);
  if (isa<attn::CallOp, RemFOp, math::SinOp, math::CosOp, math::TanhOp, math::ErfOp>(op))
    return Grip::None;
  // A test of one bit is cheap, as in a tree of drafts.
  if (isa<AndIOp>(op) && matchPattern(op.getOperand(1), m_One()))
    return Grip::Tight;
  const Type type = op.getResult(0).getType();
  const bool isLoose = isa<FloatType>(type) || isa<RemSIOp, RemUIOp>(op) ||
                       (isa<AndIOp, OrIOp, XOrIOp>(op) && !type.isInteger(1)) ||
                       (isa<MulIOp>(op) && llvm::all_of(op.getOperands(), isByKey));
  return isLoose ? Grip::Loose : Grip::Tight;
}

} // namespace

bool isWorthSurveying(const AttentionProblem &problem) {
  constexpr int mostCheapSteps = 24;
  if (!problem.canSurveyMask())
    return false;
  Region &keep = problem.op.getKeep();
  if (hasLongMask(problem))
    return true;
  const auto variations = attn::variationsIn(keep);
  const auto isByKey = [&](Value value) { return (variations.lookup(value) & attn::ByKey) != 0; };
  Grip grip =
      stepsByKey(keep) > mostCheapSteps || llvm::any_of(keep.getOps<attn::ReadOp>(), isIndirect)
          ? Grip::Loose
          : Grip::Tight;
  for (Operation &op : keep.front().without_terminator())
    if (isByKey(op.getResult(0)))
      grip = std::max(grip, gripOn(op, problem, isByKey));
  // Where no heads share it, a survey saves no evaluation, and only the tiles that it skips pay.
  return grip == Grip::None || (grip == Grip::Loose && !problem.maskUses(attn::Coordinate::QHead));
}

} // namespace treadle::templates
