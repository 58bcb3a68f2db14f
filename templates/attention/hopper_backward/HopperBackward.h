// The sweeps of a backward pass by TMA and wgmma. Each is a persistent kernel with specialised
// warps:
//
//   scheduler warp --orders--> two warps that load blocks --blocks--> consumer warpgroups
//                          \-> a warp that loads tiles ----tiles---->
#pragma once

#include "templates/attention/parts/backward/Sweep.h"

namespace treadle::templates {

struct HopperBackwardSchedule : BackwardSchedule {
  /// Warpgroups take turns at the tensor cores. That loses 6% with narrow heads.
  bool pingPong = false;
  /// SMs that get no block, and so can run a transfer beside the kernel.
  int freeSms = 0;
};

struct HopperBackward {
  using Problem = BackwardProblem;
  using Schedule = HopperBackwardSchedule;
  static constexpr std::string_view name = "hopper_backward";
  static constexpr Field<Schedule> fields[] = {
      {"dq.rows", &Schedule::dqRows},       {"dq.columns", &Schedule::dqColumns},
      {"dq.stages", &Schedule::dqStages},   {"dq.buffers", &Schedule::dqBuffers},
      {"dk.rows", &Schedule::dkRows},       {"dk.columns", &Schedule::dkColumns},
      {"dk.stages", &Schedule::dkStages},   {"dk.buffers", &Schedule::dkBuffers},
      {"dv.columns", &Schedule::dvColumns}, {"cache_mb", &Schedule::cacheMegabytes},
      {"ping_pong", &Schedule::pingPong},   {"fuse_dq", &Schedule::fuseDQ},
      {"free_sms", &Schedule::freeSms},
  };

  static bool applies(const Problem &problem) { return problem.target.isHopper; }
  static Schedule choose(const Problem &problem);
  static void check(const Problem &problem, const Schedule &s, Rules &rules);
  static Axes candidates(const Problem &problem, const Schedule &s);
  static Description describe(const Problem &problem, const Schedule &s);
  static void emit(const Problem &problem, const Schedule &s, Plan &plan);
};

} // namespace treadle::templates
