#include "compiler/schedule/ChooseSchedule.h"
#include "compiler/schedule/ScheduleText.h"
#include "templates/attention/StagedTables.h"

#include <set>

namespace treadle {
namespace {

/// Each axis lists alternatives. A candidate takes one from each.
using Axes = std::vector<std::vector<std::string>>;

Axes axesOf(const AttentionSchedule &schedule, const AttentionProblem &problem) {
  if (schedule.hopper)
    return {{"rows=128", "rows=192", "rows=128 q_in_registers=1 q_buffers=1 overlap_tiles=1"},
            {"keys=64", "keys=80", "keys=96", "keys=128", "keys=160", "keys=176", "keys=192"},
            {"", "stages=3", "ping_pong=0", "pack=1", "slack=0", "cluster=2",
             schedule.hopper->hopeful ? "hopeful=0" : "hopeful=1", "q_buffers=1 overlap_tiles=0"},
            {"stage_tables=0", readsByKey(problem).empty() ? "stage_tables=0" : "stage_tables=1"}};
  if (schedule.portable)
    return {{"rows=64 row_warps=4", "rows=128 row_warps=4", "rows=128 row_warps=8"},
            {"keys=32", "keys=64", "keys=128"},
            {"stages=2", "stages=3"},
            {"blocks_per_sm=1", "blocks_per_sm=2"}};
  return {{"decode.keys=64", "decode.keys=128"},
          {"decode.stages=2", "decode.stages=3", "decode.stages=4"},
          {"decode.teams=1", "decode.teams=2", "decode.teams=1 decode.blocks_per_sm=3"},
          {"decode.least_span=2", "decode.least_span=8"}};
}

} // namespace

std::vector<std::string> candidatesAround(const AttentionSchedule &schedule,
                                          const AttentionProblem &problem, const Target &target) {
  std::vector<std::string> candidates{""};
  for (const auto &axis : axesOf(schedule, problem)) {
    std::vector<std::string> longer;
    for (const std::string &start : candidates)
      for (const std::string &choice : axis)
        longer.emplace_back(start)
            .append(start.empty() || choice.empty() ? "" : " ")
            .append(choice);
    candidates = std::move(longer);
  }
  std::set<std::string> seen{toText(schedule)};
  std::erase_if(candidates, [&](const std::string &changes) {
    AttentionSchedule changed = schedule;
    applyChanges(changed, changes);
    return !faultOf(changed, problem, target).empty() || !seen.insert(toText(changed)).second;
  });
  return candidates;
}

} // namespace treadle
