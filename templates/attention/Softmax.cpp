#include "templates/attention/Softmax.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <cmath>
#include <limits>
#include <numbers>

namespace treadle {
namespace {

using tile::Reduction;

constexpr double hidden = -std::numeric_limits<double>::infinity();

/// Whether `keep` is plainly false for every key after the query, and so for those past the end.
bool isCausal(mlir::Value keep) {
  using namespace mlir::arith;
  if (auto both = keep.getDefiningOp<AndIOp>())
    return isCausal(both.getLhs()) || isCausal(both.getRhs());
  auto comparison = keep.getDefiningOp<CmpIOp>();
  if (!comparison)
    return false;
  const auto is = [](mlir::Value value, attn::Coordinate which) {
    auto coord = value.getDefiningOp<attn::CoordOp>();
    return coord && coord.getWhich() == which;
  };
  const auto keyThenQuery = [&](mlir::Value key, mlir::Value query) {
    return is(key, attn::Coordinate::KPos) && is(query, attn::Coordinate::QPos);
  };
  switch (comparison.getPredicate()) {
  case CmpIPredicate::slt:
  case CmpIPredicate::sle:
    return keyThenQuery(comparison.getLhs(), comparison.getRhs());
  case CmpIPredicate::sgt:
  case CmpIPredicate::sge:
    return keyThenQuery(comparison.getRhs(), comparison.getLhs());
  default:
    return false;
  }
}

} // namespace

Scoring::Scoring(KernelBuilder &b, const AttentionProblem &problem, const QueryRows &rows,
                 Supply supply)
    : b_(b), bindings_(rows.bindings), score_(b, problem.op.getScore()),
      keep_(b, problem.op.getKeep()), supply_(std::move(supply)) {
  score_.hoist(bindings_);
  keep_.hoist(bindings_);
  keepHidesEnd_ =
      !keep_.empty() && isCausal(problem.op.getKeep().front().getTerminator()->getOperand(0));
  const Expression scaleRegion(b, problem.op.getScale());
  const Val scale = scaleRegion.empty() ? b.f32(1) : scaleRegion.evaluate(bindings_);
  // A unit of 0 would turn a hidden score into NaN.
  constexpr double leastUnit = 1e-30;
  const Val unit = abs(scale) * std::numbers::log2e;
  unit_ = select(unit < leastUnit, leastUnit, unit);
  isNegated_ = scale < 0;
  anyNegated_ = b.any(isNegated_);
}

Val Scoring::evaluate(Expression expression, Val dots, Val firstKey,
                      llvm::function_ref<Val(Val)> finish) const {
  const int columns = dots.regs().getColumns();
  expression.readKeysOnce(bindings_, firstKey, columns);
  if (supply_)
    supply_(expression);
  Bindings bindings = bindings_;
  bindings.subject = dots;
  bindings.coordinates[attn::Coordinate::KPos] = b_.columnIndices(firstKey, columns, fragment);
  return b_.map([&] { return finish(expression.evaluate(bindings)); });
}

Val Scoring::plainScores(Val dots, Val firstKey) const {
  return b_.broadcast(evaluate(score_, dots, firstKey, std::identity()), dots.regs());
}

Val Scoring::scores(Val dots, Val firstKey, Val masked) const {
  const int columns = dots.regs().getColumns();
  Val scores = plainScores(dots, firstKey);
  b_.when(masked || anyNegated_, scores, [&] {
    b_.when(anyNegated_, scores,
            [&] { scores = b_.map([&] { return select(isNegated_, -scores, scores); }); });
    if (!keep_.empty())
      scores =
          evaluate(keep_, dots, firstKey, [&](Val keep) { return select(keep, scores, hidden); });
    if (keepHidesEnd_)
      return;
    const Val kvLen = bindings_.coordinates.at(attn::Coordinate::KvLen);
    b_.when(firstKey + columns > kvLen, scores, [&] {
      const Val keys = b_.columnIndices(firstKey, columns, fragment);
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
  return b_->map([&] {
    const Val exponent = fma(scores, unit, offset_);
    exponent.value().getDefiningOp<mlir::math::FmaOp>().setFastmath(
        mlir::arith::FastMathFlags::reassoc);
    return exp2(exponent);
  });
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

Val Softmax::weighHopefully(Val dots, Val firstKey, Val masked, const Scoring &scoring, Val valid,
                            Val weights) {
  KernelBuilder &b = *b_;
  const double largestSum = std::max<double>(std::exp2(slack_), dots.regs().columnsPerThread());
  Val blockSum = sum_;
  const auto weighScores = [&](Val scores) {
    const Val wide = exponentials(scores, scoring.unit());
    weights = b.convert(wide, weights.element());
    blockSum = b.reduceInThread(Reduction::Sum, wide);
  };
  raised_ = !scoring.isPlain(masked) || b.any(valid && limit_ == hidden);
  b.when(!raised_, {raised_, weights, blockSum}, [&] {
    weighScores(scoring.plainScores(dots, firstKey));
    raised_ = b.any(valid && blockSum > largestSum);
  });
  factor_ = b.broadcast(1.0, top_.regs());
  b.when(raised_, {variables(), factor_, weights, blockSum}, [&] {
    Val scores = scoring.scores(dots, firstKey, masked);
    raiseTop(scores, b.reduceInThread(Reduction::Max, scores), hidden, scoring.unit());
    weighScores(scores);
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
