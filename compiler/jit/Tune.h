// Searches the schedules of one kernel for the fastest.
#pragma once

#include "compiler/jit/Bench.h"
#include "compiler/jit/SpecKernel.h"
#include "treadle/jit.h"

namespace treadle {

/// Where the candidates run.
struct TuningGround {
  std::string device;
  std::string target;
  TraitValues traits;
  std::function<Measurement(const Kernel &)> measure;
  /// Compiles a candidate ahead of `measure`. Called from several threads at once.
  std::function<void(const Kernel &)> prepare = [](const Kernel &) {};
};

using TuningProgress = decltype(TuneOptions::progress);

/// Measures the built-in schedule and each candidate, and records the winner. Throws an Error.
Tuning searchSchedules(const SpecKernel &kernel, const TuningGround &ground,
                       const TuningProgress &progress);

/// The same, for `problem` on a GPU. An empty `target` stands for the default one.
Tuning tuneOnGpu(SpecKernel &kernel, const Problem &problem, int ordinal, std::string target,
                 const TuningProgress &progress);

} // namespace treadle
