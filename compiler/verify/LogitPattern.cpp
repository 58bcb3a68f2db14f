#include "compiler/verify/LogitPattern.h"

#include "compiler/verify/Elements.h"
#include "compiler/verify/MakeInputs.h"
#include "dialect/attn/Precision.h"
#include "dialect/attn/Queries.h"

#include <cmath>
#include <numbers>
#include <numeric>

namespace treadle::compiler {
namespace {

using attn::Coordinate;

/// They pass, in order: the range of f32's exp; the offsets that kernels fold into an fma; the
/// range of f16 weights; and the slack before sums are rescaled.
constexpr double heights[] = {200, 2000, 40, 12};
constexpr int64_t peakSpacing = 97, firstPeak = 11;
constexpr int64_t mostHeadsProbed = 128;

/// Evaluates the score for a few pairs: the last query, with its first and last key, in each head.
class ScoreProbe {
public:
  /// `region` is `score` or `weights`.
  ScoreProbe(attn::AttentionOp kernel, mlir::Region &region, const Inputs &inputs)
      : kernel_(kernel), inputs_(inputs), reals_(realsOf(region)),
        program_(reals_, inputs.byName()) {}

  /// The most that a dot product of this size, and not 0, moves a logit.
  double change(double dot) {
    double most = 0;
    run(dot, [&](size_t value, double atZero, double moved) {
      if (value == 0 && std::isfinite(moved - atZero))
        most = std::max(most, std::abs(moved - atZero));
    });
    return most;
  }

  /// Whether a step of the score comes near the end of f32, or leaves its function's domain.
  bool overflows(double dot) {
    constexpr double largest = 0x1p64;
    bool found = false;
    run(dot, [&](size_t, double atZero, double moved) {
      found |= std::abs(atZero) <= largest && !(std::abs(moved) <= largest);
    });
    return found;
  }

private:
  /// The logit, and then each real that arithmetic gives on the way.
  static llvm::SmallVector<mlir::Value> realsOf(mlir::Region &score) {
    llvm::SmallVector<mlir::Value> reals{resultOf(score)};
    for (mlir::Operation &op : score.front().without_terminator())
      if (op.getResult(0).getType().isF32())
        reals.push_back(op.getResult(0));
    return reals;
  }

  void run(double dot, llvm::function_ref<void(size_t, double, double)> visit) {
    if (inputs_.requests().empty())
      return;
    const RequestSpan &request = inputs_.requests().front();
    program_.setProducts(std::array{0.0, dot, -dot});
    for (int64_t head = 0; head < std::min(kernel_.getQ().getCount(), mostHeadsProbed); ++head)
      for (const int64_t key : {int64_t{0}, request.kvLength - 1}) {
        setRow(program_, kernel_, inputs_, {0, request.qLength - 1, head});
        program_.set(Coordinate::KPos, key);
        program_.run();
        for (size_t value = 0; value < reals_.size(); ++value)
          for (const size_t lane : {1, 2})
            visit(value, program_.real(value, 0), program_.real(value, lane));
      }
  }

