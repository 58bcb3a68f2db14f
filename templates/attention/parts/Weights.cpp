#include "templates/attention/parts/Weights.h"

#include "dialect/attn/Precision.h"

namespace treadle::templates {

Weights::Weights(KernelBuilder &b, const AttentionProblem &problem, int rows, int slack)
    : b_(&b), problem_(&problem), terms_(b, problem.op.keyReductions(), rows) {
  // Slack would take from a factor the range that f16 has above 1.
  const bool needsRange = problem.op.hasWeightFactor() && problem.operandType.isF16();
  if (problem.op.hasSoftmax())
    softmax_.emplace(b, rows, needsRange ? 0 : slack);
}

Val Weights::weigh(Val dots, Val firstKey, Val masked, const Scoring &scoring, bool isFirst) {
  if (!softmax_ && problem_->op.keyReductions().empty())
    return scoring.hide(b_->broadcast(scoring.term(0, dots, firstKey), dots.regs()), 0, firstKey,
                        masked);
  const Val S = scoring.scores(dots, firstKey, masked);
  if (problem_->op.getWeights().empty())
    return plain().weigh(S, scoring, isFirst);
  const auto termAt = [&](unsigned index) { return scoring.term(index, dots, firstKey); };
  // These come first, so that the dot products need not outlive the softmax for their sake.
  terms_.addPlain(S != hidden, termAt);
  // The factor of a hidden key may be anything.
  if (!softmax_)
    return select(S != hidden, termAt(0), 0);
  const Val P = softmax_->weigh(S, scoring, isFirst);
  terms_.rescale(softmax_->factor());
  terms_.addWeighted(P, termAt);
  return problem_->op.hasWeightFactor() ? select(P != 0, P * termAt(0), 0) : P;
}

ScaledWeights Weights::weighScaled(Val dots, const std::optional<Val> &step, Val firstKey,
                                   Val masked, const Scoring &scoring, bool isFirst) {
  if (problem_->op.getWeights().empty())
    return plain().weighScaled(scoring.scores(dots, firstKey, masked), step, scoring, isFirst);
  const Val P = weigh(dots, firstKey, masked, scoring, isFirst);
  const Val gain =
      max(b_->reduce(tile::Reduction::Max, abs(P)) * (1 / attn::largestE4M3), 0x1p-126);
  return {P * (1 / gain), gain};
}

Partial Weights::finish(Val O, const Scoring &scoring) const {
  // With no softmax all parts are on one scale.
  const auto zeros = [&] { return b_->splat(0.0, O.regs().getRows(), 1, fragment); };
  Partial whole = softmax_ ? softmax_->finish(O, scoring) : Partial{O, zeros(), zeros()};
  whole.terms = terms_.finish();
  return whole;
}

} // namespace treadle::templates
