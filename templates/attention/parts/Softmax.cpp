#include "templates/attention/parts/Softmax.h"

#include "dialect/attn/Precision.h"
#include "templates/attention/parts/KeyTerms.h"

#include <cmath>
#include <numbers>

namespace treadle::templates {
namespace {

using tile::Reduction;

Val times(Val x, const std::optional<Val> &step) { return step ? x * *step : x; }

} // namespace

Val logitOf(KernelBuilder &b, Val score, Val scale) {
  return b.elementwise({score, scale}, [&](mlir::ValueRange factors) -> mlir::Value {
    auto product = mlir::arith::MulFOp::create(b.ir(), b.loc(), factors[0], factors[1]);
    product->setAttr(attn::exactAttribute, b.ir().getUnitAttr());
    return product;
  });
}

Val weightOf(Val logit, Val top) {
  return select(logit == top, 1, exp2((logit - top) * std::numbers::log2e));
}

Partial merge(llvm::ArrayRef<Partial> parts, llvm::ArrayRef<attn::KeyReduction> kinds) {
  Partial all{0.0, parts.front().top, 0.0};
  for (const attn::KeyReduction kind : kinds)
    all.terms.emplace_back(identityOf(kind));
  for (const Partial &part : parts.drop_front())
    all.top = max(all.top, part.top);
  for (const Partial &part : parts) {
    const Val weight = weightOf(part.top, all.top);
    all.values = fma(part.values, weight, all.values);
    all.sum = fma(part.sum, weight, all.sum);
    for (const auto [index, kind] : llvm::enumerate(kinds))
      all.terms[index] = combine(kind, all.terms[index], reweigh(kind, part.terms[index], weight));
  }
  return all;
}

Softmax::Softmax(KernelBuilder &b, int rows, int slack)
    : b_(&b), slack_(slack), m_(b.splat(hidden, rows, 1, fragment)), limit_(m_),
      offset_(b.splat(0.0, rows, 1, fragment)),
      l_(b.splat(0.0, rows, fragment.lanes, {fragment.threads, fragment.lanes, 1})) {}

void Softmax::raiseMax(Val &S, Val threadMax, Val limit, Val unit) {
  KernelBuilder &b = *b_;
  // Each row decides for itself, so that its bits do not depend on its neighbours.
  const Val blockMax = b.reduce(Reduction::Max, threadMax);
  const Val m = b.map([&] { return select(blockMax > limit, max(blockMax, m_), m_); });
  factor_ = b.map([&] { return select(m == m_, 1, exp2((m_ - m) * unit)); });
  l_ = l_ * factor_;
  m_ = m;

  // The rounding of a large offset would swamp the weights. Such a row subtracts its m first,
  // and comes back here for every block.
  constexpr double largestOffset = 1024;
  const Val fits = abs(m * unit) <= largestOffset;
  const Val isHuge = !fits && m > hidden;
  offset_ = select(fits, -(m * unit), 0);
  limit_ = select(fits, m + slack_ * (1.0 / unit), hidden);
  b.when(b.any(isHuge), S, [&] { S = S - select(isHuge, m, 0); });
}

Val Softmax::exponentials(Val S, Val unit) const {
  return b_->map([&] { return exp2(distributedFma(S, unit, offset_)); });
}

Val Softmax::weigh(Val S, const Scoring &scoring, bool isFirst) {
  KernelBuilder &b = *b_;
  const Val threadMax = b.reduceInThread(Reduction::Max, S);
  raised_ = isFirst ? b.boolean(true) : b.any(threadMax > limit_);
  factor_ = b.broadcast(1.0, m_.regs());
  b.when(raised_, {variables(), factor_, S},
         [&] { raiseMax(S, threadMax, limit_, scoring.unit()); });
  const Val P = exponentials(S, scoring.unit());
  const Val blockSum = b.reduceInThread(Reduction::Sum, P);
  l_ = isFirst ? blockSum : l_ + blockSum;
  return P;
}

ScaledWeights Softmax::weighScaled(Val S, std::optional<Val> step, const Scoring &scoring,
                                   bool isFirst) {
  KernelBuilder &b = *b_;
  BlockMax top = maxOf(S, step);
  raised_ = isFirst ? b.boolean(true) : top.raises;
  factor_ = b.broadcast(1.0, m_.regs());
  b.when(raised_, {variables(), factor_, S, top.ofRow, step ? *step : Variables()}, [&] {
    S = times(S, step);
    if (step)
      *step = b.f32(1);
    raiseMax(S, top.ofThread, limit_, scoring.unit());
    top.ofRow = top.ofRow - select(limit_ == hidden && m_ > hidden, m_, 0);
  });
  return weighBelow(top.ofRow, S, step, scoring);
}

BlockMax Softmax::maxOf(Val S, const std::optional<Val> &step) const {
  const Val ofThread = times(toF32(b_->reduceInThread(Reduction::Max, S)), step);
  return {ofThread, b_->reduce(Reduction::Max, ofThread), b_->any(ofThread > limit_)};
}

ScaledWeights Softmax::weighBelow(Val blockMax, Val S, const std::optional<Val> &step,
                                  const Scoring &scoring) {
  KernelBuilder &b = *b_;
  const Val unit = scoring.unit();
  // The bound serves rows that see nothing here, and keeps the gain a normal number.
  constexpr double mostLift = 120;
  const Val offset = min(std::log2(attn::largestE4M3) - blockMax * unit, offset_ + mostLift);
  const Val unitOfS = times(unit, step);
  const Val P = b.map([&] { return exp2(distributedFma(S, unitOfS, offset)); });
  const Val gain = exp2(offset_ - offset);
  l_ = fma(b.reduceInThread(Reduction::Sum, P), gain, l_);
  return {P, gain};
}

Val Softmax::weighSpeculatively(Val dots, Val firstKey, Val masked, const Scoring &scoring,
                                Val valid, Val P) {
  KernelBuilder &b = *b_;
  const double largestSum = std::max<double>(std::exp2(slack_), dots.regs().columnsPerThread());
  Val blockSum = l_;
  const auto weighScores = [&](Val S) {
    const Val wide = exponentials(S, scoring.unit());
    P = b.convert(scoring.thin(wide, firstKey), P.element());
    blockSum = b.reduceInThread(Reduction::Sum, wide);
  };
  raised_ = !scoring.isPlain(masked) || b.any(valid && limit_ == hidden);
  b.when(!raised_, {raised_, P, blockSum}, [&] {
    weighScores(scoring.plainScores(dots, firstKey));
    raised_ = b.any(valid && blockSum > largestSum);
  });
  factor_ = b.broadcast(1.0, m_.regs());
  b.when(raised_, {variables(), factor_, P, blockSum}, [&] {
    Val S = scoring.scores(dots, firstKey, masked);
    raiseMax(S, b.reduceInThread(Reduction::Max, S), hidden, scoring.unit());
    weighScores(S);
  });
  l_ = l_ + blockSum;
  return P;
}

Val Softmax::rescale(Val O) const {
  b_->when(raised_, O, [&] { O = O * factor_; });
  return O;
}

Partial Softmax::finish(Val O, const Scoring &scoring) const {
  Val top = logitOf(*b_, m_, scoring.scale());
  if (const std::optional<Val> shift = scoring.shift())
    top = top + *shift;
  return {O, top, b_->reduce(Reduction::Sum, l_)};
}

} // namespace treadle::templates
