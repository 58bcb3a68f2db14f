// Regroups the f32 sums and products of `score` so that as little as possible is left to do for
// each pair of a query and a key. A factor on the whole score is free, since it joins `scale`.
#include "compiler/passes/Distances.h"
#include "compiler/passes/Passes.h"
#include "compiler/passes/ScalarCode.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/Pass/Pass.h"

#include <cmath>

namespace treadle {
namespace {

using namespace mlir;
using namespace mlir::arith;
using attn::Coordinate;

/// What a value depends on, as bits.
enum Dependence : uint8_t { Uniform = 0, Row = 1, Key = 2, Pair = Row | Key, Dot = 4 | Pair };

struct Facts {
  unsigned dependence = Uniform;
  /// Made of converted integers, so far from overflow: a position, not a bias that may be -3e38.
  bool isModest = false;
};

struct Factor {
  Value value;
  bool divides = false;
};

struct Product {
  double constant = 1;
  SmallVector<Factor, 2> factors;
};

using Sum = SmallVector<Product, 2>;

/// Longer sums and products are emitted in pieces, to keep the pass linear.
constexpr size_t maxPieces = 32;

/// A run-time factor below this, zero included, is raised to it before other terms are divided by
/// it. That moves no logit by more than 2^-24 while dot products stay below 2^56.
constexpr double leastDivisor = 0x1p-80;

bool isArithmetic(Operation *op) { return isa<AddFOp, SubFOp, MulFOp, DivFOp, NegFOp>(op); }
bool isClamp(Operation *op) { return isa<MinimumFOp, MaximumFOp, MinNumFOp, MaxNumFOp>(op); }

Product times(Product a, const Product &b, bool divides = false) {
  a.constant = divides ? a.constant / b.constant : a.constant * b.constant;
  for (const Factor &factor : b.factors)
    a.factors.push_back({factor.value, factor.divides != divides});
  return a;
}

class ScoreFactorer {
public:
  explicit ScoreFactorer(attn::AttentionOp kernel)
      : kernel_(kernel), score_(kernel.getScore().front()), out_(score_, kernel.getLoc()) {}

  void run() {
    foldConstants();
    findExactValues();
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(score_.without_terminator())))
      if (canRegroup(op))
        regroup(op);

    Operation *yield = score_.getTerminator();
    if ((dependenceOf(yield->getOperand(0)) & Key) != 0) {
      out_.builder.setInsertionPoint(yield);
      auto [rowPart, rest] = splitRowPart(collapse(take(yield->getOperand(0))));
      yield->setOperand(0, emit(rest));
      if (rowPart.constant != 1 || !rowPart.factors.empty())
        multiplyScale(emit(rowPart));
    }
    tidy(score_);
  }

private:
  Facts factsOf(Value value) {
    if (auto found = facts_.find(value); found != facts_.end())
      return found->second;
    Operation *op = value.getDefiningOp();
    Facts facts;
    facts.isModest = isa<AddFOp, SubFOp, NegFOp, math::AbsFOp, math::SqrtOp, math::LogOp>(op);
    for (Value operand : op->getOperands()) {
      Facts inner = factsOf(operand);
      facts.dependence |= inner.dependence;
      facts.isModest &= inner.isModest;
    }
    facts.isModest |= isa<SIToFPOp, UIToFPOp, math::TanhOp>(op) ||
                      std::abs(floatConstant(value).value_or(INFINITY)) < 0x1p32;
    if (isa<attn::DotOp>(op))
      facts.dependence = Dot;
    if (isa<attn::QueryElementOp>(op))
      facts.dependence |= Row;
    if (auto coordinate = dyn_cast<attn::CoordOp>(op)) {
      Coordinate which = coordinate.getWhich();
      if (which == Coordinate::KPos)
        facts.dependence = Key;
      if (llvm::is_contained({Coordinate::QHead, Coordinate::QRow, Coordinate::QPos}, which))
        facts.dependence = Row;
    }
    return facts_[value] = facts;
  }

