#include "compiler/jit/Tune.h"

#include "compiler/jit/TuningRecord.h"
#include "runtime/Fail.h"
#include "runtime/Runtime.h"

namespace treadle {
namespace {

/// A smaller gain over the built-in schedule is as likely to be noise.
constexpr double winningRatio = 0.99;

Timing timeSchedule(const SpecKernel &kernel, const TuningGround &ground,
                    const std::string &schedule) {
  Timing timing{.schedule = schedule};
  try {
    const Measurement measured =
        ground.measure(kernel.withSchedule(schedule)->callable(ground.traits));
    if (!measured.check.passed())
      fail(ErrorKind::Internal, "the kernel's output is wrong: {}", measured.check.summary());
    timing.microseconds = measured.median;
  } catch (const Error &error) {
    // After a fault on the device nothing else can run.
    if (schedule.empty() || error.kind() == ErrorKind::Device)
      throw;
    timing.failure = error.message();
  }
  return timing;
}

} // namespace

Tuning searchSchedules(const SpecKernel &kernel, const TuningGround &ground,
                       const TuningProgress &progress) {
  const std::string &directory = kernel.context().tuningDirectory;
  if (directory.empty())
    fail(ErrorKind::Argument, "tuning needs a cache folder for its record: set TREADLE_CACHE_DIR");
  CompileRequest request{.target = ground.target, .traits = ground.traits};
  std::vector<std::string> schedules = scheduleCandidates(kernel.spec(), request);
  std::erase(schedules, "");
  schedules.insert(schedules.begin(), "");

  Tuning tuning;
  for (const std::string &schedule : schedules) {
    const Timing &timing = tuning.candidates.emplace_back(timeSchedule(kernel, ground, schedule));
    const double toBeat =
        std::min(tuning.best.microseconds, winningRatio * tuning.candidates.front().microseconds);
    if (schedule.empty() || (timing.failure.empty() && timing.microseconds < toBeat))
      tuning.best = timing;
    if (progress && !progress(tuning.candidates.size(), schedules.size(), timing))
      return tuning;
  }
  request.schedule = tuning.best.schedule;
  tuning.record =
      storeTuningRecord(directory, kernel.spec(), request, ground.device, tuning.best.microseconds);
  return tuning;
}

Tuning tuneOnGpu(SpecKernel &kernel, const Problem &problem, int ordinal, std::string target,
                 const TuningProgress &progress) {
  Runtime &runtime = *kernel.context().runtime;
  Gpu &gpu = runtime.gpus().get(ordinal);
  if (target.empty())
    target = runtime.settings().target.empty() ? gpu.target() : runtime.settings().target;
  const Inputs inputs(kernel.spec(), problem);
  const Bench bench(kernel.spec(), inputs, gpu, ordinal, target);
  return searchSchedules(kernel,
                         {gpu.info().name, target, traitsOf(kernel.callable(), inputs.arguments()),
                          [&](const Kernel &candidate) { return bench.measure(candidate); }},
                         progress);
}

} // namespace treadle
