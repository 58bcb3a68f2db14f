#include "compiler/jit/Bench.h"
#include "runtime/Fail.h"
#include "runtime/Runtime.h"
#include "runtime/simulator/Simulator.h"
#include "tools/treadle/Commands.h"

namespace treadle::cli {
namespace {

/// The GPU to run on, or null for the simulator. Says which it is.
Gpu *chooseGpu(const Job &job) {
  const Options &options = job.options();
  std::optional<Backend> backend = options.backend;
  if (!backend && job.runtime().settings().backend != Backend::Reference)
    backend = job.runtime().settings().backend;
  if (backend != Backend::Simulator) {
    Result<Gpu *> gpu = guarded([&] { return &job.runtime().gpus().get(options.device); });
    if (gpu || backend || options.device != 0) {
      printLine("Running on {}.", gpu.value()->info().name);
      return *gpu;
    }
    printLine("No GPU can be used: {}", gpu.error().message());
  }
  printLine("Running in the simulator.");
  return nullptr;
}

/// With no size named, a call in each shape class. The lengths end inside a tile.
std::vector<Problem> problemsFor(const Job &job, const SpecKernel &kernel, bool simulated) {
  const Size longest = simulated ? Size{1, 150, 200} : Size{2, 700, 900};
  if (job.sized() || !isAttention(kernel))
    return {job.problem(longest)};
  return {job.problem(longest), job.problem({2, 16, longest.kvLength}),
          job.problem({2, 1, 2 * longest.kvLength})};
}

} // namespace

bool verifyCommand(const Job &job) {
  const Options &options = job.options();
  Gpu *gpu = chooseGpu(job);
  // Only for its memory, which is the host's: the kernel makes the simulator that it runs in.
  const std::unique_ptr<Device> host = gpu ? nullptr : makeSimulator({});
  Device &device = gpu ? *gpu : *host;

  bool passed = true;
  for (const std::string &target : gpu ? job.targets(gpu->target()) : job.targets()) {
    const CallOptions call{.backend = gpu ? Backend::Cuda : Backend::Simulator,
                           .target = target,
                           .simulatorSms = options.simulatorSms,
                           .simulatorSeed = options.problem.seed};
    for (const auto &kernel : job.kernels()) {
      const Launcher launch = launcherOf(kernel->callable(job.pinnedTraits(*kernel)), call);
      for (const Problem &problem : problemsFor(job, *kernel, !gpu)) {
        const VerifyReport report = verify(kernel->spec(), Inputs(kernel->spec(), problem), device,
                                           gpu ? options.device : Tensor::host, launch);
        printLine("{} {} on {}, {}: {}", report.passed() ? "PASS" : "FAIL",
                  kernel->interface().name, target, describeSize(*kernel, problem),
                  report.summary());
        passed &= report.passed();
      }
    }
  }
  return passed;
}

} // namespace treadle::cli
