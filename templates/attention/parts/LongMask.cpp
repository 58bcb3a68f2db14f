#include "templates/attention/parts/LongMask.h"

#include "templates/attention/parts/survey/MaskSurvey.h"

namespace treadle::templates {

bool hasLongMask(const AttentionProblem &problem) {
  constexpr int mostSteps = 64;
  return !problem.listsKeys() && stepsByKey(problem.op.getKeep()) > mostSteps;
}

bool takesMaskAsBits(const AttentionProblem &problem) {
  return problem.surveysMask() || hasLongMask(problem);
}

Val maskFromBits(KernelBuilder &b, const AttentionProblem &problem, Bindings bindings,
                 const std::map<attn::Coordinate, Val> &firsts, int rows, int columns) {
  if (problem.surveysMask())
    return b.unpackBits(MaskSurvey(b, problem).words(bindings, firsts, rows, columns), columns,
                        fragment);
  constexpr int step = fragment.lanes * fragment.run;
  const int count = columns / fragment.lanes;
  const Expression keep(b, problem.op.getKeep());
  // Each lane has a bit for each of its own scores, so this column differs between a row's lanes.
  Val bits = b.splat(count > 32 ? b.i64(0) : b.i32(0), rows, 1, fragment);
  b.forRange(0, b.i32(count), 1, bits, [&](Val bit) {
    const Val column =
        bit / fragment.run * step + b.lane() % fragment.lanes * fragment.run + bit % fragment.run;
    for (const auto &[which, first] : firsts)
      bindings.coordinates[which] = first + column;
    bits = bits | cast(keep.evaluate(bindings), bits.element()) << cast(bit, bits.element());
  });
  b.keepRolled();
  const Val column = b.columnIndices(0, columns, fragment);
  return b.map([&] {
    const Val bit = column / step * fragment.run + column % fragment.run;
    return (bits >> cast(bit, bits.element()) & 1) != 0;
  });
}

} // namespace treadle::templates
