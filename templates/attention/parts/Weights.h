// From dot products to what multiplies V, by the spec's `weights` clause.
#pragma once

#include "templates/attention/parts/KeyTerms.h"
#include "templates/attention/parts/Softmax.h"

namespace treadle::templates {

/// The online softmax if the spec has one, times its factor; and the reductions over keys.
class Weights {
public:
  Weights(KernelBuilder &b, const AttentionProblem &problem, int rows, int slack);

  /// Those of a block, in f32 and before dropout. Must be followed by `rescale`, unless `isFirst`.
  Val weigh(Val dots, Val firstKey, Val masked, const Scoring &scoring, bool isFirst = false);
  /// As in Softmax. With a `step`, the score is linear.
  ScaledWeights weighScaled(Val dots, const std::optional<Val> &step, Val firstKey, Val masked,
                            const Scoring &scoring, bool isFirst);
  /// For a spec with no `weights` region, this is all there is.
  Softmax &plain() { return softmax_.value(); }
  Val rescale(Val O) const { return softmax_ ? softmax_->rescale(O) : O; }
  /// What it multiplies by. Only with a softmax.
  Val factor() const { return softmax_.value().factor(); }
  Partial finish(Val O, const Scoring &scoring) const;
  Variables variables() {
    return {softmax_ ? softmax_->variables() : Variables(), terms_.variables()};
  }

private:
  KernelBuilder *b_;
  const AttentionProblem *problem_;
  std::optional<Softmax> softmax_;
  KeyTerms terms_;
};

} // namespace treadle::templates