  unsigned dependenceOf(Value value) { return factsOf(value).dependence; }

  unsigned dependenceOf(const Product &product) {
    unsigned dependence = Uniform;
    for (const Factor &factor : product.factors)
      dependence |= dependenceOf(factor.value);
    return dependence;
  }

  /// Also visits every value in order, which keeps `factsOf` from recursing far.
  void foldConstants() {
    for (Operation &op : score_.without_terminator()) {
      out_.builder.setInsertionPoint(&op);
      auto isConstant = [](Value operand) { return operand.getDefiningOp<ConstantOp>(); };
      if (op.getNumOperands() > 0 && op.getNumResults() == 1 &&
          llvm::all_of(op.getOperands(), isConstant))
        op.getResult(0).replaceAllUsesWith(out_.copy(op, op.getOperands()));
      for (Value result : op.getResults())
        factsOf(result);
    }
  }

  /// What is rounded or compared must keep its last bit: `floor(6 / 3)` is not `floor(6 * 0.33)`.
  /// The last bits of a dot product mean nothing to begin with.
  void findExactValues() {
    for (Operation &op : llvm::reverse(score_.without_terminator())) {
      Value result = op.getResult(0);
      bool jumps =
          !isa<FloatType>(result.getType()) || isa<attn::CallOp>(op) ||
          isa<math::FloorOp, math::CeilOp, math::TruncOp, math::RoundOp, math::RoundEvenOp, RemFOp>(
              op);
      if (dependenceOf(result) != Dot && (jumps || exact_.contains(result)))
        exact_.insert_range(op.getOperands());
    }
  }

  bool canRegroup(Operation *op) {
    if (!isArithmetic(op) && !isClamp(op) && !isa<SelectOp>(op))
      return false;
    Value result = op->getResult(0);
    return result.getType().isF32() && dependenceOf(result) >= Pair && !exact_.contains(result);
  }

  /// The regrouped form of an operand, which is not emitted yet if this is its only use.
  Sum take(Value operand) {
    if (auto found = pending_.find(operand); found != pending_.end())
      return found->second;
    // Zero, infinity and NaN stay factors: they must not be merged or divided by.
    if (std::optional<double> constant = floatConstant(operand);
        constant && std::isnormal(*constant))
      return {Product{*constant}};
    return {Product{1, {{operand}}}};
  }

  void regroup(Operation *op) {
    out_.builder.setInsertionPoint(op);
    Sum sum = isArithmetic(op) ? combine(op) : Sum{factorChoice(op)};
    Value result = op->getResult(0);
    Operation *user = result.hasOneUse() ? *result.user_begin() : nullptr;
    bool isSmall = sum.size() < maxPieces && sum.front().factors.size() < maxPieces;
    if (user && isSmall && (canRegroup(user) || isa<attn::YieldOp>(user))) {
      pending_[result] = std::move(sum);
      return;
    }
    Value regrouped = emit(sum);
    factsOf(regrouped);
    result.replaceAllUsesWith(regrouped);
  }

  Sum combine(Operation *op) {
    Sum left = take(op->getOperand(0));
    if (isa<MulFOp, DivFOp>(op)) {
      Product a = collapse(left);
      Product b = collapse(take(op->getOperand(1)));
      Product product = times(a, b, isa<DivFOp>(op));
      if (std::isnormal(static_cast<float>(product.constant)))
        return {product};
      return {{1, {{out_.copy(*op, {emit(a), emit(b)})}}}};
    }
    Sum right = isa<NegFOp>(op) ? std::exchange(left, {}) : take(op->getOperand(1));
    for (Product &term : right) {
      term.constant *= isa<AddFOp>(op) ? 1 : -1;
      left.push_back(term);
    }
    return left;
  }

