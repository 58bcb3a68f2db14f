#include "templates/attention/parts/Scoring.h"

#include "dialect/attn/Queries.h"
#include "templates/attention/parts/LongMask.h"
#include "templates/attention/parts/survey/MaskSurvey.h"
#include "templates/kit/Table.h"

#include "mlir/IR/Matchers.h"

#include <numbers>

namespace treadle::templates {
namespace {

/// Whether `keep` is plainly false for every key after the query, and so for those past the end.
bool isCausal(mlir::Value keep) {
  using namespace mlir::arith;
  if (auto both = keep.getDefiningOp<AndIOp>())
    return isCausal(both.getLhs()) || isCausal(both.getRhs());
  const std::optional<CmpIPredicate> order = comparesKeyWithQuery(keep);
  return order == CmpIPredicate::slt || order == CmpIPredicate::sle;
}

bool variesByKey(mlir::Value value) { return attn::variesBy(value, attn::ByKey); }

/// Whether `index` is `k.pos`, plus terms that do not depend on the key.
bool countsKeys(mlir::Value index) {
  const auto first = [](mlir::Value a, mlir::Value b) { return countsKeys(a) && !variesByKey(b); };
  if (auto sum = index.getDefiningOp<mlir::arith::AddIOp>())
    return first(sum.getLhs(), sum.getRhs()) || first(sum.getRhs(), sum.getLhs());
  if (auto difference = index.getDefiningOp<mlir::arith::SubIOp>())
    return first(difference.getLhs(), difference.getRhs());
  return isCoordinate(index, attn::Coordinate::KPos);
}

} // namespace

std::vector<attn::ReadOp> readsOfBits(const AttentionProblem &problem) {
  const auto isOfBits = [](attn::ReadOp read) {
    const mlir::ValueRange indices = read.getIndices();
    const auto picksRow = [](mlir::Value index) { return attn::variesBy(index, attn::ByQuery); };
    return read.getStored().isInteger(1) && !indices.empty() && countsKeys(indices.back()) &&
           llvm::none_of(indices.drop_back(), variesByKey) &&
           llvm::any_of(indices.drop_back(), picksRow);
  };
  std::vector<attn::ReadOp> reads;
  if (!takesMaskAsBits(problem))
    llvm::copy_if(problem.op.getKeep().getOps<attn::ReadOp>(), std::back_inserter(reads), isOfBits);
  return reads;
}

std::optional<mlir::arith::CmpIPredicate> comparesKeyWithQuery(mlir::Value condition) {
  using enum mlir::arith::CmpIPredicate;
  auto comparison = condition.getDefiningOp<mlir::arith::CmpIOp>();
  if (!comparison)
    return std::nullopt;
  const auto keyThenQuery = [](mlir::Value key, mlir::Value query) {
    return isCoordinate(key, attn::Coordinate::KPos) && isCoordinate(query, attn::Coordinate::QPos);
  };
  const mlir::arith::CmpIPredicate order = comparison.getPredicate();
  if (keyThenQuery(comparison.getLhs(), comparison.getRhs()))
    return order;
  if (keyThenQuery(comparison.getRhs(), comparison.getLhs()) && (order == sgt || order == sge))
    return order == sgt ? slt : sle;
  return std::nullopt;
}

bool isRareProduct(mlir::Operation *op) {
  auto product = mlir::dyn_cast<mlir::arith::MulFOp>(op);
  auto factor = product ? product.getRhs().getDefiningOp<mlir::arith::SelectOp>() : nullptr;
  if (!factor || !factor->hasOneUse() || !matchPattern(factor.getTrueValue(), mlir::m_OneFloat()))
    return false;
  auto dot = product.getLhs().getDefiningOp<attn::DotOp>();
  const bool isFirst = dot && dot->hasOneUse();
  const bool isLast = op->hasOneUse() && mlir::isa<attn::YieldOp>(*op->user_begin());
  return (isFirst || isLast) && !attn::variesBy(factor, attn::ByKey);
}

bool hasLinearScore(const AttentionProblem &problem) {
  mlir::Operation *last =
      problem.op.getScore().front().getTerminator()->getOperand(0).getDefiningOp();
  return mlir::isa<attn::DotOp>(isRareProduct(last) ? last->getOperand(0).getDefiningOp() : last);
}

Scoring::Scoring(KernelBuilder &b, const AttentionProblem &problem, const QueryRows &rows,
                 Supply supply, std::optional<OccasionalSupply> occasional)
    : b_(b), problem_(problem), bindings_(rows.bindings), score_(b, problem.op.getScore()),
      keep_(b, problem.op.getKeep()), dropout_(b, problem.op.getDropout()),
      weights_(b, problem.op.getWeights()), readsOfBits_(readsOfBits(problem)),
      supply_(std::move(supply)), occasional_(std::move(occasional)) {
  score_.hoist(bindings_);
  if (!takesMaskAsBits(problem))
    keep_.hoist(bindings_);
  dropout_.hoist(bindings_);
  weights_.hoist(bindings_);
  keepHidesEnd_ = !keep_.empty() && !problem.surveysMask() &&
                  isCausal(problem.op.getKeep().front().getTerminator()->getOperand(0));
  const Expression scaleRegion(b, problem.op.getScale());
  scale_ = scaleRegion.empty() ? b.f32(1) : scaleRegion.evaluate(bindings_);
  unit_ = scale_ * std::numbers::log2e;

  mlir::Block &score = problem.op.getScore().front();
  mlir::Operation *last = score.getTerminator()->getOperand(0).getDefiningOp();
  onScores_ = setAside(last, rows.valid);
  onDots_ = {b.f32(1), b.boolean(false)};
  for (attn::DotOp dot : score.getOps<attn::DotOp>())
    if (dot->hasOneUse() && *dot->user_begin() != last)
      onDots_ = setAside(*dot->user_begin(), rows.valid);
}

Scoring::RareFactor Scoring::setAside(mlir::Operation *product, Val validRows) {
  if (!isRareProduct(product))
    return {b_.f32(1), b_.boolean(false)};
  const Val factor = score_.hoisted(product->getOperand(1));
  score_.assume(product->getOperand(1), b_.f32(1));
  return {factor, b_.any(factor.isTile() ? validRows && factor != 1 : factor != 1)};
}

Scoring Scoring::withBits(KeyBlock block, int keys) const {
  const int rows = bindings_.coordinates.at(attn::Coordinate::QRow).regs().getRows();
  if (problem_.surveysMask()) {
    const MaskSurvey survey(b_, problem_);
    Val words = survey.noWords(rows, keys);
    b_.when(block.masked() || onScores_.applies, words, [&] {
      words = survey.words(bindings_, {{attn::Coordinate::KPos, block.index() * keys}}, rows, keys);
    });
    Scoring scoring = *this;
    scoring.surveyedWords_ = words;
    return scoring;
  }
  // With fewer keys, most lanes would have no word to read.
  constexpr int leastKeys = 2 * Table::wordBits;
  if (readsOfBits_.empty() || keys < leastKeys)
    return *this;
  constexpr Layout layout{fragment.threads, fragment.lanes, 1};
  const int count = ceilDiv(keys, Table::wordBits);
  const int columns = roundUp(count, layout.lanes);
  std::vector<Val> words(readsOfBits_.size(), b_.splat(0, rows, columns, layout));
  b_.when(block.masked() || onScores_.applies, words, [&] {
    Bindings bindings = bindings_;
    bindings.coordinates[attn::Coordinate::KPos] =
        block.index() * keys +
        min(b_.columnIndices(0, columns, layout), count - 1) * Table::wordBits;
    Expression keep = keep_;
    keep.hoist(bindings);
    for (size_t i = 0; i < words.size(); ++i) {
      attn::ReadOp read = readsOfBits_[i];
      const auto indices = llvm::map_to_vector(
          read.getIndices(), [&](mlir::Value index) { return keep.hoisted(index); });
      words[i] = b_.broadcast(Table(b_, read.getTable(), read.getStored()).readBits(indices),
                              words[i].regs());
    }
  });
  Scoring scoring = *this;
  scoring.supply_ = [this, words, keys](Expression &expression) {
    if (supply_)
      supply_(expression);
    for (auto [read, bits] : llvm::zip_equal(readsOfBits_, words))
      if (attn::ReadOp op = read; expression.holds(op))
        expression.assume(op, b_.unpackBits(bits, keys, fragment));
  };
  return scoring;
}

void Scoring::setSteps(const RowSteps &steps) {
  if (!hasLinearScore(problem_) || !weights_.empty()) {
    steps_ = steps;
    return;
  }
  shift_ = steps.shift * onScores_.factor * scale_;
  // `max` would drop the NaN of a query that is not finite.
  constexpr double least = 0x1p-126;
  const Val scale = scale_ * steps.step;
  scale_ = select(scale < least, least, scale);
  unit_ = scale_ * std::numbers::log2e;
}

Scoring Scoring::at(Val positions) const {
  Scoring scoring = *this;
  scoring.positions_ = positions;
  return scoring;
}

Val Scoring::evaluate(Expression expression, Val dots, Val firstKey,
                      llvm::function_ref<Val(Val)> finish, unsigned index) const {
  const int columns = dots.regs().getColumns();
  if (!positions_)
    expression.readColumnsOnce(bindings_, {{attn::Coordinate::KPos, firstKey}}, columns);
  if (supply_)
    supply_(expression);
  Bindings bindings = bindings_;
  bindings.subject = dots;
  bindings.coordinates[attn::Coordinate::KPos] =
      positions_ ? *positions_ : b_.columnIndices(firstKey, columns, fragment);
  return b_.map([&] { return finish(expression.evaluateAll(bindings)[index]); });
}

Val Scoring::plainScores(Val dots, Val firstKey) const {
  return b_.broadcast(evaluate(score_, dots, firstKey, std::identity()), dots.regs());
}

Val Scoring::term(unsigned index, Val dots, Val firstKey) const {
  return evaluate(weights_, dots, firstKey, std::identity(), index);
}

Val Scoring::thin(Val weights, Val firstKey) const {
  if (dropout_.empty())
    return weights;
  return evaluate(dropout_, weights, firstKey,
                  [&](Val stays) { return select(stays, weights, 0); });
}

Val Scoring::scores(Val dots, Val firstKey, Val masked) const {
  b_.when(onDots_.applies, dots, [&] { dots = dots * onDots_.factor; });
  Val scores = dots;
  b_.when(
      occasional_ ? occasional_->exists : b_.boolean(false), scores,
      [&] {
        Scoring supplied = *this;
        occasional_.value().supply(supplied.score_);
        scores = supplied.plainScores(dots, firstKey);
      },
      [&] { scores = plainScores(dots, firstKey); });
  b_.when(masked || onScores_.applies, scores, [&] {
    b_.when(onScores_.applies, scores, [&] { scores = scores * onScores_.factor; });
    scores = applyMask(scores, hidden, firstKey);
  });
  return scores;
}

Val Scoring::hide(Val values, Val filler, Val firstKey, Val masked) const {
  b_.when(masked, values, [&] { values = applyMask(values, filler, firstKey); });
  return values;
}

Val Scoring::applyMask(Val values, Val filler, Val firstKey) const {
  const int rows = values.regs().getRows(), columns = values.regs().getColumns();
  if (surveyedWords_)
    values = select(b_.unpackBits(*surveyedWords_, columns, fragment), values, filler);
  else if (takesMaskAsBits(problem_))
    values = select(
        maskFromBits(b_, problem_, bindings_, {{attn::Coordinate::KPos, firstKey}}, rows, columns),
        values, filler);
  else if (!keep_.empty())
    values =
        evaluate(keep_, values, firstKey, [&](Val keep) { return select(keep, values, filler); });
  if (positions_)
    values = b_.map([&] { return select(*positions_ >= 0, values, filler); });
  if (keepHidesEnd_ || positions_)
    return values;
  const Val kvLen = bindings_.coordinates.at(attn::Coordinate::KvLen);
  b_.when(firstKey + columns > kvLen, values, [&] {
    const Val keys = b_.columnIndices(firstKey, columns, fragment);
    values = b_.map([&] { return select(keys < kvLen, values, filler); });
  });
  return values;
}

} // namespace treadle::templates
