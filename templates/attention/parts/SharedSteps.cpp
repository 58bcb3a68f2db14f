#include "templates/attention/parts/SharedSteps.h"

namespace treadle::templates {

SharedSteps::SharedSteps(KernelBuilder &b, const Team &team, const AttentionProblem &problem,
                         const WarpTiling &schedule)
    : b_(b), problem_(problem),
      keyGroups_(problem.kCache.steps && !problem.computesK ? problem.kCache.groups() : 0),
      valueGroups_(problem.vCache.steps && !problem.computesV && !problem.valuesInKeys()
                       ? problem.vCache.groups()
                       : 0),
      keyWarps_(schedule.keyWarps) {
  if (!empty())
    buffer_ = team.alloc(b.f32Type(),
                         roundUp(schedule.stages * (keyGroups_ + valueGroups_) * keyWarps_, 8),
                         schedule.keys / keyWarps_);
}

Val SharedSteps::rowOf(Val group, Val slot, Val keyWarp) const {
  return b_.viewRows(buffer_, (slot * (keyGroups_ + valueGroups_) + group) * keyWarps_ + keyWarp,
                     1);
}

void SharedSteps::copy(Val outer, Val row, Val head, Val valid, Val slot, Val keyWarp) const {
  for (int group = 0; group < keyGroups_ + valueGroups_; ++group) {
    const bool isOfKeys = group < keyGroups_;
    const CacheTensors &cache = isOfKeys ? problem_.kCache : problem_.vCache;
    b_.copyWords(
        cache.stepAddress(b_, outer, row, head, b_.i32(isOfKeys ? group : group - keyGroups_)),
        valid, rowOf(group, slot, keyWarp));
  }
}

Val SharedSteps::ofKeys(Val group, Val slot, Val keyWarp) const {
  return b_.load(rowOf(group, slot, keyWarp), fragment);
}

Val SharedSteps::ofValues(Val group, Val slot, Val keyWarp) const {
  return ofKeys(problem_.valuesInKeys() ? group : group + b_.i32(keyGroups_), slot, keyWarp);
}

} // namespace treadle::templates
