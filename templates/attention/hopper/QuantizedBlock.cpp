#include "templates/attention/hopper/QuantizedBlock.h"

namespace treadle::templates {

QuantizedBlock::QuantizedBlock(const Pipeline &pipeline, const Cursor &cursor,
                               const Scoring &scoring, bool mayKeepStep)
    : b_(pipeline.b), mayKeepStep_(mayKeepStep && scoring.shift()),
      steps_(pipeline.stepsOf(cursor)), valueStep_(stepAt(0)),
      keyStep_(stepAt(QuantizedCopies::evenStepColumn)), appliesSteps_(b_.boolean(true)) {
  // Uneven keys have 0 there. A unit that underflows would make NaN of a hidden key.
  constexpr double leastUnit = 0x1p-100;
  if (mayKeepStep_)
    appliesSteps_ = b_.any(keyStep_ * scoring.unit() < leastUnit);
}

Val QuantizedBlock::stepAt(int column) const {
  const Val lastRow = b_.viewRows(steps_, steps_.shared().getRows() - 1, 1);
  return b_.element(b_.load(b_.viewColumns(lastRow, column, 1), columnPerLane));
}

Val QuantizedBlock::applyKeySteps(Val dots) {
  b_.when(appliesSteps_, {dots, keyStep_}, [&] {
    std::vector<Val> ofKeys(steps_.shared().getRows() - 1);
    for (auto [row, steps] : llvm::enumerate(ofKeys))
      steps = b_.load(b_.viewRows(steps_, static_cast<int>(row), 1), fragment);
    dots = dots * b_.join(ofKeys);
    keyStep_ = b_.f32(1);
  });
  return dots;
}

} // namespace treadle::templates