  /// `max(c * x, y)` is `c * max(x, y / c)` for a positive constant; so too `min` and `select`.
  Product factorChoice(Operation *op) {
    SmallVector<Value> operands(op->getOperands());
    size_t first = operands.size() - 2;
    if (dependenceOf(operands[first]) < Pair)
      ++first;
    size_t second = 2 * operands.size() - 3 - first;
    Sum varying = take(operands[first]);
    Sum other = take(operands[second]);

    double factor = varying.front().constant;
    if (varying.size() > 1 || factor <= 0 || dependenceOf(varying.front()) < Pair ||
        !survivesDivision(op, operands[second], factor))
      factor = 1;
    operands[first] = factor == 1 ? emit(varying) : emit(Product{1, varying.front().factors});
    operands[second] = factor == 1 ? emit(other) : emit(times(other.front(), {factor}, true));
    return {factor, {{out_.copy(*op, operands)}}};
  }

  /// A huge finite stand-in for -inf must not become infinite, unless it only limits a value.
  bool survivesDivision(Operation *choice, Value operand, double divisor) {
    if (std::optional<double> constant = floatConstant(operand))
      return std::isinf(*constant) || std::isfinite(static_cast<float>(*constant / divisor));
    return isClamp(choice) && dependenceOf(operand) < Pair;
  }

  /// The part of a product that does not depend on the key, and the rest.
  std::pair<Product, Product> splitRowPart(const Product &product) {
    Product rowPart{product.constant}, rest;
    for (const Factor &factor : product.factors)
      ((dependenceOf(factor.value) & Key) != 0 ? rest : rowPart).factors.push_back(factor);
    return {rowPart, rest};
  }

  bool needsMultiply(const Product &term) {
    return dependenceOf(term) >= Pair && (std::abs(term.constant) != 1 || term.factors.size() > 1);
  }

  /// A sum as one product. If every term needs a multiply, the first of them cannot be fused with
  /// an add: `s * dot + b * distance` is cheaper as `s * (dot + b / s * distance)`.
  Product collapse(Sum sum) {
    if (sum.size() == 1)
      return sum.front();
    auto isModest = [&](const Product &term) {
      return dependenceOf(term) != Dot &&
             llvm::all_of(splitRowPart(term).second.factors, [&](const Factor &factor) {
               return !factor.divides && factsOf(factor.value).isModest;
             });
    };
    Product *lead = llvm::find_if_not(sum, isModest);
    if (lead == sum.end() || !std::all_of(lead + 1, sum.end(), isModest) ||
        !llvm::all_of(sum, [&](const Product &term) { return needsMultiply(term); }))
      return {1, {{emit(sum)}}};
    auto [common, rest] = splitRowPart(*lead);
    if (rest.factors.size() != 1 || dependenceOf(rest) != Dot)
      return {1, {{emit(sum)}}};
    if (!common.factors.empty() || std::abs(common.constant) < leastDivisor)
      common = {1, {{awayFromZero(emit(common))}}};
    for (Product &term : sum)
      term = &term == lead ? rest : times(term, common, true);
    return times(common, {1, {{emit(sum)}}});
  }

  Value constant(double value) { return out_.real(value, out_.builder.getF32Type()); }

  Value awayFromZero(Value value) {
    Value least = constant(leastDivisor);
    Value isTiny = out_.make<CmpFOp>(CmpFPredicate::OLT, out_.make<math::AbsFOp>(value), least);
    return out_.make<SelectOp>(isTiny, least, value);
  }

