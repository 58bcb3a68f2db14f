#include "compiler/verify/EightBitErrors.h"

#include "compiler/verify/ErrorSum.h"

namespace treadle::compiler {
namespace {

/// Half a step, as a part of the largest i8. Likewise for e4m3's numbers, and for those below its
/// normal range.
constexpr double i8Rounding = 0.5 / 127, e4m3Rounding = 0x1p-4,
                 e4m3Underflow = 0x1p-10 / attn::largestE4M3;

double largestFinite(std::span<const double> numbers) {
  double largest = 0;
  for (const double x : numbers)
    largest = std::isfinite(x) ? std::max(largest, std::abs(x)) : largest;
  return largest;
}

/// How far each element of K may lie from the mean that is taken off it, which may be any number in
/// its channel's range.
std::vector<double> distancesFromMean(std::span<const double> keys, size_t dim) {
  std::vector<double> low(dim, INFINITY), high(dim, -INFINITY), distances(keys.size());
  for (const auto [index, x] : llvm::enumerate(keys))
    if (std::isfinite(x)) {
      low[index % dim] = std::min(low[index % dim], x);
      high[index % dim] = std::max(high[index % dim], x);
    }
  for (const auto [index, x] : llvm::enumerate(keys))
    distances[index] = std::max(x - low[index % dim], high[index % dim] - x);
  return distances;
}

/// `key` is what is multiplied, or a bound on it, and `ofKey` the error of its elements.
double dotError(const attn::EightBitProducts &products, std::span<const double> query,
                std::span<const double> key, double ofKey, double dot) {
  const double largestOfQuery = largestFinite(query);
  ErrorSum errors, terms;
  for (const auto [q, k] : llvm::zip_equal(query, key)) {
    terms.add(q * k);
    errors.add(q * ofKey);
    if (products.roundsQueries)
      errors.add(k * (products.q.isInteger()
                          ? i8Rounding * largestOfQuery
                          : std::max(e4m3Rounding * std::abs(q), e4m3Underflow * largestOfQuery)));
  }
  if (products.k.isInteger())
    return errors.bound();
  // Each term is cut toward zero, so the cuts add up as far as the terms agree in sign.
  const auto dim = static_cast<double>(query.size());
  return errors.bound() +
         attn::narrowSumError * (dim * std::abs(dot) + std::sqrt(dim) * terms.bound());
}

} // namespace

EightBitErrors::EightBitErrors(const attn::EightBitProducts &products, const AttentionRow &row) {
  const size_t dim = row.query.size();
  const std::vector<double> distances =
      products.roundsKeysAndValues ? distancesFromMean(row.keys, dim) : std::vector<double>();
  const std::span<const double> keys = products.roundsKeysAndValues ? distances : row.keys;
  // Keys of about the same size share a step.
  const double ofKey = i8Rounding * largestFinite(distances);
  double heaviest = 0;
  for (size_t key = 0; key < row.dots.size(); ++key) {
    dots.push_back(
        dotError(products, row.query, keys.subspan(key * dim, dim), ofKey, row.dots[key]));
    heaviest = std::max(heaviest, row.weights[key] * std::abs(row.factorOf(key)));
  }
  if (products.v) {
    weightRounding = e4m3Rounding;
    weightUnderflow = heaviest * (e4m3Underflow + attn::narrowSumError);
  }
  if (products.roundsKeysAndValues) {
    valueRounding = e4m3Rounding;
    valueUnderflow = e4m3Underflow * largestFinite(row.values);
  }
}

} // namespace treadle::compiler
