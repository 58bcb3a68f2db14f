// Which masks get a survey unless the schedule says otherwise.
#include "dialect/attn/Queries.h"
#include "templates/attention/parts/LongMask.h"
#include "templates/attention/parts/Scoring.h"
#include "templates/attention/parts/survey/MaskSurvey.h"

#include "mlir/Dialect/Math/IR/Math.h"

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
  const auto isReadByKey = [](Operation *op) {
    return isa<attn::ReadOp>(op) && attn::variesBy(op->getResult(0), attn::ByKey);
  };
  // A table of blocks has few entries under a tile, and a mask matrix has a summary of its own.
  const bool isByPair = attn::variesBy(read, attn::ByQuery) &&
                        llvm::none_of(slice, llvm::IsaPred<DivSIOp, FloorDivSIOp, ShRSIOp>) &&
                        !llvm::is_contained(readsOfBits(problem), read);
  return isByPair || llvm::any_of(slice, isReadByKey) ? Grip::Loose : Grip::Tight;
}

Grip gripOn(Operation &op, const AttentionProblem &problem, function_ref<bool(Value)> isByKey) {
  if (auto read = dyn_cast<attn::ReadOp>(op))
    return gripOnRead(read, problem);
  if (isa<attn::CallOp, RemFOp, math::SinOp, math::CosOp, math::TanhOp, math::ErfOp>(op))
    return Grip::None;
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
  Grip grip = stepsByKey(keep) > mostCheapSteps ? Grip::Loose : Grip::Tight;
  bool isByHead = false;
  for (Operation &op : keep.front().without_terminator()) {
    if (isByKey(op.getResult(0)))
      grip = std::max(grip, gripOn(op, problem, isByKey));
    if (auto coord = dyn_cast<attn::CoordOp>(op))
      isByHead = isByHead || coord.getWhich() == attn::Coordinate::QHead;
  }
  // Where no heads share it, a survey saves no evaluation, and only the tiles that it skips pay.
  return grip == Grip::None || (grip == Grip::Loose && !isByHead);
}

} // namespace treadle::templates
