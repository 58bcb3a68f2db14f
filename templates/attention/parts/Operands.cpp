#include "templates/attention/parts/Operands.h"

#include "dialect/attn/Precision.h"
#include "templates/attention/parts/Scoring.h"
#include "templates/attention/parts/StagedTables.h"

namespace treadle::templates {

std::string_view obstacleToEightBits(const AttentionProblem &problem) {
  if (!problem.target.isHopper)
    return "only Hopper's kernels multiply in 8 bits";
  if (problem.isWide())
    return "8-bit products take head dims of up to 256";
  if (!problem.hasPrefill())
    return "these calls are bound by reading K and V, not by the products";
  if (!problem.hasPlainCache())
    return "8-bit products take no steps, k_rest or i4";
  if (!problem.copiesKeys())
    return "8-bit products need K and V in aligned rows, which TMA can load as they are";
  return {};
}

bool hasPlainPairs(const AttentionProblem &problem) {
  return hasLinearScore(problem) && problem.op.getWeights().empty() &&
         problem.op.getDropout().empty() && readsByKey(problem).empty() &&
         readsOfBits(problem).empty() && !problem.surveysMask();
}

Operands::Operands(const AttentionProblem &problem)
    : q(problem.operandType), k(q), p(q), v(q), depth(problem.q.paddedDim()) {
  if (problem.op.getEightBit() && problem.common.eightBits != Never &&
      obstacleToEightBits(problem).empty()) {
    const attn::EightBitProducts products(problem.op);
    q = products.q;
    k = products.k;
    quantizesQueries = products.roundsQueries;
    quantizesKeysAndValues = products.roundsKeysAndValues;
    // Pages that are loaded row by row leave no warp to transpose V.
    if (products.v && (quantizesKeysAndValues || problem.pageSize % 8 == 0)) {
      p = mlir::Float8E4M3FNType::get(problem.op.getContext());
      v = products.v;
    }
  } else if (attn::multipliesAsStored(problem.op) && problem.k.element.isInteger(8) &&
             !problem.isWide()) {
    // Sums of integers are exact. Those of 8-bit floats are too narrow for the exact precision.
    q = k = problem.k.element;
  }
  // V's steps multiply the weights. In f16, a small one would flush them to 0.
  if (problem.vCache.steps && !problem.isWide())
    p = v = mlir::BFloat16Type::get(problem.op.getContext());
  if (scoresBytes())
    depth = roundUp(problem.q.dim, 32);
}

} // namespace treadle::templates
