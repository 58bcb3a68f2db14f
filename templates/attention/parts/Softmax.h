// From dot products to weights, a block of keys at a time.
#pragma once

#include "templates/attention/parts/Scoring.h"

namespace treadle::templates {

/// Attention over some of the keys. The weights are exp(logit - top), and `sum` is their sum.
struct Partial {
  Val values, top, sum;
  /// The spec's reductions over those keys.
  std::vector<Val> terms;

  Variables variables() { return {values, top, sum, terms}; }
};

/// Their product. It is never fused with a sum, so that every kernel rounds it alike.
Val logitOf(KernelBuilder &b, Val score, Val scale);

/// exp(logit - top), which is 1 if both are -inf.
Val weightOf(Val logit, Val top);

/// Attention over the keys of all `parts`.
Partial merge(llvm::ArrayRef<Partial> parts, llvm::ArrayRef<attn::KeyReduction> kinds = {});

/// Weights for an 8-bit product, which has little range. They stand for `P * gain`.
struct ScaledWeights {
  /// No greater than the largest e4m3.
  Val P;
  /// A column.
  Val gain;
};

/// The greatest score of each row in a block.
struct BlockMax {
  Val ofThread, ofRow;
  /// Whether any is too great for its row's running maximum.
  Val raises;
};

/// Online softmax over the rows of a fragment. For each block of scores S:
///
///   m' = max(m, rowmax S)     P = exp(S - m')     l' = l exp(m - m') + rowsum P
///
/// and the caller's O becomes O exp(m - m') + P V. Any m serves that keeps P in range, so a row's m
/// is raised only by a score that would weigh more than 2^slack, and most blocks rescale nothing.
class Softmax {
public:
  Softmax(KernelBuilder &b, int rows, int slack);

  /// The weights of a block, in f32. Must be followed by `rescale`, unless `isFirst`.
  Val weigh(Val S, const Scoring &scoring, bool isFirst = false);
  /// The same, scaled by the heaviest of each row in this block, however far that is below m. With
  /// a `step`, which is positive, the scores are S times that.
  ScaledWeights weighScaled(Val S, std::optional<Val> step, const Scoring &scoring, bool isFirst);
  /// The first half of that, for scores that may still be integers.
  BlockMax maxOf(Val S, const std::optional<Val> &step) const;
  /// The second half, once m serves. It needs no `rescale`.
  ScaledWeights weighBelow(Val blockMax, Val S, const std::optional<Val> &step,
                           const Scoring &scoring);
  /// Those of `weigh` after dropout, in the type and registers of the spent `P`. They are computed
  /// before m is known to serve, and again if their sum shows that it does not. So most blocks need
  /// no maximum, and the score's arithmetic fills the time that the exponentials take. Rows that
  /// are not `valid` may overflow: they hold other requests' queries, and have no say.
  Val weighSpeculatively(Val dots, Val firstKey, Val masked, const Scoring &scoring, Val valid,
                         Val P);
  /// Brings earlier weighted sums to the scale of the latest weights.
  Val rescale(Val O) const;
  /// What it multiplies them by.
  Val factor() const { return factor_; }
  Partial finish(Val O, const Scoring &scoring) const;
  Variables variables() { return {m_, limit_, offset_, l_}; }

private:
  /// Of the rows that have a score above `limit`.
  void raiseMax(Val &S, Val threadMax, Val limit, Val unit);
  Val exponentials(Val S, Val unit) const;

  KernelBuilder *b_;
  int slack_;
  /// The score that has weight 1; the score above which it is raised; -m * unit, or 0.
  Val m_, limit_, offset_;
  /// One for each lane: lanes are added up only at the end.
  Val l_;
  Val raised_, factor_;
};

} // namespace treadle::templates
