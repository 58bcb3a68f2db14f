// Host time of a warm Kernel::call beside a bare cuLaunchKernel of the same empty kernel, which has
// attention's interface, three rank-5 tensor maps and 40 scalar parameters. Needs a Hopper GPU.
#include "runtime/Fail.h"
#include "runtime/Runtime.h"
#include "runtime/cuda/CudaGpu.h"

#include <algorithm>
#include <chrono>

namespace {

using namespace treadle;
using Type = LaunchArgument::Type;

constexpr std::array<std::string_view, 4> rowTensors{"q", "k", "v", "out"};
constexpr int64_t heads = 8;
constexpr int64_t dim = 128;

Interface makeInterface() {
  Interface interface{.name = "empty"};
  Formula aligned = "1";
  for (const std::string_view name : rowTensors) {
    interface.parameters.push_back({.name = std::string(name),
                                    .isTensor = true,
                                    .dtypes = {DType::BF16},
                                    .shape = {"q.shape[0]", "", "8", "128"},
                                    .written = name == "out"});
    aligned += fmt::format(" && {0}.stride[3] == 2 && {0}.address % 16 == 0", name);
    for (int axis = 0; axis < 3; ++axis) {
      aligned += fmt::format(" && {0}.stride[{1}] % 16 == 0 && {0}.stride[{1}] >= 0", name, axis);
      interface.checks.push_back({fmt::format("{}.shape[{}] < 2147482624", name, axis), "too big"});
    }
  }
  for (const char *name : {"lse", "q_lens", "kv_lens"})
    interface.parameters.push_back(
        {.name = name, .isTensor = true, .dtypes = {DType::I32}, .shape = {""}, .optional = true});
  interface.parameters.push_back({.name = "scale", .dtypes = {DType::F32}, .fallback = 1.0});
  interface.traits = {{"aligned", aligned},
                      {"shape_class", "q.shape[1] <= 4 ? 2 : q.shape[1] <= 16 ? 1 : 0"}};
  return interface;
}

Launch makeLaunch() {
  Launch launch{.entry = "empty", .blocks = "min($sms, cdiv(q.shape[1], 128))", .threads = 32};
  for (const std::string_view name : rowTensors) {
    const auto of = [&](const char *formula) { return fmt::format(fmt::runtime(formula), name); };
    if (name != "out")
      launch.arguments.push_back(
          {Type::TensorMap,
           "",
           {2,
            of("{}.address"),
            {"64", of("{}.shape[1]"), "2", "8", of("{}.shape[0]")},
            {of("{}.stride[1]"), "128", of("{}.stride[2]"), of("{}.stride[0]")},
            {64, 128, 1, 1, 1}}});
    for (const char *formula : {"{}.address", "{}.stride[0]", "{}.stride[1]", "{}.stride[2]"})
      launch.arguments.push_back({Type::I64, of(formula)});
    for (const char *formula : {"{}.shape[0]", "{}.shape[1]", "cdiv({}.shape[1], 128)",
                                "max(1, $sms / {}.shape[0])", "{0}.shape[0] * {0}.shape[2]"})
      launch.arguments.push_back({Type::I32, of(formula)});
  }
  for (const char *formula : {"$workspace", "$counters", "lse.address"})
    launch.arguments.push_back({Type::I64, formula});
  launch.arguments.push_back({Type::F32, "scale"});
  return launch;
}

class EmptyKernel final : public KernelSource {
public:
  EmptyKernel() {
    variant_.plan = {{makeLaunch()}, "$sms * 1024", "16"};
    std::string parameters;
    for (const LaunchArgument &argument : variant_.plan.launches.front().arguments) {
      const std::string name = fmt::format("p{}", parameters.size());
      parameters += parameters.empty() ? ".param " : ", .param ";
      if (argument.type == Type::TensorMap)
        parameters += ".align 64 .b8 " + name + "[128]";
      else
        parameters += (argument.type == Type::I64 ? ".b64 " : ".b32 ") + name;
    }
    variant_.ptx = ".version 8.0\n.target sm_90a\n.address_size 64\n.visible .entry empty(" +
                   parameters + ") { ret; }\n";
  }

  const Interface &interface() const override { return interface_; }
  const Variant &only() const { return variant_; }
  std::shared_ptr<const Variant> variant(const VariantRequest & /*request*/) override {
    return std::make_shared<Variant>(variant_);
  }
  void runReference(std::span<const Argument> /*arguments*/) override {}

private:
  Interface interface_ = makeInterface();
  Variant variant_;
};

/// The median over short bursts, so that the driver's queue never fills.
template <typename Call>
double microsecondsPerCall(Gpu &gpu, void *stream, const Call &call) {
  constexpr int burst = 100;
  std::vector<double> times(301);
  for (double &time : times) {
    gpu.synchronize(stream);
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < burst; ++i)
      call(i);
    time =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[times.size() / 2] / burst;
}

std::vector<Argument> argumentsFor(Gpu &gpu, int64_t tokens) {
  std::vector<Argument> arguments;
  for (size_t i = 0; i < rowTensors.size(); ++i)
    arguments.emplace_back(Tensor{gpu.allocate(2 * tokens * heads * dim * sizeOf(DType::BF16)),
                                  DType::BF16,
                                  4,
                                  {2, tokens, heads, dim},
                                  {tokens * heads * dim, heads * dim, dim, 1},
                                  0});
  return arguments;
}

void run() {
  const auto runtime = std::make_shared<Runtime>(Settings::fromEnvironment());
  const auto source = std::make_shared<EmptyKernel>();
  const Kernel kernel = makeKernel(runtime, source);
  auto &gpu = static_cast<CudaGpu &>(runtime->gpus().get(0));
  const Driver &cuda = gpu.driver();
  const auto check = [&](CUresult result) { cuda.check(result, "run the benchmark"); };
  CUstream stream = nullptr;
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  check(cuda.cuCtxPushCurrent_v2(gpu.context().handle));
  check(cuda.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  check(cuda.cuModuleLoadDataEx(&module, source->only().ptx.c_str(), 0, nullptr, nullptr));
  check(cuda.cuModuleGetFunction(&function, module, "empty"));

  TensorMap zeros{};
  std::vector<void *> parameters(source->only().plan.launches.front().arguments.size(), &zeros);
  const double bare = microsecondsPerCall(gpu, stream, [&](int) {
    check(cuda.cuLaunchKernel(function, 2, 1, 1, 32, 1, 1, 0, stream, parameters.data(), nullptr));
  });
  fmt::print("{}\n{:<36}{:6.2f} us\n", gpu.info().name, "cuLaunchKernel", bare);

  const std::vector<Argument> first = argumentsFor(gpu, 256);
  const auto alternateWith = [&](const char *label, const std::vector<Argument> &second) {
    const double time = microsecondsPerCall(gpu, stream, [&](int i) {
      kernel.call(i % 2 == 0 ? first : second, {.stream = stream}).value();
    });
    fmt::print("{:<36}{:6.2f} us  {:+.2f}\n", label, time, time - bare);
  };
  alternateWith("Kernel::call, the same tensors", first);
  alternateWith("Kernel::call, new addresses", argumentsFor(gpu, 256));
  alternateWith("Kernel::call, new shapes too", argumentsFor(gpu, 200));
}

} // namespace

int main() {
  const Status status = guarded(run);
  if (!status)
    fmt::print(stderr, "{}\n", status.error().message());
  return status ? 0 : 1;
}
