// How far rounding alone can move attention's results from the reference's.
#pragma once

#include "compiler/verify/EightBitErrors.h"

namespace treadle::compiler {

/// The most that storing a value of this magnitude as `dtype` changes it.
double halfUlp(DType dtype, double magnitude);

/// A kernel rounds its weights, and computed queries, keys and values, to a 16-bit type. All else
/// is f32, where only `tanh` is much worse than a rounding. `precision "8bit"` adds more.
class ErrorModel {
public:
  explicit ErrorModel(attn::AttentionOp kernel);

  struct RowErrors {
    /// Of each output element before it is stored.
    std::vector<double> outputs;
    double lse = 0;
    /// Of each `result` clause.
    std::vector<double> results;
  };
  RowErrors errorsOf(const AttentionRow &row) const;
  /// A backward kernel rounds the gradients of the dot products too. Each variance is the square of
  /// a bound, and is such that errors which a whole row shares may be added up like the others.
  RowSeeds variancesOf(const GradientRow &row) const;

private:
  double dotError(const AttentionRow &row, size_t key) const;
  double logitError(const AttentionRow &row, size_t key) const;
  /// Of one value of the `weights` region.
  double termError(const AttentionRow &row, size_t term, size_t key) const;
  /// Of a key's weight after its factor, from that factor alone. 0 if there is none.
  double factorError(const AttentionRow &row, size_t key, double underflow) const;
  std::vector<double> rowValueErrors(const AttentionRow &row) const;
  /// What those make of each output element, and then of each result.
  std::vector<double> errorsByRowValues(const AttentionRow &row) const;
  /// Adds what the `weights` region brings. `ofWeight` has the softmax's relative errors.
  void addTermVariances(const GradientRow &row, std::span<const double> ofWeight,
                        RowSeeds &variances) const;

  llvm::SmallVector<attn::KeyReduction> reductions_;
  bool hasFactor_ = false;
  DType operandType_ = DType::F16;
  bool outputMixesChannels_ = false;
  /// Of a product of a query and a key, and of a value.
  double queryRounding_ = 0, valueRounding_ = 0;
  double scoreRounding_ = 0;
  double outputRounding_ = 0;
  std::optional<attn::EightBitProducts> eightBitProducts_;
  /// Only in the copy that `errorsOf` makes for its row.
  std::optional<EightBitErrors> eightBits_;
};

} // namespace treadle::compiler
