#include "compiler/jit/Bench.h"
#include "compiler/verify/Checks.h"
#include "runtime/Fail.h"
#include "runtime/Runtime.h"
#include "runtime/simulator/Simulator.h"
#include "tools/treadle/Commands.h"

namespace treadle::cli {
namespace {

/// The GPU to run on, or null for the simulator. Says which it is.
runtime::Gpu *chooseGpu(const Job &job) {
  const Options &options = job.options();
  std::optional<Backend> backend = options.backend;
  if (!backend && job.runtime().settings().backend != Backend::Reference)
    backend = job.runtime().settings().backend;
  if (backend != Backend::Simulator) {
    Result<runtime::Gpu *> gpu = guarded([&] { return &job.runtime().gpus().get(options.device); });
    if (gpu || backend || options.device != 0) {
      printLine("Running on {}.", gpu.value()->info().name);
      return *gpu;
    }
    printLine("No GPU can be used: {}", gpu.error().message());
  }
  printLine("Running in the simulator.");
  return nullptr;
}

/// Unless a size or a shape class is named, the calls grow from one of each class. Its lengths end
/// inside a tile.
compiler::CheckPlan planFor(const Job &job, const compiler::SpecKernel &kernel, bool simulated) {
  const Size longest = simulated ? Size{1, 150, 200} : Size{2, 700, 900};
  std::vector<compiler::Problem> usual{job.problem(longest)};
  if (job.sized())
    return compiler::planChecks(kernel.spec(), usual, std::nullopt);
  if (job.pinnedTraits(kernel).empty() && hasTrait(kernel, trait::shapeClass))
    usual.insert(usual.end(), {job.problem({2, 16, longest.kvLength}),
                               job.problem({2, 1, 2 * longest.kvLength})});
  return compiler::planChecks(kernel.spec(), usual,
                              simulated ? compiler::simulatorBudget : compiler::gpuBudget);
}

/// Calls this small would not quantize, and so would leave the 8-bit kernels unchecked.
std::shared_ptr<compiler::SpecKernel>
alwaysInEightBits(const Job &job, const std::shared_ptr<compiler::SpecKernel> &kernel,
                  const std::string &target) {
  const std::string &asked = job.options().schedule;
  if (asked.find("eight_bits") != std::string::npos)
    return kernel;
  const ScheduleReport usual = describeSchedule(kernel->spec(), {.target = target});
  if (usual.schedule.find("eight_bits=1") == std::string::npos)
    return kernel;
  printLine("Checking {} with eight_bits=2, so that small calls multiply in 8 bits too.",
            kernel->interface().name);
  return kernel->withSchedule(asked + " eight_bits=2");
}

} // namespace

bool verifyCommand(const Job &job) {
  const Options &options = job.options();
  runtime::Gpu *gpu = chooseGpu(job);
  // Only for its memory, which is the host's: the kernel makes the simulator that it runs in.
  const std::unique_ptr<runtime::Device> host = gpu ? nullptr : runtime::makeSimulator({});
  runtime::Device &device = gpu ? *gpu : *host;

  std::map<const compiler::SpecKernel *, compiler::CheckPlan> plans;
  bool passed = true;
  for (const std::string &target : gpu ? job.targets(gpu->target()) : job.targets()) {
    const CallOptions call{.backend = gpu ? Backend::Cuda : Backend::Simulator,
                           .target = target,
                           .simulatorSms = options.simulatorSms,
                           .simulatorSeed = options.problem.seed};
    for (const auto &kernel : job.kernels()) {
      const Spec &spec = kernel->spec();
      const compiler::Launcher launch = compiler::launcherOf(
          alwaysInEightBits(job, kernel, target)->callable(job.pinnedTraits(*kernel)), call);
      if (!plans.contains(kernel.get()))
        plans[kernel.get()] = planFor(job, *kernel, !gpu);
      const compiler::CheckPlan &plan = plans[kernel.get()];
      for (const compiler::Problem &problem : plan.calls) {
        const compiler::VerifyReport report =
            compiler::verify(spec, compiler::Inputs(spec, problem), device,
                             gpu ? options.device : Tensor::host, launch);
        printLine("{} {} on {}, {}: {}", report.passed() ? "PASS" : "FAIL", spec.interface().name,
                  target, compiler::describeCall(spec, problem, options.problem), report.summary());
        passed &= report.passed();
      }
      for (const std::string &gap : plan.gaps)
        printLine("UNCHECKED {} on {}: {}", spec.interface().name, target, gap);
      if (!plan.gaps.empty())
        printLine("hint: {}", job.sized() ? "name no size, and calls are chosen for each condition"
                                          : "if it can matter, name a call in which it does, with "
                                            "--batch, --q-len, --kv-len or --arg");
    }
  }
  return passed;
}

} // namespace treadle::cli
