#include "templates/attention/hopper_wide/HopperWide.h"

namespace treadle::templates {
namespace {

/// The producers, any wideners, the follower and the leader.
std::vector<Role> rolesOf(const AttentionProblem &problem) {
  if (widensAsItLoads(problem))
    return {{.registers = 40}, {.registers = 104}, {.registers = 160}, {}};
  return {{.registers = 72}, {.registers = 192}, {}};
}

} // namespace

WideSchedule HopperWide::choose(const Problem &problem) {
  Schedule s;
  s.chooseOrder(problem);
  for (s.pack = s.rows; problem.groupSize() % s.pack != 0;)
    --s.pack;
  s.keys = 64;
  while (Pipeline::sharedBytes(problem, s) > problem.target.sharedBytesPerBlock)
    s.keys -= 16;
  return s;
}

void HopperWide::check(const Problem &problem, const Schedule &s, Rules &rules) {
  rules.require(s.pack >= 1 && s.pack <= s.rows && problem.groupSize() % s.pack == 0,
                "pack must divide the query heads of a KV head, and be at most 64");
  rules.require(s.cacheMegabytes <= 1024, "cache_mb must be at most 1024");
  rules.require(s.keys <= 64, "keys must be at most 64");
  checkPipeline(problem, s, rules);
}

Axes HopperWide::candidates(const Problem & /*problem*/, const Schedule & /*s*/) {
  return {{"wide.keys=32", "wide.keys=48", "wide.keys=64"},
          {"wide.stages=2", "wide.stages=3", "wide.stages=4"}};
}

Description HopperWide::describe(const Problem &problem, const Schedule &s) {
  return describePipeline(problem, s);
}

void HopperWide::emit(const Problem &problem, const Schedule &s, Plan &plan) {
  emitPipeline(problem, s, plan, emitMaskLaunches(problem, plan), rolesOf(problem),
               [](const Pipeline &pipeline, std::vector<Role> &roles) {
                 if (widensAsItLoads(pipeline.problem))
                   addWideningLoaders(pipeline, roles);
                 addWideConsumers(pipeline, roles);
               });
}

} // namespace treadle::templates
