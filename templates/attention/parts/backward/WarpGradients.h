// A warp's 16 rows of a sweep's tile: all that happens between and after its matrix products.
#pragma once

#include "templates/attention/parts/KeyTerms.h"
#include "templates/attention/parts/backward/SweepTiles.h"

namespace treadle::templates {

class WarpGradients {
public:
  static constexpr int rows = 16;

  /// Which of the sweep's sums the warp keeps. Two warps may have the same rows, and one each.
  enum class Share : uint8_t { All, Weights, Dots };

  /// `firstRow` counts from the tile's first.
  WarpGradients(KernelBuilder &b, const Backward &pass, const Sweep &sweep, const SweepTile &tile,
                Val firstRow, Share share = Share::All);

  /// What a block of queries brings along, from its BlockSurvey. Each gives a row of a fragment.
  struct Columns {
    Val isExtreme;
    std::function<Val()> offset, delta;
    /// If not absent, what `offset` gives.
    Val offsetAhead;
  };
  /// One block, between `weigh` and `differentiate`.
  struct Step {
    /// Of every pair, and as `addByDistance` takes them.
    Bindings bindings, corner;
    Val hidesSome;
    /// The softmax or else 1, with 0 where hidden; and its product with the logits' derivative.
    Val P, G;
    /// With `d_weights`: which pairs are seen, and the gradients of the row values.
    Val sees;
    std::function<std::vector<Val>()> rowGradients;
    std::function<Val()> delta;
    /// P after its factor and dropout, and dS, for the tensor cores. Absent if the sweep does not
    /// sum them.
    Val weights, dS;
  };

  /// Before a sweep that adds to dQ, where a dS of 0 would not hide NaN in K. `keys` are the warp's
  /// rows in shared memory, and those that are not finite become 0. A query that sees one still
  /// gets NaN. All the warps of the tile call `publish`, or none.
  void clearSpoiltKeys(Val keys, int tileRows, llvm::function_ref<void()> publish);
  Step weigh(Val S, const SweepBlock &block, const Columns &columns);
  /// In place of `weigh`, given the G that another warp has computed.
  Step follow(Val G, const SweepBlock &block, const Columns &columns) const;
  /// `dP` is absent if the warp does not need it.
  void differentiate(Step &step, Val dP) const;
  void write() const;

  const SweepTile &tile() const { return tile_; }
  Variables variables();

  /// The caller adds dS B1 to the one, and P B2 to the other.
  Val ofDots, ofWeights;

private:
  /// The coordinates of the first column of a block.
  std::map<attn::Coordinate, Val> firstsOf(const SweepTile &tokens) const;
  /// In base 2, and the factors of their derivative that belong in dS.
  std::pair<Val, Val> logWeights(const Expression &score, const Expression &derivative,
                                 const Bindings &bindings,
                                 llvm::function_ref<Val(Val score, Val scale)> toPower) const;
  /// The logarithms of the softmax and the slopes of the logits. It sets `hidesSome` if they are
  /// unusual.
  std::pair<Val, Val> logSoftmax(Step &step, const SweepTile &tokens, const Columns &columns,
                                 const Expression &score, const Expression &derivative);
  /// -LSE in base 2, of the rows or of the columns.
  Val offsetOf(const Columns &columns) const;
  /// For a block of queries: an f32 of each, as a row of a fragment.
  Val ofColumns(const SweepTile &tokens, const HeadsTensor &tensor, int width) const;
  /// `differentiate` with `d_weights`. `dWeight` is after dropout.
  void differentiateWeights(Step &step, Val dWeight) const;
  /// Adds to the gradients of the tables of `derivative`, given that of its clause's result.
  void accumulate(mlir::Region &derivative, const Bindings &bindings, Val gradient, Val counts,
                  const Bindings &corner = {}) const;
  /// Gives the factor on the rows' sums, which is 0 for a row that sees no key.
  Val finishQueries() const;
  void writeSum(const HeadsTensor &target, const std::string &sum, Val total, Val factor) const;

  KernelBuilder &b_;
  const Backward &pass_;
  const BackwardProblem &problem_;
  const Sweep &sweep_;
  SweepTile tile_;
  Val firstRow_, rows_;
  Bindings bindings_;
  Expression score_, scale_, keep_, dropout_, derivative_, weights_, dWeights_;
  /// Only in the sweep that computes the sums again.
  KeyTerms terms_;
  /// Whether the derivative's outer factor is the same for all that a row's sum takes in.
  bool scalesLast_;
  /// Of queries: their LSE and delta, and something that is not 0 if they have seen a key. For a
  /// row with a huge LSE it is the sum of the weights.
  Val lse_, delta_, seen_;
  /// From `clearSpoiltKeys`: which keys it cleared; whether any; and whether some rows have no key.
  Val isSpoilt_, hasSpoiltKeys_, lacksKeys_;
};

} // namespace treadle::templates