  attn::AttentionOp kernel_;
  const Inputs &inputs_;
  llvm::SmallVector<mlir::Value> reals_;
  ScalarProgram program_;
};

double positiveOr(double value, double otherwise) {
  return std::isfinite(value) && value > 0 ? value : otherwise;
}

/// How much longer the `query` clause makes a row of ones.
double queryGain(attn::AttentionOp kernel, const Inputs &inputs) {
  if (kernel.getQuery().empty() || inputs.requests().empty())
    return 1;
  const int64_t dim = kernel.getQ().getDim();
  ScalarProgram query(kernel.getQuery(), inputs.byName());
  setRow(query, kernel, inputs, {});
  query.setStoredRow(std::vector<double>(dim, 1));
  query.sweep(Coordinate::Channel, dim);
  query.run();
  double squares = 0;
  for (int64_t channel = 0; channel < dim; ++channel)
    squares += query.real(0, channel) * query.real(0, channel);
  return positiveOr(std::sqrt(squares / static_cast<double>(dim)), 1);
}

} // namespace

LogitPattern::LogitPattern(attn::AttentionOp kernel, const Problem &problem, const Inputs &inputs)
    : requests_(inputs.requests()), isMixed_(problem.logits == Logits::Mixed), seed_(problem.seed),
      gain_(queryGain(kernel, inputs)) {
  const DType qType = inputs.tensor("q").dtype, kType = inputs.tensor("k").dtype;
  const int64_t dim = kernel.getQ().getDim();
  const double root = std::sqrt(static_cast<double>(dim));
  ScoreProbe probe(kernel, kernel.getScore(), inputs);
  std::optional<ScoreProbe> ofWeights;
  if (!kernel.getWeights().empty())
    ofWeights.emplace(kernel, kernel.getWeights(), inputs);
  slope_ = gain_ * positiveOr(probe.change(root) / root, 1 / root);
  noise_ = slope_ * root * headDeviation(qType, true) * headDeviation(kType, true);
  if (problem.logits == Logits::Normal || problem.values.contains("q") ||
      problem.values.contains("k"))
    return;
  // Integers must stay apart from 0, and from the ends of their type.
  queryFactor_ = std::clamp(1 / noise_, isFloat(qType) ? 0x1p-8 : 0.25, 16.0);
  noise_ *= queryFactor_;

  if (isMixed_)
    shapes_ = {Logits::Peaked, Logits::Rising, Logits::Falling, Logits::Negative};
  else if (problem.logits != Logits::Mild)
    shapes_ = {problem.logits};
  shapes_.resize(std::min<size_t>(shapes_.size(), dim));

  greatestHeight_ = std::ranges::max(heights);
  const auto isWild = [&](double height) {
    const double dot = gain_ * height / slope_;
    // Weights and their gradients must stay within f16.
    const double heaviest = attn::operandTypeOf(kernel).isBF16() ? INFINITY : 0x1p8;
    return probe.overflows(dot) || probe.change(dot) > 4 * height ||
           (ofWeights && (ofWeights->overflows(dot) || ofWeights->change(dot) > heaviest));
  };
  while (greatestHeight_ > 1 && isWild(greatestHeight_))
    greatestHeight_ /= 2;

  // Within f16, whatever a kernel converts them to.
  const bool holdsNibbles = !isFloat(kType) && attn::isNibble(kernel.getK().getElement());
  const double mostQ = std::min(maxValue(qType), 1024.0);
  const double mostK = std::min(maxValue(kType), holdsNibbles ? 7.0 : 1024.0);
  const double product = greatestHeight_ / slope_;
  const int64_t widest = std::max<int64_t>(dim / (std::ssize(shapes_) + 1), 1);
  const double width =
      std::clamp(std::ceil(product / (mostQ * mostK)), 1.0, static_cast<double>(widest));
  width_ = static_cast<int64_t>(width);
  keyAmplitude_ = std::clamp(std::sqrt(product / width * mostK / mostQ), 1.0, mostK);
  greatestHeight_ = std::min(greatestHeight_, slope_ * width * mostQ * keyAmplitude_);
}

size_t LogitPattern::shapeOf(RowIndex at) const {
  return isMixed_ ? (at.row + at.head + 2 * at.request) % (shapes_.size() + 1) : 0;
}

double LogitPattern::amplitudeOf(RowIndex at) const {
  double height = heights[(at.row + at.head + 2 * at.request) % std::size(heights)];
  // One row of the greatest height keeps its whole warp from hopeful weights.
  if (at.row < requests_[at.request].qLength / 2)
    height = std::min(height, heights[0]);
  return std::min(height, greatestHeight_) / (slope_ * static_cast<double>(width_) * keyAmplitude_);
}

double LogitPattern::levelOf(Logits shape, int64_t key, int64_t length) const {
  const double along = static_cast<double>(key) / std::max(static_cast<double>(length - 1), 1.0);
  if (shape != Logits::Peaked)
    return shape == Logits::Rising ? along - 1 : shape == Logits::Falling ? -along : -1;
  if (key % peakSpacing != std::min(firstPeak, length - 1))
    return 0;
  // Steps of the golden ratio spread the peaks' heights evenly, in no order.
  const int64_t peak = key / peakSpacing + static_cast<int64_t>(seed_ % 1024);
  return 1 - std::fmod(0.5 + static_cast<double>(peak) * std::numbers::phi, 1) * 0.9;
}

void LogitPattern::shapeQueries(const Tensor &queries, int64_t request) const {
  fill(queries, [&](const Index &at) {
    const RowIndex row{request, at[0], at[1]};
    const auto shape = static_cast<size_t>((queries.shape[2] - 1 - at[2]) / width_);
    if (shape >= shapes_.size())
      return elementAt(queries, at) * queryFactor_;
    return shape == shapeOf(row) ? amplitudeOf(row) : 0;
  });
}

void LogitPattern::shapeKeys(const Tensor &keys, int64_t first, int64_t length) const {
  int64_t channel = keys.shape[2];
  for (const Logits shape : shapes_)
    fill(narrow(keys, 2, channel -= width_, width_),
         [&](const Index &at) { return keyAmplitude_ * levelOf(shape, first + at[0], length); });
}

void LogitPattern::dotsOf(RowIndex at, std::span<double> dots) const {
  const size_t shape = shapeOf(at);
  if (shape >= shapes_.size())
    return (void)std::ranges::fill(dots, 0);
  const double height = gain_ * static_cast<double>(width_) * keyAmplitude_ * amplitudeOf(at);
  for (int64_t key = 0; key < std::ssize(dots); ++key)
    dots[key] = height * levelOf(shapes_[shape], key, std::ssize(dots));
}

} // namespace treadle::compiler
