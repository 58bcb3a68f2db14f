// From dot products to masked scores, a block of keys at a time.
#pragma once

#include "templates/attention/parts/KeyBlocks.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

#include <limits>

namespace treadle::templates {

/// The score of a key that a row does not see.
inline constexpr double hidden = -std::numeric_limits<double>::infinity();

/// If `condition` is plainly `k.pos <= q.pos` or the like, its predicate with the key on the left.
std::optional<mlir::arith::CmpIPredicate> comparesKeyWithQuery(mlir::Value condition);

/// Whether `op` is `x * select(usual, 1, y)`, as the first or the last step of a score, with a
/// factor that does not depend on the key. It is skipped while no row's factor differs from 1.
bool isRareProduct(mlir::Operation *op);

/// Whether the score is the dot product, times what does not depend on the key.
bool hasLinearScore(const AttentionProblem &problem);

/// The reads of `keep` that take a row of booleans for each query, with an entry for each key.
std::vector<attn::ReadOp> readsOfBits(const AttentionProblem &problem);

/// Of quantized queries: a true dot product is `step * dot + shift`.
struct RowSteps {
  Val step, shift;
};

/// The spec's `score`, `scale` and `keep` for some rows. Constructing it computes their terms that
/// do not depend on the key.
class Scoring {
public:
  /// Gives an expression those of its reads that have been done for the current block.
  using Supply = std::function<void(Expression &)>;

  /// A further supply for `score` in the calls that have it. `scores` uses it exactly once.
  struct OccasionalSupply {
    Val exists;
    Supply supply;
  };

  Scoring(KernelBuilder &b, const AttentionProblem &problem, const QueryRows &rows,
          Supply supply = {}, std::optional<OccasionalSupply> occasional = {});

  /// The same for one block of `keys` keys, having read here the words of its survey, or done its
  /// `readsOfBits` 32 at a time.
  Scoring withBits(KeyBlock block, int keys) const;

  /// The same for a block of a list, whose keys have these `positions`, or -1 if they are skipped.
  Scoring at(Val positions) const;

  /// Makes it take the dot products of quantized queries, once they have passed `restore`. Where
  /// the score is linear, the steps cost nothing: they join `scale` and `shift`.
  void setSteps(const RowSteps &steps);
  Val restore(Val dots) const { return steps_ ? fma(dots, steps_->step, steps_->shift) : dots; }

  /// Scores in units of `unit()`, and -inf where hidden.
  Val scores(Val dots, Val firstKey, Val masked) const;
  /// The same with no branch, for a block that `isPlain`.
  Val plainScores(Val dots, Val firstKey) const;
  Val isPlain(Val masked) const { return !(masked || onDots_.applies || onScores_.applies); }
  /// `values`, with `filler` where hidden.
  Val hide(Val values, Val filler, Val firstKey, Val masked) const;
  /// One value of the `weights` region, also for the keys that are hidden.
  Val term(unsigned index, Val dots, Val firstKey) const;
  /// Weights with 0 for those that dropout takes. Its factor on the others is the epilogue's.
  Val thin(Val weights, Val firstKey) const;
  /// Positive. A score times the first is a logit, and times the second a logit in base 2.
  Val scale() const { return scale_; }
  Val unit() const { return unit_; }
  /// What every logit of a row then lacks. Only a linear score has it.
  std::optional<Val> shift() const { return shift_; }

private:
  /// The factor of a rare product, and whether any row needs it.
  struct RareFactor {
    Val factor, applies;
  };
  /// Takes `product` out of the score if it is a rare one.
  RareFactor setAside(mlir::Operation *product, Val validRows);
  Val evaluate(Expression expression, Val dots, Val firstKey, llvm::function_ref<Val(Val)> finish,
               unsigned index = 0) const;
  Val applyMask(Val values, Val filler, Val firstKey) const;

  KernelBuilder &b_;
  const AttentionProblem &problem_;
  Bindings bindings_;
  Expression score_;
  Expression keep_;
  Expression dropout_;
  Expression weights_;
  std::vector<attn::ReadOp> readsOfBits_;
  /// Of the request's own rows. Other rows may then see anything, and are never written.
  bool keepHidesEnd_;
  Supply supply_;
  std::optional<OccasionalSupply> occasional_;
  std::optional<Val> positions_, surveyedWords_, shift_;
  std::optional<RowSteps> steps_;
  Val scale_, unit_;
  RareFactor onDots_, onScores_;
};

} // namespace treadle::templates
