#include "templates/attention/hopper/QuantizedBlock.h"

#include <bit>

namespace treadle::templates {
namespace {

/// 256 products of two i8 stay within a third of it.
constexpr float bias = 0x1.8p23;

/// The start is written beside a product with V, so S must have registers of its own.
bool isBiased(const Pipeline &pipeline) {
  return pipeline.operands.quantizesKeysAndValues && pipeline.problem.v.dim <= 128 &&
         (pipeline.schedule.consumers() == 2 || pipeline.schedule.slice < pipeline.schedule.keys);
}

} // namespace

Val QuantizedBlock::startOfDots(const Pipeline &pipeline) {
  if (!isBiased(pipeline))
    return {};
  return pipeline.b.splat(std::bit_cast<int>(bias), warpRows, pipeline.schedule.keys, fragment);
}

QuantizedBlock::QuantizedBlock(const Pipeline &pipeline, const Cursor &cursor,
                               const Scoring &scoring, bool mayStayEncoded)
    : b_(pipeline.b), isBiased_(isBiased(pipeline)),
      mayStayEncoded_(mayStayEncoded && scoring.shift()), steps_(pipeline.stepsOf(cursor)),
      valueStep_(stepAt(0)),
      encoding_{b_.f32(isBiased_ ? bias : 0), stepAt(QuantizedCopies::evenStepColumn)},
      decodes_(b_.boolean(true)) {
  // Beyond this, the rounding of the bias times it would let the heaviest weight saturate.
  constexpr double largestUnit = 0x1p-8;
  if (mayStayEncoded_)
    decodes_ = !scoring.isPlain(b_.boolean(false)) ||
               b_.any(encoding_.step == 0 || encoding_.step * scoring.unit() > largestUnit);
}

Val QuantizedBlock::stepAt(int column) const {
  const Val lastRow = b_.viewRows(steps_, steps_.shared().getRows() - 1, 1);
  return b_.element(b_.load(b_.viewColumns(lastRow, column, 1), columnPerLane));
}

Val QuantizedBlock::dotsOf(Val product) {
  Val S = isBiased_ ? bitcast(product, b_.f32Type()) : toF32(product);
  b_.when(decodes_, {S, encoding_.variables()}, [&] {
    std::vector<Val> ofKeys(steps_.shared().getRows() - 1);
    for (auto [row, steps] : llvm::enumerate(ofKeys))
      steps = b_.load(b_.viewRows(steps_, static_cast<int>(row), 1), fragment);
    S = (isBiased_ ? S - encoding_.zero : S) * b_.join(ofKeys);
    encoding_ = {b_.f32(0), b_.f32(1)};
  });
  return S;
}

} // namespace treadle::templates