  /// At most three values whose product is `product`: of the pair, of the key and of the row.
  SmallVector<Value, 3> emitGroups(const Product &product) {
    std::array<SmallVector<Factor>, Pair + 1> groups;
    for (bool divides : {false, true})
      for (const Factor &factor : product.factors)
        if (factor.divides == divides)
          groups[dependenceOf(factor.value) & Pair].push_back(factor);
    auto multiply = [&](Value start, ArrayRef<Factor> factors) {
      for (const Factor &factor : factors)
        start = factor.divides ? out_.make<DivFOp>(start, factor.value)
                               : out_.make<MulFOp>(factor.value, start);
      return start;
    };
    Value carried = multiply(constant(product.constant), groups[Uniform]);
    SmallVector<Value, 3> values;
    for (Dependence group : {Row, Key})
      if (!groups[group].empty())
        values.push_back(multiply(std::exchange(carried, constant(1)), groups[group]));
    if (floatConstant(carried) != 1.0)
      values.push_back(carried);
    if (!groups[Pair].empty())
      values.push_back(multiply(constant(1), groups[Pair]));
    std::ranges::reverse(values);
    return values;
  }

  /// `product`, plus `addend` unless that is null.
  Value emit(const Product &product, Value addend = {}) {
    if (product.constant == -1 && product.factors.size() == 1) {
      Value positive = emit(Product{1, product.factors});
      return addend ? out_.make<SubFOp>(addend, positive) : out_.make<NegFOp>(positive);
    }
    SmallVector<Value, 3> values = emitGroups(product);
    Value total = values.empty() ? constant(1) : values.front();
    for (size_t i = 1; i < values.size(); ++i) {
      if (addend && i + 1 == values.size())
        return out_.make<math::FmaOp>(total, values[i], addend);
      total = out_.make<MulFOp>(total, values[i]);
    }
    return addend ? out_.make<AddFOp>(addend, total) : total;
  }

  Value emitInOrder(const Sum &sum) {
    Value total;
    for (const Product &term : sum)
      total = emit(term, total);
    return total;
  }

  Value emit(const Sum &terms) {
    // Large terms of the row and of the key may cancel, so they meet before the dot product joins.
    Sum sum;
    for (Dependence dependence : {Uniform, Row, Key, Pair, Dot}) {
      Sum group = llvm::filter_to_vector<2>(
          terms, [&](const Product &term) { return dependenceOf(term) == dependence; });
      if (dependence == Key && group.size() > 1)
        group = {Product{1, {{emitInOrder(group)}}}};
      sum.append(group);
    }
    auto *start = llvm::find_if(sum, [&](const Product &term) { return !needsMultiply(term); });
    if (start != sum.end())
      std::rotate(sum.begin(), start, start + 1);
    return emitInOrder(sum);
  }

  /// `factor` is a value of `score` that does not depend on the key.
  void multiplyScale(Value factor) {
    Region &region = kernel_.getScale();
    Value previous;
    if (region.empty()) {
      region.emplaceBlock();
    } else {
      previous = region.front().back().getOperand(0);
      region.front().back().erase();
    }
    ScalarBuilder scale(region.front(), out_.location);
    IRMapping copies;
    for (Operation &op : score_.without_terminator())
      scale.builder.clone(op, copies);
    Value total = copies.lookup(factor);
    if (previous)
      total = scale.make<MulFOp>(previous, total);
    attn::YieldOp::create(scale.builder, scale.location, total);
    tidy(region.front());
  }

  attn::AttentionOp kernel_;
  Block &score_;
  ScalarBuilder out_;
  DenseMap<Value, Facts> facts_;
  DenseSet<Value> exact_;
  DenseMap<Value, Sum> pending_;
};

struct FactorScorePass : PassWrapper<FactorScorePass, OperationPass<ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(FactorScorePass)

  StringRef getArgument() const override { return "attn-factor-score"; }
  StringRef getDescription() const override {
    return "Move work out of each score, into the scale and into terms of one row or one key";
  }

  void runOnOperation() override {
    for (auto kernel : getOperation().getOps<attn::AttentionOp>()) {
      splitDistances(kernel);
      tidy(kernel.getScore().front());
      ScoreFactorer(kernel).run();
    }
  }
};

} // namespace

std::unique_ptr<mlir::Pass> createFactorScorePass() { return std::make_unique<FactorScorePass>(); }

} // namespace treadle
