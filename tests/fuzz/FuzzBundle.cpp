// Reads a bundle, then takes each variant of what loads through a call, as far as the launch.
#include "runtime/Fail.h"
#include "runtime/call/BoundCall.h"
#include "runtime/call/Executable.h"
#include "runtime/call/ValueChecks.h"
#include "tests/fuzz/Reseal.h"

#include <cstdlib>

namespace {

using namespace treadle;

class IdleDevice final : public Device {
public:
  const DeviceInfo &info() const override { return info_; }
  bool checksAccesses() const override { return false; }
  std::unique_ptr<LoadedModule> load(const Variant &) override { return std::make_unique<Idle>(); }
  void encodeTensorMap(const TensorMapFields &, TensorMap &map) override { map = {}; }
  void *allocate(size_t) override { return nullptr; }
  void release(void *) noexcept override {}
  void clear(void *, size_t, void *) override {}
  void upload(void *, const void *, size_t) override {}
  void download(void *, const void *, size_t) override {}

private:
  struct Idle final : LoadedModule {
    void launch(size_t, const LaunchCall &) override {}
  };
  DeviceInfo info_{"idle", 90, 132, 0};
};

void call(const CompiledKernel &kernel) {
  const std::vector<Parameter> &parameters = kernel.interface.parameters;
  constexpr size_t maxElements = 512;
  std::vector<int64_t> memory(maxElements * parameters.size());
  std::vector<Argument> arguments(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    arguments[i] = int64_t{1};
    if (!parameters[i].isTensor)
      continue;
    Tensor tensor{&memory[maxElements * i], parameters[i].dtypes.back(),
                  static_cast<int>(parameters[i].shape.size())};
    tensor.shape.fill(1);
    tensor.shape[0] = 8;
    tensor.shape[1] = 64;
    tensor.strides = {64, 1};
    arguments[i] = tensor;
  }
  const Signature signature(kernel.interface);
  BoundCall bound(signature);
  std::ignore =
      guarded([&] { bound.describe(std::span(arguments).first(arguments.size() / 2), true); });
  bound.bind(arguments, false);
  std::ignore = guarded([&] { checkValues(bound, nullptr); });
  IdleDevice device;
  for (const Variant &variant : kernel.variants) {
    launchPlanJson(kernel.interface, variant);
    Executable executable(kernel.interface, variant, device, [] { return 1024; });
    Executable::Run(executable, bound.inputs()).launch(2048, 4096, nullptr);
  }
}

} // namespace

extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  for (const std::string &bytes : {std::string(data, size), reseal({data, size})}) {
    Result<Artifact> artifact = guarded([&] { return decodeArtifact(bytes, "fuzz"); });
    if (!artifact) {
      if (artifact.error().kind() != ErrorKind::File)
        std::abort();
      continue;
    }
    for (const CompiledKernel &kernel : artifact->kernels)
      if (const Status status = guarded([&] { call(kernel); });
          !status && status.error().kind() != ErrorKind::Argument)
        std::abort();
  }
  return 0;
}
