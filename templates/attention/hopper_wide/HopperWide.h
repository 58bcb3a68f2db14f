// Heads above dim 256, as in MLA. The sums of 64 rows fill the registers of two warpgroups, which
// share V's channels. The producers are those of Hopper's prefill.
#pragma once

#include "templates/attention/parts/pipeline/Pipeline.h"

namespace treadle::templates {

struct WideSchedule : HopperSchedule {
  WideSchedule() {
    rows = 64;
    queryBuffers = 1;
    pingPong = overlapTiles = false;
  }
};

struct HopperWide {
  using Problem = AttentionProblem;
  using Schedule = WideSchedule;
  static constexpr std::string_view name = "hopper_wide";
  static constexpr Field<Schedule> fields[] = {
      {"wide.keys", &Schedule::keys},
      {"wide.stages", &Schedule::stages},
      {"wide.slack", &Schedule::slack},
      {"wide.pack", &Schedule::pack},
      {"wide.cache_mb", &Schedule::cacheMegabytes},
      {"free_sms", &Schedule::freeSms},
      {"split_blocks", &Schedule::splitBlocks},
  };

  static bool applies(const Problem &problem) { return problem.hasPrefill() && problem.isWide(); }
  static Schedule choose(const Problem &problem);
  static void check(const Problem &problem, const Schedule &s, Rules &rules);
  static Axes candidates(const Problem &problem, const Schedule &s);
  static Description describe(const Problem &problem, const Schedule &s);
  static void emit(const Problem &problem, const Schedule &s, Plan &plan);
};

/// Gives the last two roles their bodies.
void addWideConsumers(const Pipeline &pipeline, std::vector<Role> &roles);
/// In place of the pipeline's loaders: the second role, and two warps of the first.
void addWideningLoaders(const Pipeline &pipeline, std::vector<Role> &roles);

} // namespace treadle::templates
