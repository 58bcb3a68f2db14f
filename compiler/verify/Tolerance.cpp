#include "compiler/verify/Tolerance.h"

#include "compiler/verify/ErrorSum.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <cmath>
#include <numeric>

namespace treadle::compiler {
namespace {

/// A few f32 roundings, or one of the GPU's approximations of exp2, log2 or a reciprocal.
constexpr double f32Error = 0x1p-21;

/// Of the steps of a term, among which may be the exponential of a number up to 88.
constexpr double termRounding = 0x1p-17;

double roundingIn(mlir::Region &region, double ofTanh = attn::tanhError) {
  bool hasTanh = !region.getOps<mlir::math::TanhOp>().empty();
  return f32Error + (hasTanh ? ofTanh : 0);
}

/// 0 where the function is not finite: there is no error to allow for.
double change(double from, double to) { return std::isfinite(to - from) ? std::abs(to - from) : 0; }

double squared(double x) { return x * x; }

/// How much the slope of `f` differs between the two sides of `x`, within `error` of it.
double bend(llvm::function_ref<double(double)> f, double x, double error) {
  return error == 0 ? 0 : change(f(x + error) - f(x), f(x) - f(x - error)) / error;
}

} // namespace

double halfUlp(DType dtype, double magnitude) {
  struct Format {
    DType dtype;
    int fractionBits, leastExponent;
  };
  static constexpr Format formats[] = {{DType::F16, 10, -14},
                                       {DType::BF16, 7, -126},
                                       {DType::F32, 23, -126},
                                       {DType::E4M3, 3, -6},
                                       {DType::E5M2, 2, -14}};
  for (const Format &format : formats)
    if (format.dtype == dtype)
      return std::ldexp(0.5, std::clamp(std::ilogb(magnitude), format.leastExponent, 127) -
                                 format.fractionBits);
  return 0.5;
}

ErrorModel::ErrorModel(attn::AttentionOp kernel)
    : reductions_(kernel.keyReductions()), hasFactor_(kernel.hasWeightFactor()),
      operandType_(attn::operandTypeOf(kernel).isBF16() ? DType::BF16 : DType::F16),
      scoreRounding_(roundingIn(kernel.getScore(), attn::tanhErrorInScore(kernel))),
      outputRounding_(roundingIn(kernel.getOutput())) {
  const auto roundingOf = [&](mlir::Region &clause) {
    return clause.empty() ? 0 : halfUlp(operandType_, 1) + roundingIn(clause);
  };
  outputMixesChannels_ = !kernel.getOutput().getOps<attn::ReduceOp>().empty();
  queryRounding_ = roundingOf(kernel.getQuery()) + roundingOf(kernel.getKey());
  valueRounding_ = roundingOf(kernel.getValue());
  if (kernel.getEightBit())
    eightBitProducts_.emplace(kernel);
  // A step may multiply the elements, which are then rounded. V's may instead multiply the weights,
  // which then need the range of bf16.
  if (kernel.getKeySteps() && kernel.getKey().empty())
    queryRounding_ += halfUlp(operandType_, 1);
  if (kernel.valuesHaveSteps() && kernel.getValue().empty())
    valueRounding_ += halfUlp(DType::BF16, 1);
}

double ErrorModel::dotError(const AttentionRow &row, size_t key) const {
  size_t dim = row.query.size();
  ErrorSum products;
  for (size_t channel = 0; channel < dim; ++channel)
    products.add(row.query[channel] * row.keys[key * dim + channel]);
  // Tensor cores truncate as they accumulate, once for every 16 channels.
  double accumulation = 0x1p-23 * (4 + static_cast<double>(dim) / 16);
  return accumulation * (std::abs(row.dots[key]) + products.bound()) +
         queryRounding_ * products.bound() + (eightBits_ ? eightBits_->dots[key] : 0);
}

double ErrorModel::logitError(const AttentionRow &row, size_t key) const {
  auto at = static_cast<int64_t>(key);
  double logit = row.logits[key];
  // A bias may cancel the part that comes from the dot product, but not its error.
  double magnitude = std::max(std::abs(logit), change(logit, row.logitAt(at, 0)));
  const double error = dotError(row, key);
  double moved = change(logit, row.logitAt(at, row.dots[key] + error));
  // An error this large may reach past a kink of the score on one side only.
  if (eightBits_)
    moved = std::max(moved, change(logit, row.logitAt(at, row.dots[key] - error)));
  return moved + scoreRounding_ * magnitude;
}

double ErrorModel::termError(const AttentionRow &row, size_t term, size_t key) const {
  const auto at = [&](double dot) { return row.termAt(term, static_cast<int64_t>(key), dot); };
  const double value = row.terms[term][key], error = dotError(row, key);
  // As in a logit, parts may cancel. In `exp(x) - 1` they are near 1.
  return std::max(change(value, at(row.dots[key] + error)),
                  change(value, at(row.dots[key] - error))) +
         termRounding * std::abs(value) + f32Error * (1 + change(0, at(0)));
}

double ErrorModel::factorError(const AttentionRow &row, size_t key, double underflow) const {
  if (!hasFactor_)
    return 0;
  const double weight = row.weights[key];
  return row.boosts[key] * (weight * termError(row, 0, key) +
                            std::min(weight * std::abs(row.terms[0][key]), underflow));
}

std::vector<double> ErrorModel::rowValueErrors(const AttentionRow &row) const {
  using enum attn::KeyReduction;
  const double accumulation = f32Error * (4 + std::sqrt(static_cast<double>(row.dots.size())) / 4);
  std::vector<double> errors;
  for (const auto [index, kind] : llvm::enumerate(reductions_)) {
    double error = 0;
    for (size_t key = 0; key < row.dots.size(); ++key) {
      if (row.logits[key] == -INFINITY)
        continue;
      const double own = termError(row, index + 1, key), size = std::abs(row.terms[index + 1][key]);
      if (kind == Max)
        error = std::max(error, own);
      else if (kind == Sum)
        error += own + size * accumulation;
      else
        error += row.weights[key] * (own + (size + std::abs(row.rowValues[index])) *
                                               (logitError(row, key) + accumulation));
    }
    errors.push_back(error);
  }
  return errors;
}

std::vector<double> ErrorModel::errorsByRowValues(const AttentionRow &row) const {
  std::vector<double> errors(row.sums.size() + row.results.size());
  if (reductions_.empty())
    return errors;
  const std::vector<double> exact = row.finishWith(row.rowValues);
  for (const auto [index, error] : llvm::enumerate(rowValueErrors(row))) {
    std::vector<double> moved(row.rowValues.begin(), row.rowValues.end());
    moved[index] += error;
    const std::vector<double> above = row.finishWith(moved);
    moved[index] -= 2 * error;
    const std::vector<double> below = row.finishWith(moved);
    for (size_t i = 0; i < errors.size(); ++i)
      errors[i] += std::max(change(exact[i], above[i]), change(exact[i], below[i]));
  }
  return errors;
}

ErrorModel::RowErrors ErrorModel::errorsOf(const AttentionRow &row) const {
  if (eightBitProducts_ && !eightBits_) {
    ErrorModel ofRow = *this;
    ofRow.valueRounding_ += ofRow.eightBits_.emplace(*eightBitProducts_, row).valueRounding;
    return ofRow.errorsOf(row);
  }
  size_t dim = row.sums.size();
  auto keys = static_cast<double>(row.weights.size());
  double weightRounding = halfUlp(operandType_, 1) + f32Error + 0x1p-24 * keys / 16 +
                          (eightBits_ ? eightBits_->weightRounding : 0);
  double heaviest = row.weights.empty() ? 0 : std::ranges::max(row.weights);
  // Kernels scale the heaviest weight to about 1, and what is far below it underflows.
  double underflow = heaviest * std::max(halfUlp(operandType_, 0), 0x1p-125);

  RowErrors errors;
  std::vector<ErrorSum> ofChannel(dim);
  for (size_t key = 0; key < row.weights.size(); ++key) {
    double weight = row.weights[key];
    if (weight == 0)
      continue;
    // The 8-bit errors of large logits are too large for exp to be linear in them.
    const double ofLogit = logitError(row, key);
    double fromLogit = weight * (eightBits_ ? std::expm1(std::min(ofLogit, 600.0)) : ofLogit);
    errors.lse += fromLogit;
    fromLogit = eightBits_ ? std::min(fromLogit, 1.0) : fromLogit;
    double error =
        fromLogit + weight * (weightRounding + valueRounding_) + std::min(weight, underflow);
    error = error * std::abs(row.factorOf(key)) + factorError(row, key, underflow);
    const double whole = weight * std::abs(row.factorOf(key));
    if (eightBits_)
      error += std::min(whole, eightBits_->weightUnderflow);
    for (size_t channel = 0; channel < dim; ++channel)
      ofChannel[channel].add(error * std::abs(row.values[key * dim + channel]) +
                             (eightBits_ ? whole * eightBits_->valueUnderflow : 0));
  }
  if (eightBits_)
    errors.lse = std::log1p(errors.lse);
  // Errors that every weight shares, or that reach the denominator, scale the whole sum.
  double shared = weightRounding + errors.lse + (eightBits_ ? eightBits_->valueRounding : 0);
  // Far below a sink, the factor on all weights is flushed to 0. With slack they are below 2^9.
  if (heaviest < 0x1p-126 * 0x1p9)
    shared += 1;
  const std::vector<double> byRowValues = errorsByRowValues(row);
  std::vector<ErrorSum> byOtherChannels(dim);
  for (size_t moved = 0; outputMixesChannels_ && moved < dim; ++moved) {
    const auto at = static_cast<int64_t>(moved);
    const double sum = row.sums[moved], error = ofChannel[moved].bound() + shared * std::abs(sum);
    const std::vector<double> exact = row.outputsWith(at, sum),
                              other = row.outputsWith(at, sum + error);
    for (size_t channel = 0; channel < dim; ++channel)
      byOtherChannels[channel].add(channel == moved ? 0 : change(exact[channel], other[channel]));
  }
  for (size_t channel = 0; channel < dim; ++channel) {
    double sum = row.sums[channel];
    double error = ofChannel[channel].bound() + shared * std::abs(sum);
    auto at = static_cast<int64_t>(channel);
    double output = row.outputAt(at, sum);
    double magnitude = std::max(change(0, output), change(output, row.outputAt(at, 0)));
    errors.outputs.push_back(std::max(change(output, row.outputAt(at, sum - error)),
                                      change(output, row.outputAt(at, sum + error))) +
                             outputRounding_ * magnitude + byRowValues[channel] +
                             byOtherChannels[channel].bound());
  }
  for (const auto [index, result] : llvm::enumerate(row.results))
    errors.results.push_back(byRowValues[dim + index] + termRounding * change(0, result) +
                             f32Error);
  errors.lse += f32Error * (4 + std::sqrt(keys) / 4);
  return errors;
}

RowSeeds ErrorModel::variancesOf(const GradientRow &row) const {
  const AttentionRow &forward = row.forward;
  const size_t dim = forward.sums.size(), keys = forward.weights.size();
  const double rounding = halfUlp(operandType_, 1) + f32Error;
  const double underflow = std::max(halfUlp(operandType_, 0), 0x1p-125);

  // The relative errors of the weights, and the errors of the sums that they give.
  std::vector<double> ofWeight(keys), ofSum(dim);
  double ofLse = 8 * f32Error;
  for (size_t key = 0; key < keys; ++key) {
    if (forward.weights[key] == 0)
      continue;
    ofWeight[key] = rounding + queryRounding_ + valueRounding_ + logitError(forward, key);
    ofLse += forward.weights[key] * logitError(forward, key);
    const double error =
        (forward.weights[key] * ofWeight[key] + underflow) * std::abs(forward.factorOf(key)) +
        factorError(forward, key, underflow);
    for (size_t channel = 0; channel < dim; ++channel)
      ofSum[channel] += squared(error * forward.values[key * dim + channel]);
  }

  RowSeeds variances{.dLogits = std::vector<double>(keys)};
  variances.weights = variances.dDots = variances.dLogits;
  double ofDelta = squared(f32Error * row.delta);
  const std::vector<double> byRowValues = errorsByRowValues(forward);
  // Through a function of the row, the error of each sum reaches the gradients of the others.
  ErrorSum ofOthers;
  for (size_t channel = 0; outputMixesChannels_ && channel < dim; ++channel)
    ofOthers.add(rounding * row.dSums[channel] / std::sqrt(static_cast<double>(dim)));
  for (size_t channel = 0; channel < dim; ++channel) {
    const double sum = forward.sums[channel];
    const double error = std::sqrt(ofSum[channel]) + (rounding + ofLse) * std::abs(sum);
    const auto outputAt = [&](double x) {
      return forward.outputAt(static_cast<int64_t>(channel), x);
    };
    // The slope of a row's maximum jumps where another channel overtakes it.
    const auto lossAt = [&](double x) {
      if (!outputMixesChannels_)
        return outputAt(x) * row.dOut[channel];
      const std::vector<double> outputs = forward.outputsWith(static_cast<int64_t>(channel), x);
      return std::inner_product(outputs.begin(), outputs.end(), row.dOut.begin(), 0.0);
    };
    const double moved =
        byRowValues[channel] == 0 ? 0 : change(0, byRowValues[channel] / outputAt(sum));
    const double ofGradient =
        (rounding + valueRounding_ + outputRounding_ + moved) * std::abs(row.dSums[channel]) +
        underflow + ofOthers.typical() + 3 * bend(lossAt, sum, 3 * error);
    variances.sumErrors.push_back(ofGradient);
    variances.dOut.push_back(
        squared(row.dOut[channel] * (2 * moved + (sum == 0 ? rounding : std::abs(error / sum)))));
    if (sum != 0)
      ofDelta += squared(row.dSums[channel] * error) + squared(ofGradient * sum);
  }
  const std::vector<double> ofRowGradients = row.variancesOfRowValues(variances.dOut);
  for (const auto [index, error] : llvm::enumerate(rowValueErrors(forward)))
    if (reductions_[index] == attn::KeyReduction::WeightedSum)
      ofDelta += ofRowGradients[index] * squared(forward.rowValues[index]) +
                 squared(row.dRowValues[index] * error);
  if (row.sinkWeight > 0)
    variances.dSink = squared(row.sinkWeight) * (ofDelta + squared(row.delta * (ofLse + rounding)));

  for (size_t key = 0; key < keys; ++key) {
    const double weight = forward.weights[key], boost = forward.factorOf(key);
    if (weight == 0)
      continue;
    double ofDWeight = 0;
    for (size_t channel = 0; channel < dim; ++channel)
      ofDWeight +=
          squared(boost * variances.sumErrors[channel] * forward.values[key * dim + channel]);
    const double difference = row.dWeights[key] - row.delta;
    variances.dLogits[key] = weight * (ofDelta + squared(difference * ofLse)) +
                             squared(weight) * (ofDWeight + squared(difference * ofWeight[key]));
    variances.weights[key] =
        squared(std::abs(boost) * (weight * (ofWeight[key] + ofLse) + underflow) +
                factorError(forward, key, underflow));

    const auto logitAt = [&](double dot) {
      return forward.logitAt(static_cast<int64_t>(key), dot);
    };
    const double error = dotError(forward, key);
    // The slope of a tanh near its limits is no more exact than its slope at 0.
    const double steepest = change(logitAt(-0.5), logitAt(0.5));
    const double ofSlope = 2 * scoreRounding_ * steepest + bend(logitAt, forward.dots[key], error);
    variances.dDots[key] =
        squared(weight * difference * ofSlope) + squared(underflow * (1 + steepest));
  }
  for (double &error : ofWeight)
    error = std::max(error, rounding) + ofLse;
  addTermVariances(row, ofWeight, variances);
  return variances;
}

void ErrorModel::addTermVariances(const GradientRow &row, std::span<const double> ofWeight,
                                  RowSeeds &variances) const {
  const AttentionRow &forward = row.forward;
  const size_t dim = forward.sums.size(), keys = forward.weights.size();
  const size_t terms = forward.terms.size();
  const std::vector<double> ofRowGradients = row.variancesOfRowValues(variances.dOut);
  const auto seen = static_cast<double>(keys - llvm::count(forward.logits, -INFINITY));
  variances.dTerms.assign(terms, std::vector<double>(keys));
  for (size_t key = 0; key < keys && terms > 0; ++key) {
    if (forward.logits[key] == -INFINITY)
      continue;
    const double weight = forward.weights[key];
    for (size_t channel = 0; channel < dim; ++channel)
      variances.dTerms[0][key] +=
          squared(weight * forward.boosts[key] * variances.sumErrors[channel] *
                  forward.values[key * dim + channel]);
    for (size_t term = 0; term < terms; ++term) {
      const double gradient = row.dTerms[term][key];
      const bool isWeighted = term == 0 || reductions_[term - 1] == attn::KeyReduction::WeightedSum;
      variances.dTerms[term][key] += squared(gradient * ofWeight[key]);
      // The error of a row value's gradient is shared by all keys.
      const double shared = term == 0 ? 0 : ofRowGradients[term - 1] * (isWeighted ? weight : seen);
      variances.dTerms[term][key] += shared;
      if (gradient == 0)
        continue;
      if (isWeighted)
        variances.dLogits[key] += shared * squared(forward.terms[term][key]) +
                                  squared(gradient * termError(forward, term, key));
      const auto at = [&](double dot) {
        return forward.termAt(term, static_cast<int64_t>(key), dot);
      };
      variances.dDots[key] +=
          squared(gradient * (bend(at, forward.dots[key], dotError(forward, key)) +
                              termRounding * change(at(-0.5), at(0.5))));
    }
  }
}

} // namespace treadle::compiler
