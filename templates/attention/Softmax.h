// From dot products to weights, a block of keys at a time.
#pragma once

#include "templates/attention/KeyBlocks.h"

namespace treadle {

/// The spec's `score`, `scale` and `keep` for some rows. Constructing it computes their terms that
/// do not depend on the key.
class Scoring {
public:
  /// Gives an expression those of its reads that have been done for the current block.
  using Supply = std::function<void(Expression &)>;

  Scoring(KernelBuilder &b, const AttentionProblem &problem, const QueryRows &rows,
          Supply supply = {});

  /// Scores in units of `unit()`, and -inf where hidden.
  Val scores(Val dots, Val firstKey, Val masked) const;
  /// The same with no branch, for a block that `isPlain`.
  Val plainScores(Val dots, Val firstKey) const;
  Val isPlain(Val masked) const { return !(masked || anyNegated_); }
  /// Positive. A score times this is a logit in base 2.
  Val unit() const { return unit_; }

private:
  Val evaluate(Expression expression, Val dots, Val firstKey,
               llvm::function_ref<Val(Val)> finish) const;

  KernelBuilder &b_;
  Bindings bindings_;
  Expression score_;
  Expression keep_;
  /// Of the request's own rows. Other rows may then see anything, and are never written.
  bool keepHidesEnd_;
  Supply supply_;
  Val unit_;
  Val isNegated_;
  Val anyNegated_;
};

/// Attention over some of the keys. The weights are exp(logit - top), and `sum` is their sum.
struct Partial {
  Val values, top, sum;

  Variables variables() { return {values, top, sum}; }
};

/// exp(logit - top), which is 1 if both are -inf.
Val weightOf(Val logit, Val top);

/// Attention over the keys of all `parts`.
Partial merge(llvm::ArrayRef<Partial> parts);

/// The running state of an online softmax over the rows of a fragment.
class Softmax {
public:
  Softmax(KernelBuilder &b, int rows, int slack);

  /// The weights of a block, in f32. Must be followed by `rescale`, unless `isFirst`.
  Val weigh(Val scores, const Scoring &scoring, bool isFirst = false);
  /// The same weights, in the type and registers of the spent `weights`. They are computed before
  /// the top is known to serve, and again if their sum shows that it does not. So most blocks need
  /// no maximum, and the score's arithmetic fills the time that the exponentials take. Rows that
  /// are not `valid` may overflow: they hold other requests' queries, and have no say.
  Val weighHopefully(Val dots, Val firstKey, Val masked, const Scoring &scoring, Val valid,
                     Val weights);
  /// Brings earlier weighted sums to the scale of the latest weights.
  Val rescale(Val values) const;
  Partial finish(Val values, const Scoring &scoring) const;
  Variables variables() { return {top_, limit_, offset_, sum_}; }

private:
  /// Of the rows that have a score above `limit`.
  void raiseTop(Val &scores, Val threadTop, Val limit, Val unit);
  Val exponentials(Val scores, Val unit) const;

  KernelBuilder *b_;
  int slack_;
  /// The score that has weight 1; the score above which it is raised; -top * unit, or 0.
  Val top_, limit_, offset_;
  /// One for each lane: lanes are added up only at the end.
  Val sum_;
  Val raised_, factor_;
};

} // namespace treadle
