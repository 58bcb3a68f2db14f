#include "compiler/schedule/ScheduledTransform.h"

#include "compiler/schedule/ScheduleText.h"
#include "runtime/Fail.h"

namespace treadle {

ScheduledTransform::ScheduledTransform(attn::TransformOp op, bool aligned, std::string_view changes)
    : op_(op), aligned_(aligned) {
  constexpr int mostElements = 256;
  constexpr int mostWarps = 31;
  constexpr int mostBlocks = 16;
  applyChanges(schedule_, changes);
  const auto within = [](int value, int most) { return value >= 1 && value <= most; };
  if (!within(schedule_.elements, mostElements) || !within(schedule_.warps, mostWarps) ||
      !within(schedule_.blocksPerSm, mostBlocks))
    fail(ErrorKind::Unsupported,
         "cannot follow the schedule '{}': it needs 1 to {} elements, 1 to {} warps and 1 to {} "
         "blocks",
         toText(schedule_), mostElements, mostWarps, mostBlocks);
}

ScheduleReport ScheduledTransform::report() const {
  return {.schedule = toText(schedule_), .notes = slowPathsOf(op_, aligned_)};
}

std::vector<std::string> ScheduledTransform::candidates() const {
  std::vector<std::string> changes;
  for (const int elements : {16, 32, 64})
    for (const int warps : {4, 8, 16})
      if (elements != schedule_.elements || warps != schedule_.warps)
        changes.push_back(fmt::format("transform.elements={} transform.warps={}", elements, warps));
  return changes;
}

} // namespace treadle
