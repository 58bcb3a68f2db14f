// The built-in schedule of Hopper's prefill.
#include "dialect/attn/Queries.h"
#include "templates/attention/hopper/HopperPrefill.h"
#include "templates/attention/parts/Scoring.h"
#include "templates/attention/parts/Window.h"

#include "mlir/Dialect/Math/IR/Math.h"

namespace treadle::templates {
namespace {

/// Beside a score of more steps the products take no time, and its copies would take ptxas long.
constexpr int longScore = 32;

/// What the spec's `score` adds to the work on each dot product.
struct ScoreWork {
  int steps = 0;
  bool readsTable = false;
  /// One whose entries cannot be staged, because they depend on the query too.
  bool readsTableByRow = false;
  bool callsTanh = false;
  /// Any other.
  bool callsFunction = false;

  explicit ScoreWork(const AttentionProblem &problem) {
    const auto variations = attn::variationsIn(problem.op.getScore());
    const std::vector<attn::ReadOp> byKey = readsByKey(problem);
    const auto variesByKey = [&](mlir::Value value) {
      return (variations.lookup(value) & attn::ByKey) != 0;
    };
    for (mlir::Operation &op : problem.op.getScore().getOps()) {
      if (op.getNumResults() != 0 && llvm::any_of(op.getOperands(), variesByKey) &&
          !isRareProduct(&op)) {
        ++steps;
        if (const auto read = mlir::dyn_cast<attn::ReadOp>(op)) {
          readsTable = true;
          readsTableByRow = readsTableByRow || !llvm::is_contained(byKey, read);
        }
        callsTanh = callsTanh || mlir::isa<mlir::math::TanhOp>(op);
        callsFunction =
            callsFunction ||
            mlir::isa<mlir::math::ExpOp, mlir::math::LogOp, mlir::math::SqrtOp, attn::CallOp>(op);
      }
    }
  }
};

bool fits(const AttentionProblem &problem, const HopperSchedule &s) {
  return Pipeline::sharedBytes(problem, s) <= problem.target.sharedBytesPerBlock;
}

/// The most keys with which a `weights` region spills no registers. With a softmax it needs the dot
/// products beside the scores, and for a factor beside the softmax too.
int keysBesideWeights(const AttentionProblem &problem, const HopperSchedule &s) {
  const bool isTight = s.consumers() == 3 || problem.v.dim > 128;
  if (!problem.op.hasSoftmax())
    return isTight ? 80 : 128;
  if (problem.op.hasWeightFactor() ||
      llvm::is_contained(problem.op.keyReductions(), attn::KeyReduction::WeightedSum))
    return isTight ? 48 : 80;
  return isTight ? 64 : 96;
}

bool canStagePairs(const AttentionProblem &problem, const HopperSchedule &s) {
  return !termsByDistance(problem).empty() ||
         (!s.speculative && !readsOfMatrices(problem, s.pack).empty());
}

/// Staging the tables that are read by pair is worth a buffer of Q, or else narrower blocks.
HopperSchedule withStagedPairs(const AttentionProblem &problem, const HopperSchedule &plain) {
  constexpr int leastKeys = 64;
  HopperSchedule s = plain;
  s.stagePairs = 1;
  for (; s.keys >= leastKeys; s.keys -= Operands(problem).weighsBytes() ? keysOfBytes : 32) {
    HopperSchedule lean = s;
    lean.queryBuffers = 1;
    lean.overlapTiles = false;
    for (const HopperSchedule &each : {s, lean})
      if (fitted(problem, each).stagePairs != 0)
        return each;
  }
  return plain;
}

/// Gives up a buffer of Q, and then keys, until the tiles fit. Tables get what room is left.
HopperSchedule withinSharedMemory(const AttentionProblem &problem, HopperSchedule s, int keyStep) {
  s.chooseOrder(problem);
  // Beside steps, a second buffer of Q is worth more than the 16 keys that would fit in its place.
  if (!problem.hasPlainCache() && !fits(problem, s))
    s.keys = std::min(s.keys, 96);
  if (!fits(problem, s)) {
    s.queryBuffers = 1;
    s.overlapTiles = false;
  }
  while (!fits(problem, s))
    s.keys -= keyStep;
  // The shortest steps of three warpgroups do not pay for the barrier.
  s.stageTables = !readsByKey(problem).empty() && !(s.consumers() == 3 && s.keys == 64);
  if (s.stageTables && !fits(problem, s))
    s.stageTables = false;
  return canStagePairs(problem, s) ? withStagedPairs(problem, s) : s;
}

/// For an 8-bit product with V. A warp's own latencies bound these kernels, not the tensor cores.
HopperSchedule chooseForBytes(const AttentionProblem &problem) {
  const ScoreWork score(problem);
  const int dim = problem.v.dim;
  const bool isHeavy = !problem.op.getWeights().empty() || score.steps > longScore ||
                       (dim > 192 && score.readsTable);
  HopperSchedule s;
  s.rows = 128;
  s.keys = s.slice = isHeavy ? 64 : 128;
  s.slack = mostSlack(problem);
  if (hasPlainPairs(problem) && (dim <= 64 || dim == 128) && problem.q.dim <= 192) {
    // Three have room only if the product with V is narrow, or can take over the registers of S.
    s.rows = 192;
  } else if (hasPlainPairs(problem) && dim < 128) {
    s.slice = 0;
  }
  return withinSharedMemory(problem, s, keysOfBytes);
}

/// Without shared heads, a tile of 192 tokens computes far more pairs than a narrow window keeps.
bool hasNarrowWindow(const AttentionProblem &problem) {
  constexpr int widest = 1024;
  const mlir::Value window = windowOf(problem);
  auto constant = window ? window.getDefiningOp<mlir::arith::ConstantIntOp>() : nullptr;
  return window && (!constant || constant.value() <= widest) && problem.groupSize() % 2 == 1 &&
         !problem.wantsPlainSchedule;
}

} // namespace

HopperSchedule fitted(const AttentionProblem &problem, HopperSchedule s) {
  while (s.stagePairs > 0 && !fits(problem, s))
    --s.stagePairs;
  return s;
}

HopperSchedule HopperPrefill::choose(const Problem &problem) {
  if (Operands(problem).weighsBytes())
    return chooseForBytes(problem);
  HopperSchedule s;
  // Narrow heads are bound by the exponentials, which a third warpgroup keeps busy.
  s.rows = std::max(problem.q.dim, problem.v.dim) <= 64 && !problem.hasNarrowCache() ? 192 : 128;
  s.keys = problem.v.dim > 192 ? 64 : problem.v.dim > 128 ? 96 : 128;
  const ScoreWork score(problem);
  // Rows that straddle L2's sectors load slowly, and a taller tile loads K and V less often.
  const bool straddles = !problem.wantsPlainSchedule && s.rows == 128 && problem.q.dim % 16 != 0 &&
                         std::max(problem.q.dim, problem.v.dim) <= 104 &&
                         !problem.hasNarrowCache() && score.steps == 0 &&
                         problem.op.getWeights().empty();
  if (straddles) {
    s.rows = 192;
    s.keys = 80;
  }
  const bool isWindowed =
      s.rows == 192 && !straddles && score.steps == 0 && hasNarrowWindow(problem);
  if (isWindowed) {
    s.rows = 128;
    s.pingPong = false;
  }
  constexpr int mostScoreSteps = 128 * 80;
  if (const int steps = score.steps + stepsByKey(problem.op.getWeights()); steps > longScore)
    s.keys = std::clamp(mostScoreSteps / steps / 16 * 16, 32, s.keys);
  // Skipping the maximum pays where plain arithmetic takes longer than the products.
  s.speculative = !isWindowed && score.steps <= longScore && !score.readsTable &&
                  !score.callsFunction && problem.op.getDropout().empty() &&
                  problem.op.getWeights().empty() && !problem.vCache.steps &&
                  (!score.callsTanh || problem.q.dim + problem.v.dim <= 256) &&
                  (problem.q.dim + problem.v.dim <= 160 || score.steps > 0);
  // It pays twice for each block that raises a maximum, which peaked logits often would.
  if (s.speculative)
    s.slack = mostSlack(problem);
  if (s.consumers() == 3) {
    s.stages = straddles ? 3 : 4;
    // Three warpgroups leave no registers for a score, or a mask's bits, beside 128 keys.
    if (score.steps > 0 || !readsOfBits(problem).empty() || problem.surveysMask() ||
        !problem.op.getDropout().empty())
      s.keys = std::min(s.keys, score.readsTableByRow ? 64 : 96);
  }
  if (!problem.op.getWeights().empty())
    s.keys = std::min(s.keys, keysBesideWeights(problem, s));
  return withinSharedMemory(problem, s, 16);
}

} // namespace treadle::templates
