#include "templates/attention/Softmax.h"

#include <cmath>
#include <limits>
#include <numbers>

namespace treadle {
namespace {

using tile::Reduction;

constexpr double hidden = -std::numeric_limits<double>::infinity();

} // namespace

Scoring::Scoring(KernelBuilder &b, const AttentionProblem &problem, const QueryRows &rows)
    : b_(b), bindings_(rows.bindings), score_(b, problem.op.getScore()),
      keep_(b, problem.op.getKeep()) {
  score_.hoist(bindings_);
  keep_.hoist(bindings_);
  const Expression scaleRegion(b, problem.op.getScale());
  const Val scale = scaleRegion.empty() ? b.f32(1) : scaleRegion.evaluate(bindings_);
  // A unit of 0 would turn a hidden score into NaN.
  constexpr double leastUnit = 1e-30;
  const Val unit = abs(scale) * std::numbers::log2e;
  unit_ = select(unit < leastUnit, leastUnit, unit);
  isNegated_ = scale < 0;
  anyNegated_ = b.any(isNegated_);
}

Val Scoring::scores(Val dots, Val firstKey, Val masked) const {
  Bindings bindings = bindings_;
  const auto bindKeys = [&] {
    return bindings.coordinates[attn::Coordinate::KPos] =
               b_.columnIndices(firstKey, dots.regs().getColumns(), fragment);
  };
  const auto evaluate = [&](Expression expression, auto finish) {
    expression.readKeysOnce(bindings_, firstKey, dots.regs().getColumns());
    bindKeys();
    return b_.map([&] { return finish(expression.evaluate(bindings)); });
  };
  bindings.subject = dots;
  Val scores = b_.broadcast(evaluate(score_, std::identity()), dots.regs());
  b_.when(masked || anyNegated_, scores, [&] {
    b_.when(anyNegated_, scores,
            [&] { scores = b_.map([&] { return select(isNegated_, -scores, scores); }); });
    if (!keep_.empty())
      scores = evaluate(keep_, [&](Val keep) { return select(keep, scores, hidden); });
    const Val kvLen = bindings.coordinates.at(attn::Coordinate::KvLen);
    b_.when(firstKey + dots.regs().getColumns() > kvLen, scores, [&] {
      const Val keys = bindKeys();
      scores = b_.map([&] { return select(keys < kvLen, scores, hidden); });
    });
  });
  return scores;
}

Val weightOf(Val logit, Val top) {
  return select(logit == top, 1, exp2((logit - top) * std::numbers::log2e));
}

Partial merge(llvm::ArrayRef<Partial> parts) {
  Partial all{0.0, parts.front().top, 0.0};
  for (const Partial &part : parts.drop_front())
    all.top = max(all.top, part.top);
  for (const Partial &part : parts) {
    const Val weight = weightOf(part.top, all.top);
    all.values = fma(part.values, weight, all.values);
    all.sum = fma(part.sum, weight, all.sum);
  }
  return all;
}

Softmax::Softmax(KernelBuilder &b, int rows, int slack)
    : b_(&b), slack_(slack), top_(b.splat(hidden, rows, 1, fragment)), limit_(top_),
      offset_(b.splat(0.0, rows, 1, fragment)),
      sum_(b.splat(0.0, rows, fragment.lanes, {fragment.threads, fragment.lanes, 1})) {}

void Softmax::raiseTop(Val &scores, Val threadTop, Val limit, Val unit) {
  KernelBuilder &b = *b_;
  // Each row decides for itself, so that its bits do not depend on its neighbours.
  const Val blockTop = b.reduce(Reduction::Max, threadTop);
  const Val top = b.map([&] { return select(blockTop > limit, max(blockTop, top_), top_); });
  factor_ = b.map([&] { return select(top == top_, 1, exp2((top_ - top) * unit)); });
  sum_ = sum_ * factor_;
  top_ = top;

  // The rounding of a large offset would swamp the weights. Such a row subtracts its top first,
  // and comes back here for every block.
  constexpr double largestOffset = 1024;
  const Val fits = abs(top * unit) <= largestOffset;
  const Val isHuge = !fits && top > hidden;
  offset_ = select(fits, -(top * unit), 0);
  limit_ = select(fits, top + slack_ * (1.0 / unit), hidden);
  b.when(b.any(isHuge), scores, [&] { scores = scores - select(isHuge, top, 0); });
}

Val Softmax::exponentials(Val scores, Val unit) const {
  return b_->map([&] { return exp2(fma(scores, unit, offset_)); });
}

Val Softmax::weigh(Val scores, const Scoring &scoring, bool isFirst) {
  KernelBuilder &b = *b_;
  const Val threadTop = b.reduceInThread(Reduction::Max, scores);
  raised_ = isFirst ? b.boolean(true) : b.any(threadTop > limit_);
  factor_ = b.broadcast(1.0, top_.regs());
  b.when(raised_, {variables(), factor_, scores},
         [&] { raiseTop(scores, threadTop, limit_, scoring.unit()); });
  const Val weights = exponentials(scores, scoring.unit());
  const Val blockSum = b.reduceInThread(Reduction::Sum, weights);
  sum_ = isFirst ? blockSum : sum_ + blockSum;
  return weights;
}

Val Softmax::weighHopefully(Val scores, const Scoring &scoring, Val valid, mlir::Type type) {
  KernelBuilder &b = *b_;
  const double largestSum = std::max<double>(std::exp2(slack_), scores.regs().columnsPerThread());
  Val weights = b.convert(b.broadcast(0.0, scores.regs()), type);
  Val blockSum = sum_;
  Val careful = b.any(valid && limit_ == hidden);
  raised_ = careful;
  factor_ = b.broadcast(1.0, top_.regs());
  b.doWhile({variables(), factor_, raised_, careful, scores, weights, blockSum}, [&] {
    raised_ = careful;
    b.when(careful, {variables(), factor_, scores}, [&] {
      raiseTop(scores, b.reduceInThread(Reduction::Max, scores), hidden, scoring.unit());
    });
    const Val wide = exponentials(scores, scoring.unit());
    weights = b.convert(wide, type);
    blockSum = b.reduceInThread(Reduction::Sum, wide);
    careful = b.boolean(true);
    return !raised_ && b.any(valid && blockSum > largestSum);
  });
  sum_ = sum_ + blockSum;
  return weights;
}

Val Softmax::rescale(Val values) const {
  b_->when(raised_, values, [&] { values = values * factor_; });
  return values;
}

Partial Softmax::finish(Val values, const Scoring &scoring) const {
  return {values, top_ * (scoring.unit() * std::numbers::ln2), b_->reduce(Reduction::Sum, sum_)};
}

} // namespace treadle
