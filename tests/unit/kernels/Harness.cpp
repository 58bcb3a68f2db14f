#include "tests/unit/kernels/Harness.h"

#include "runtime/Runtime.h"
#include "runtime/simulator/Simulator.h"
#include "treadle/jit.h"

#include <fmt/ranges.h>

namespace treadle::test {
namespace {

/// Null if the simulator is used.
Gpu *gpu() {
  static Gpu *const found = []() -> Gpu * {
    // Never destroyed: the driver may be gone by the time that statics are.
    static auto *runtime = new Runtime(Settings::fromEnvironment());
    std::string reason = "TREADLE_BACKEND asks for it";
    try {
      if (runtime->settings().backend != Backend::Simulator) {
        Gpu &first = runtime->gpus().get(0);
        fmt::print(stderr, "Kernels run on the GPU: {}\n", first.info().name);
        return &first;
      }
    } catch (const Error &error) {
      if (runtime->settings().backend == Backend::Cuda)
        throw;
      reason = error.message();
    }
    fmt::print(stderr, "Kernels run in the simulator: {}\n", reason);
    return nullptr;
  }();
  return found;
}

const Jit &jit() {
  static const auto *shared = new Jit({.cacheDir = ""});
  return *shared;
}

std::string describe(const Problem &problem, const Platform &platform) {
  std::string sizes =
      problem.qLengths.empty()
          ? fmt::format("{} x {} x {}", problem.batch, problem.qLength, problem.kvLength)
          : fmt::format("{} x {}", problem.qLengths, problem.kvLengths);
  return fmt::format(
      "{}, {} SMs; {}, pages of {}, layout {}, gaps {}, logits {}, seed {}, values {}",
      platform.target, platform.sms, sizes, problem.pageSize, static_cast<int>(problem.layout),
      problem.gaps, static_cast<int>(problem.logits), problem.seed, problem.values);
}

} // namespace

int fromEnvironment(const char *name, int fallback) {
  const char *text = std::getenv(name);
  return text ? std::stoi(text) : fallback;
}

bool onGpu() { return gpu() != nullptr; }

std::vector<std::string> targets() {
  if (onGpu() && gpu()->info().capability != 90)
    return {"sm_80"};
  return {"sm_90a", "sm_80"};
}

Trial::Trial(Source text, const Problem &problem, Platform platform)
    : source(std::move(text)),
      spec(
          Spec::parse({source.text, source.file, source.name, source.constants, source.gradients})),
      inputs(*spec, problem), platform_(std::move(platform)),
      description_(fmt::format("{}{}\ngradients {}\n{}", source.text, source.schedule,
                               source.gradients, describe(problem, platform_))),
      device_(onGpu() ? std::shared_ptr<Device>(gpu(), [](Device *) {}) : makeSimulator({})) {}

void Trial::launch(std::span<const Argument> onDevice) const {
  CallOptions options{.workspace = platform_.workspace.data(),
                      .workspaceBytes = platform_.workspace.size(),
                      .backend = onGpu() ? Backend::Cuda : Backend::Simulator,
                      .target = platform_.target,
                      .simulatorSms = platform_.sms,
                      .simulatorSeed = platform_.seed};
  Result<Kernel> kernel = jit().compile(source);
  Status status = kernel ? kernel->call(onDevice, options) : kernel.error();
  if (!status)
    throw Error(status.error().kind(), status.error().message() + "\n" + description_);
}

Inputs Trial::run() const {
  DeviceInputs onDevice(inputs, *device_, onGpu() ? 0 : Tensor::host);
  launch(onDevice.arguments());
  Inputs after = inputs;
  onDevice.download(after);
  return after;
}

testing::AssertionResult Trial::matchesReference(const Inputs &after) const {
  VerifyReport report = compareWithReference(*spec, inputs, after);
  return testing::AssertionResult(report.passed()) << report.summary() << "\n" << description_;
}

void set(const Tensor &tensor, const std::vector<int64_t> &values) {
  size_t next = 0;
  fill(tensor, [&](const Index &) { return values[next++ % values.size()]; });
}

std::string bitsOf(const Tensor &tensor) {
  std::string bits;
  forEachElement(tensor, [&](const Index &, std::byte *address) {
    bits.append(reinterpret_cast<const char *>(address), sizeOf(tensor.dtype));
  });
  return bits;
}

} // namespace treadle::test
