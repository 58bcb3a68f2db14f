#include "templates/attention/parts/backward/WarpGradients.h"

#include "dialect/attn/Queries.h"
#include "templates/attention/parts/LongMask.h"
#include "templates/attention/parts/Softmax.h"
#include "templates/attention/parts/UnseenKeys.h"
#include "templates/attention/parts/backward/DistanceTables.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"

#include <numbers>

namespace treadle::templates {
namespace {

using attn::Coordinate;
using std::numbers::log2e;

/// The factors `select(usual, 1, y)` that factoring leaves for extreme scales.
std::vector<mlir::Value> rareFactorsOf(mlir::Region &region) {
  std::vector<mlir::Value> factors;
  const auto scalesPairs = [](mlir::Operation *user) {
    return mlir::isa<mlir::arith::MulFOp>(user) && attn::variesBy(user->getResult(0), attn::ByKey);
  };
  for (auto choice : region.getOps<mlir::arith::SelectOp>())
    if (matchPattern(choice.getTrueValue(), mlir::m_OneFloat()) &&
        !attn::variesBy(choice, attn::ByKey) && llvm::any_of(choice->getUsers(), scalesPairs))
      factors.push_back(choice);
  return factors;
}

bool recomputesRowValues(const BackwardProblem &problem, const Sweep &sweep) {
  return sweep.side == Side::Queries && sweep.sumsWeights && problem.op.outputUsesRowValues();
}

} // namespace

WarpGradients::WarpGradients(KernelBuilder &b, const Backward &pass, const Sweep &sweep,
                             const SweepTile &tile, Val firstRow, Share share)
    : b_(b), pass_(pass), problem_(pass.problem), sweep_(sweep), tile_(tile), firstRow_(firstRow),
      rows_(b.rowIndices(firstRow, rows, fragment)), score_(b, problem_.op.getScore()),
      scale_(b, problem_.op.getScale()), keep_(b, problem_.op.getKeep()),
      dropout_(b, problem_.op.getDropout()), derivative_(b, problem_.op.getDScore()),
      weights_(b, problem_.op.getWeights()), dWeights_(b, problem_.op.getDWeights()),
      terms_(b,
             recomputesRowValues(problem_, sweep) ? problem_.op.keyReductions()
                                                  : llvm::SmallVector<attn::KeyReduction>(),
             rows),
      scalesLast_(sweep.side == Side::Queries || !problem_.outerFactorVariesByQuery()) {
  if (sweep.side == Side::Queries) {
    bindings_ = tile.queries().rows(problem_, rows_).bindings;
    lse_ = problem_.op.hasSoftmax() ? tile.read(b, problem_.lse, rows_)
                                    : b.splat(0.0, rows, 1, fragment);
    delta_ = sweep.describesRows() ? tile.read(b, pass.delta, rows_) : Val();
    seen_ = b.splat(0.0, rows, fragment.lanes, {fragment.threads, fragment.lanes, 1});
  } else {
    bindings_ = bindingsOf(tile.request);
    bindings_.coordinates.insert(
        {{Coordinate::KHead, tile.head}, {Coordinate::KPos, tile.first + rows_}});
  }
  for (Expression *expression :
       {&score_, &scale_, &keep_, &dropout_, &derivative_, &weights_, &dWeights_})
    expression->hoist(bindings_);
  if (sweep.sumsDots && share != Share::Weights)
    ofDots = b.splat(0.0, rows, problem_.q.paddedDim(), fragment);
  if (sweep.sumsWeights && share != Share::Dots)
    ofWeights = b.splat(0.0, rows, problem_.v.paddedDim(), fragment);
}

void WarpGradients::clearSpoiltKeys(Val keys, int tileRows, llvm::function_ref<void()> publish) {
  const Val isPartial = tile_.first + tileRows > tile_.request.kvLen;
  isSpoilt_ = b_.broadcast(b_.boolean(false), rows_.regs());
  b_.when(isPartial || b_.boolean(mayMeetUnseenKeys(problem_)), isSpoilt_, [&] {
    const Val elements = b_.load(keys, fragment);
    b_.when(b_.ballot(!b_.holdsFinite(elements)) != 0, isSpoilt_, [&] {
      const Val values = b_.convert(elements, b_.f32Type());
      const Val isOdd = b_.reduce(tile::Reduction::Max,
                                  b_.map([&] { return toF32(!(abs(values) < infinity)); })) != 0;
      b_.store(b_.convert(b_.broadcast(0.0, values.regs()), problem_.operandType), keys, isOdd);
      isSpoilt_ = isOdd && tile_.holds(rows_);
    });
    publish();
  });
  hasSpoiltKeys_ = b_.any(isSpoilt_);
  lacksKeys_ = b_.any(!tile_.holds(rows_));
}

Variables WarpGradients::variables() {
  const auto ifAny = [](Val &variable) { return variable.isAbsent() ? Variables() : variable; };
  return {ifAny(ofDots), ifAny(ofWeights), ifAny(seen_), terms_.variables()};
}

std::pair<Val, Val> WarpGradients::logWeights(const Expression &score, const Expression &derivative,
                                              const Bindings &bindings,
                                              llvm::function_ref<Val(Val, Val)> toPower) const {
  const tile::RegsType type = bindings.subject.value().regs();
  const Val scale = scale_.empty() ? b_.f32(1) : scale_.evaluate(scale_.result(0), bindings);
  const Val powers =
      b_.map([&] { return toPower(score.evaluate(score.result(0), bindings), scale); });
  Val slopes = sweep_.sumsDots ? derivative.evaluate(derivative.result(0), bindings) : b_.f32(1);
  if (sweep_.sumsDots && !scalesLast_)
    slopes = slopes * derivative_.evaluate(derivative_.result(1), bindings);
  return {b_.broadcast(powers, type), slopes.isTile() ? b_.broadcast(slopes, type) : slopes};
}

Val WarpGradients::offsetOf(const Columns &columns) const {
  return sweep_.side == Side::Queries ? select(lse_ == -infinity, -infinity, lse_ * -log2e)
                                      : columns.offset();
}

Val WarpGradients::ofColumns(const SweepTile &tokens, const HeadsTensor &tensor, int width) const {
  const Val inLanes = b_.columnIndices(0, roundUp(width, tile::warpSize), columnPerLane);
  return b_.spread(tokens.read(b_, tensor, inLanes), width, fragment);
}

std::pair<Val, Val> WarpGradients::logSoftmax(Step &step, const SweepTile &tokens,
                                              const Columns &columns, const Expression &score,
                                              const Expression &derivative) {
  const bool ofQueries = sweep_.side == Side::Queries;
  const Bindings &bindings = step.bindings;
  const int width = bindings.subject.value().regs().getColumns();
  // The usual path takes every rare factor for 1, and no LSE for huge.
  Val &isUnusual = step.hidesSome;
  isUnusual = ofQueries ? b_.any(isHuge(lse_)) : columns.isExtreme;
  if (sweep_.addsToQueries)
    isUnusual = isUnusual || hasSpoiltKeys_;
  Expression usualScore = score, usualDerivative = derivative;
  for (const auto &[usual, region] : {std::pair{&usualScore, &problem_.op.getScore()},
                                      {&usualDerivative, &problem_.op.getDScore()}})
    for (const mlir::Value factor : rareFactorsOf(*region)) {
      isUnusual = isUnusual || b_.any(usual->evaluate(factor, bindings) != 1);
      usual->assume(factor, b_.f32(1));
    }
  const auto usually = [&] {
    const Val shift = columns.offsetAhead.isAbsent() ? offsetOf(columns) : columns.offsetAhead;
    return logWeights(usualScore, usualDerivative, bindings, [&](Val value, Val scale) {
      return distributedFma(value, scale * log2e, shift);
    });
  };
  const auto carefully = [&] {
    const Val lse = ofQueries ? lse_ : ofColumns(tokens, problem_.lse, width);
    const Val excess = ofQueries ? b_.f32(0) : ofColumns(tokens, pass_.excess, width);
    return logWeights(score, derivative, bindings, [&](Val value, Val scale) {
      // Another order of the dot product's sum may put a huge logit above its LSE.
      constexpr double most = 8;
      const Val power = (logitOf(b_, value, scale) - lse) * log2e;
      const Val bounded = select(power > most, most, power) - excess;
      return sweep_.addsToQueries
                 ? select(isSpoilt_, std::numeric_limits<double>::quiet_NaN(), bounded)
                 : bounded;
    });
  };

  // What this first evaluation computes is left unused: it only gives the branch its types.
  Val powers, slopes;
  std::tie(powers, slopes) = usually();
  b_.when(
      isUnusual, {powers, slopes}, [&] { std::tie(powers, slopes) = carefully(); },
      [&] { std::tie(powers, slopes) = usually(); });
  return {powers, slopes};
}

std::map<Coordinate, Val> WarpGradients::firstsOf(const SweepTile &tokens) const {
  if (sweep_.side == Side::Queries)
    return {{Coordinate::KPos, tokens.first}};
  return {{Coordinate::QRow, tokens.first},
          {Coordinate::QPos, tile_.request.kvLen - tile_.request.qLen + tokens.first}};
}

WarpGradients::Step WarpGradients::follow(Val G, const SweepBlock &block,
                                          const Columns &columns) const {
  const int width = G.regs().getColumns();
  Step step{.bindings = bindings_, .hidesSome = b_.boolean(true), .G = G, .delta = columns.delta};
  step.bindings.coordinates[Coordinate::QHead] = block.head;
  for (const auto &[which, first] : firstsOf(block.tokens(tile_, width)))
    step.bindings.coordinates[which] = b_.columnIndices(first, width, fragment);
  return step;
}

WarpGradients::Step WarpGradients::weigh(Val S, const SweepBlock &block, const Columns &columns) {
  const bool ofQueries = sweep_.side == Side::Queries;
  const int width = S.regs().getColumns();
  const SweepTile tokens = block.tokens(tile_, width);
  const Val indices = b_.columnIndices(0, width, fragment);
  const std::map<Coordinate, Val> firsts = firstsOf(tokens);
  Step step{.bindings = bindings_, .delta = columns.delta};
  Bindings &bindings = step.bindings;
  if (ofQueries)
    step.delta = [this] { return delta_; };
  else
    bindings.coordinates[Coordinate::QHead] = block.head;
  Expression score = score_, derivative = derivative_;
  score.readColumnsOnce(bindings, firsts, width);
  derivative.readColumnsOnce(bindings, firsts, width);
  const Bindings withoutColumns = bindings;
  if (sweep_.sumsTables) {
    step.corner = bindings;
    step.corner.coordinates.insert(firsts.begin(), firsts.end());
    step.corner.coordinates[Coordinate::KPos] = tile_.first + firstRow_ + (rows - 1);
  }
  for (const auto &[which, first] : firsts)
    bindings.coordinates[which] = b_.columnIndices(first, width, fragment);
  bindings.subject = S;

  step.hidesSome = b_.boolean(false);
  Val powers, slopes;
  std::tie(powers, slopes) = problem_.op.hasSoftmax()
                                 ? logSoftmax(step, tokens, columns, score, derivative)
                                 : std::pair{b_.broadcast(offsetOf(columns), S.regs()), b_.f32(0)};
  step.hidesSome = block.block.masked() || step.hidesSome;
  if (sweep_.addsToQueries)
    step.hidesSome = step.hidesSome || lacksKeys_;
  b_.when(step.hidesSome, {powers, slopes}, [&] {
    Expression keep = keep_;
    if (takesMaskAsBits(problem_))
      keep.assume(keep.result(0), maskFromBits(b_, problem_, withoutColumns, firsts, rows, width));
    else
      keep.readColumnsOnce(withoutColumns, firsts, width);
    const Val exists = ofQueries ? tokens.holds(indices) : offsetOf(columns) != -infinity;
    const Val sees = b_.map([&] {
      const Val counts = sweep_.addsToQueries ? exists && tile_.holds(rows_) : exists;
      return keep.empty() ? counts : counts && keep.evaluate(keep.result(0), bindings);
    });
    powers = select(sees, powers, -infinity);
    slopes = slopes.isTile() ? select(sees, slopes, 0) : slopes;
  });
  step.P = problem_.op.hasSoftmax() ? exp2(powers) : toF32(powers != -infinity);
  step.G = step.P * slopes;
  if (problem_.differentiatesWeights()) {
    step.sees = powers != -infinity;
    const auto termAt = [&](unsigned index) {
      return weights_.evaluate(weights_.result(index), bindings);
    };
    terms_.addPlain(step.sees, termAt);
    terms_.addWeighted(step.P, termAt);
    step.rowGradients = [this, ofQueries, tokens, width] {
      std::vector<Val> all;
      for (const HeadsTensor &tensor : pass_.rowGradients)
        all.push_back(ofQueries ? tile_.read(b_, tensor, rows_) : ofColumns(tokens, tensor, width));
      return all;
    };
  }
  if (ofQueries)
    b_.when(
        step.hidesSome, seen_,
        [&] { seen_ = seen_ + b_.reduceInThread(tile::Reduction::Sum, step.P); },
        [&] { seen_ = b_.broadcast(1.0, seen_.regs()); });
  // While dP is in flight, a wide block has no registers for P in both widths.
  if (sweep_.sumsWeights && dropout_.empty() && !problem_.op.hasWeightFactor() &&
      (width <= 64 || slopes.isTile()))
    step.weights = b_.convert(step.P, problem_.operandType);
  return step;
}

void WarpGradients::differentiate(Step &step, Val dP) const {
  const Val stays = dropout_.empty() ? Val() : dropout_.evaluate(dropout_.result(0), step.bindings);
  // A hidden key's V may be anything.
  if (!dP.isAbsent())
    b_.when(step.hidesSome, dP, [&] {
      dP = select((sweep_.sumsTables || problem_.differentiatesWeights() ? step.P : step.G) == 0, 0,
                  dP);
    });
  if (!ofWeights.isAbsent() && step.weights.isAbsent()) {
    Val weights = step.P;
    if (problem_.op.hasWeightFactor())
      weights =
          select(step.P != 0, step.P * weights_.evaluate(weights_.result(0), step.bindings), 0);
    step.weights =
        b_.convert(dropout_.empty() ? weights : select(stays, weights, 0), problem_.operandType);
  }
  if (dP.isAbsent())
    return;
  const auto thinned = [&] {
    return dropout_.empty() ? dP : select(stays, dP, 0) * dropout_.hoisted(dropout_.result(1));
  };
  if (problem_.differentiatesWeights())
    return differentiateWeights(step, thinned());
  const Val delta = step.delta();
  const auto difference = [&] { return thinned() - delta; };
  if (sweep_.sumsDots)
    step.dS = b_.convert(b_.map([&] { return step.G * difference(); }), problem_.operandType);
  if (sweep_.sumsTables)
    accumulate(problem_.op.getDScore(), step.bindings,
               b_.map([&] { return step.P * difference(); }), step.P != 0 && tile_.holds(rows_),
               step.corner);
}

void WarpGradients::differentiateWeights(Step &step, Val dWeight) const {
  Bindings bindings = step.bindings;
  bindings.softmax = step.P;
  bindings.incoming = step.rowGradients();
  bindings.incoming.insert(bindings.incoming.begin(), dWeight);
  const auto evaluate = [&](unsigned index, Val counts) {
    return select(counts, dWeights_.evaluate(dWeights_.result(index), bindings), 0);
  };
  const bool hasSoftmax = problem_.op.hasSoftmax();
  const Val difference = hasSoftmax ? evaluate(0, step.P != 0) - step.delta() : Val();
  if (sweep_.sumsDots) {
    const Val direct = evaluate(1, step.sees);
    step.dS =
        b_.convert(hasSoftmax ? fma(step.G, difference, direct) : direct, problem_.operandType);
  }
  if (!sweep_.sumsTables)
    return;
  if (hasSoftmax)
    accumulate(problem_.op.getDScore(), bindings, step.P * difference,
               step.P != 0 && tile_.holds(rows_), step.corner);
  accumulate(problem_.op.getDWeights(), bindings, b_.f32(1), step.sees && tile_.holds(rows_),
             step.corner);
}

void WarpGradients::accumulate(mlir::Region &derivative, const Bindings &bindings, Val gradient,
                               Val counts, const Bindings &corner) const {
  const Expression expression =
      &derivative == &problem_.op.getDScore() ? derivative_ : Expression(b_, derivative);
  const auto evaluate = [&](mlir::Value value) { return expression.evaluate(value, bindings); };
  for (auto op : derivative.getOps<attn::AccumulateOp>()) {
    const Val terms = b_.map([&] { return select(counts, gradient * evaluate(op.getValue()), 0); });
    if (isIndexedByDistance(op))
      addByDistance(b_, pass_.sums, op, corner, terms);
    else
      pass_.sums.add(b_, op.getTensor().str(), llvm::map_to_vector(op.getIndices(), evaluate),
                     terms);
  }
}

Val WarpGradients::finishQueries() const {
  const Val ofKeys = b_.reduce(tile::Reduction::Sum, seen_);
  const Val seesKey = lse_ != -infinity && ofKeys != 0;
  Val ofSink = b_.f32(0);
  if (const Expression sink(b_, problem_.op.getSink()); !sink.empty())
    ofSink = select(lse_ == -infinity, 0, exp2((sink.evaluate(bindings_) - lse_) * log2e));
  const Val total = select(isHuge(lse_), ofKeys + ofSink, 1);
  if (sweep_.describesRows()) {
    tile_.describe(b_, pass_, rows_, lse_, seesKey, total);
    accumulate(problem_.op.getDSink(), bindings_, -delta_ * ofSink / total,
               ofSink != 0 && tile_.holds(rows_));
  }
  return select(seesKey, 1.0 / total, 0);
}

void WarpGradients::writeSum(const HeadsTensor &target, const std::string &sum, Val total,
                             Val factor) const {
  // A row that does not count may hold anything.
  b_.when(b_.any(factor == 0), total, [&] { total = select(factor == 0, 0, total); });
  const Val values = total * factor;
  if (pass_.sums.has(sum)) {
    std::vector<Val> indices = tile_.indicesIn(target, rows_);
    indices.push_back(b_.columnIndices(0, total.regs().getColumns(), fragment));
    pass_.sums.add(b_, sum, indices, select(indices.back() < target.dim, values, 0));
    return;
  }
  // The padding of a dense cache has a gradient too.
  const Val row = tile_.request.startOf(tile_.side) + tile_.first + rows_;
  const Val valid = target.isRagged() ? tile_.holds(rows_) : row < b_.param32(target.rowCount());
  b_.scatter(b_.convert(values, target.element),
             problem_.rows(b_, target, tile_.request.index, row, tile_.head, valid));
}

void WarpGradients::write() const {
  const bool ofQueries = sweep_.side == Side::Queries;
  const Val ofRow = ofQueries ? finishQueries() : toF32(tile_.holds(rows_));
  for (const auto [index, value] : llvm::enumerate(terms_.finish()))
    tile_.write(b_, pass_.rowValues[index], rows_,
                reweigh(problem_.op.keyReductions()[index], value, ofRow));
  const auto times = [&](Val factor) { return select(ofRow == 0, 0, ofRow * factor); };
  if (!ofDots.isAbsent()) {
    const Val factor = scalesLast_ ? times(derivative_.hoisted(derivative_.result(1))) : ofRow;
    if (!ofQueries)
      writeSum(pass_.dKey.value_or(pass_.gradientOf("k")), pass_.dKey ? "" : "d_k", ofDots, factor);
    else
      writeSum(pass_.dQuery.value_or(pass_.gradientOf("q")), "", ofDots, factor);
  }
  if (!ofWeights.isAbsent()) {
    const Val factor = dropout_.empty() ? ofRow : times(dropout_.hoisted(dropout_.result(1)));
    if (!ofQueries)
      writeSum(pass_.dValue.value_or(pass_.gradientOf("v")),
               pass_.dValue              ? ""
               : problem_.valuesInKeys() ? "d_k"
                                         : "d_v",
               ofWeights, factor);
    else
      writeSum(pass_.weightedSums, "", ofWeights, factor);
  }
}

} // namespace treadle::templates
