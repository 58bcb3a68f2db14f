// The sweeps of a backward pass by cp.async and mma.sync, for every target. A warp has 16 rows.
#pragma once

#include "templates/attention/parts/backward/Sweep.h"

namespace treadle::templates {

struct PortableBackward {
  using Problem = BackwardProblem;
  using Schedule = BackwardSchedule;
  static constexpr std::string_view name = "portable_backward";
  static constexpr Field<Schedule> fields[] = {
      {"dq.rows", &Schedule::dqRows},       {"dq.columns", &Schedule::dqColumns},
      {"dk.rows", &Schedule::dkRows},       {"dk.columns", &Schedule::dkColumns},
      {"dv.columns", &Schedule::dvColumns}, {"cache_mb", &Schedule::cacheMegabytes},
      {"fuse_dq", &Schedule::fuseDQ},
  };

  static bool applies(const Problem &problem) { return !problem.target.isHopper; }
  static Schedule choose(const Problem &problem);
  static void check(const Problem &problem, const Schedule &s, Rules &rules);
  static Axes candidates(const Problem &problem, const Schedule &s);
  static Description describe(const Problem &problem, const Schedule &s);
  static void emit(const Problem &problem, const Schedule &s, Plan &plan);
};

} // namespace treadle::templates
