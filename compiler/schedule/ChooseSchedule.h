// The built-in schedule: a pure function of the spec, its traits and the target.
#pragma once

#include "compiler/Spec.h"
#include "templates/Target.h"
#include "templates/attention/Problem.h"
#include "templates/attention/Schedule.h"

namespace treadle {

struct ScheduleChoice {
  AttentionSchedule schedule;
  /// Why a slow path was taken, a sentence each.
  std::vector<std::string> notes;
};

ScheduleChoice chooseSchedule(const AttentionProblem &problem, ShapeClass shapeClass,
                              const Target &target);

/// Why the templates cannot follow this schedule, or an empty string.
std::string faultOf(const AttentionSchedule &schedule, const AttentionProblem &problem,
                    const Target &target);

/// Changes to the schedule's first launch that are valid and worth timing, as text.
std::vector<std::string> candidatesAround(const AttentionSchedule &schedule,
                                          const AttentionProblem &problem, const Target &target);

} // namespace treadle
