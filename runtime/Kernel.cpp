#include "runtime/Runtime.h"
#include "runtime/WorkloadVariants.h"
#include "runtime/call/Executable.h"
#include "runtime/call/Simulate.h"
#include "runtime/call/ValueChecks.h"
#include "runtime/call/Workspace.h"
#include "runtime/cuda/Assembler.h"
#include "runtime/cuda/CudaGpu.h"
#include "runtime/device/Targets.h"
#include "runtime/support/GrowingList.h"
#include "runtime/support/Text.h"

#include <algorithm>

namespace treadle {

using namespace runtime;

class KernelState {
public:
  KernelState(std::shared_ptr<Runtime> runtime, std::shared_ptr<KernelSource> source,
              const TraitValues &pinnedTraits)
      : runtime_(std::move(runtime)), source_(std::move(source)),
        signature_(source_->interface(), pinnedTraits) {
    for (const Parameter &parameter : signature_.interface.parameters) {
      const bool hasFallback = !std::holds_alternative<std::monostate>(parameter.fallback);
      parameters_.push_back({parameter.name, parameter.isTensor, parameter.dtypes,
                             static_cast<int>(parameter.shape.size()),
                             parameter.optional || hasFallback, parameter.written, parameter.result,
                             parameter.fallback});
    }
  }

  KernelSource &source() const { return *source_; }
  const Interface &interface() const { return signature_.interface; }
  std::span<const ParameterInfo> parameters() const { return parameters_; }
  Pool<BoundCall>::Loan borrowCall() { return {calls_, signature_}; }

  /// Only gets ready unless `launches`. Returns the bytes of workspace that the call needs.
  size_t run(std::span<const Argument> arguments, const CallOptions &options, bool launches) {
    const Settings &settings = runtime_->settings();
    const std::optional<Backend> chosen = options.backend ? options.backend : settings.backend;
    const bool mayBeReference = chosen.value_or(Backend::Reference) == Backend::Reference;
    const auto call = borrowCall();
    if (launches)
      call->bind(arguments, mayBeReference);
    else
      call->describe(arguments, mayBeReference);

    const bool isOnHost = call->device() == Tensor::host;
    const Backend backend = chosen.value_or(isOnHost ? Backend::Reference : Backend::Cuda);
    if (isOnHost == (backend == Backend::Cuda))
      fail(ErrorKind::Argument, "the {} backend{} needs tensors on {}, but they are on {}",
           nameOf(backend), options.backend ? "" : ", which TREADLE_BACKEND chose,",
           isOnHost ? "a GPU" : "the host", describeDevice(call->device()));
    const std::string_view target = options.target.empty() ? settings.target : options.target;
    const bool checksValues = launches && (options.checkValues || settings.checkValues);
    if (backend == Backend::Cuda)
      return runOnGpu(*call, target, options, launches, checksValues);
    if (!target.empty())
      capabilityOf(target); // The reference is the same for every target, but a typo is an error.
    if (checksValues)
      checkValues(*call, nullptr);
    if (backend == Backend::Simulator)
      return simulate(*source_, *call, target, options, launches);
    if (launches)
      source_->runReference(call->complete(arguments));
    else if (!chosen && !options.target.empty())
      fail(ErrorKind::Argument,
           "a call for target '{}' cannot be prepared on host tensors, since its code and its "
           "workspace depend on the GPU; pass GPU tensors, or choose the simulator backend",
           target);
    return 0;
  }

  WorkloadVariants variantsFor(const Workload &workload) { return {*runtime_, *source_, workload}; }

  void prepareAll(const Workload &workload) {
    const WorkloadVariants variants = variantsFor(workload);
    variants.compile();
    if (CudaGpu *gpu = variants.gpu())
      for (const VariantRequest &request : variants.requests())
        load(*gpu, variants.namedTarget(), request);
  }

private:
  struct Loaded {
    const CudaGpu *gpu;
    /// As the call gave it: empty for the GPU's own.
    std::string target;
    std::vector<int64_t> traits;
    std::unique_ptr<Executable> executable;

    bool serves(const CudaGpu &wantedGpu, std::string_view wantedTarget,
                const BoundCall &call) const {
      for (size_t i = 0; i < traits.size(); ++i)
        if (traits[i] != call.trait(i))
          return false;
      return gpu == &wantedGpu && target == wantedTarget;
    }
  };

  size_t runOnGpu(BoundCall &call, std::string_view target, const CallOptions &options,
                  bool launches, bool checksValues) {
    const CurrentGpu current(runtime_->gpus(), call.device());
    CudaGpu &gpu = current.gpu();
    if (checksValues) {
      if (gpu.driver().isCapturing(options.stream))
        fail(ErrorKind::Unsupported, "checking values waits for the GPU, which a stream that is "
                                     "being captured cannot do; turn the checking mode off");
      checkValues(call, &gpu);
    }
    Executable::Run run(executableFor(gpu, target, call, options.stream), call.inputs());
    const ScratchSizes &sizes = run.scratchSizes();
    if (!launches)
      return sizes.workspace;
    const uint64_t supplied = callersWorkspace(options, call, sizes);
    const Scratch::Lease scratch(gpu.scratch(), options.stream, supplied != 0 ? 0 : sizes.workspace,
                                 sizes.counters);
    try {
      run.launch(supplied != 0 ? supplied : scratch.workspace(), scratch.counters(),
                 options.stream);
    } catch (const Error &) {
      // An earlier launch of the plan may have left work for this one to clear up.
      scratch.resetCounters();
      throw;
    }
    return sizes.workspace;
  }

  Executable &executableFor(CudaGpu &gpu, std::string_view target, const BoundCall &call,
                            void *stream) {
    const auto serves = [&](const Loaded &loaded) { return loaded.serves(gpu, target, call); };
    if (const Loaded *loaded = loaded_.find(serves)) {
      runtime_->cache().countMemoryHit();
      return *loaded->executable;
    }
    VariantRequest request = requestFor(target, gpu.info().capability);
    request.traits = call.traits();
    gpu.unloadRetiredModules(stream);
    return load(gpu, target, std::move(request));
  }

  Executable &load(CudaGpu &gpu, std::string_view namedTarget, VariantRequest request) {
    auto fresh = std::make_unique<Loaded>(Loaded{&gpu, std::string(namedTarget)});
    for (const Trait &trait : interface().traits)
      fresh->traits.push_back(request.traits.at(trait.name));
    const auto isSame = [&, traits = fresh->traits](const Loaded &loaded) {
      return loaded.gpu == &gpu && loaded.target == namedTarget && loaded.traits == traits;
    };
    if (const Loaded *loaded = loaded_.find(isSame))
      return *loaded->executable;
    const auto assembler = gpu.assemblerFor(request.target);
    request.assembler = assembler.get();
    fresh->executable = std::make_unique<Executable>(interface(), *source_->variant(request), gpu,
                                                     [&gpu] { return gpu.scratch().zeroBlock(); });
    return *loaded_.add(std::move(fresh), isSame).executable;
  }

  // The runtime comes first so that it outlives the modules that were loaded on its GPUs.
  std::shared_ptr<Runtime> runtime_;
  std::shared_ptr<KernelSource> source_;
  Signature signature_;
  std::vector<ParameterInfo> parameters_;
  GrowingList<Loaded> loaded_;
  Pool<BoundCall> calls_;
};

Kernel runtime::makeKernel(std::shared_ptr<Runtime> runtime, std::shared_ptr<KernelSource> source,
                           const TraitValues &pinnedTraits) {
  return Kernel(std::make_shared<KernelState>(std::move(runtime), std::move(source), pinnedTraits));
}

KernelSource &runtime::sourceOf(const Kernel &kernel) { return kernel.state()->source(); }

TraitValues runtime::traitsOf(const Kernel &kernel, std::span<const Argument> arguments) {
  const auto call = kernel.state()->borrowCall();
  call->describe(arguments, true);
  return call->traits();
}

const std::string &Kernel::name() const { return state_->interface().name; }

std::span<const ParameterInfo> Kernel::parameters() const { return state_->parameters(); }

Result<size_t> Kernel::indexOf(std::string_view parameter) const {
  return guarded([&]() -> size_t {
    const auto all = parameters();
    if (const auto found = std::ranges::find(all, parameter, &ParameterInfo::name);
        found != all.end())
      return found - all.begin();
    std::vector<std::string_view> names;
    for (const ParameterInfo &known : all)
      names.push_back(known.name);
    fail(ErrorKind::Argument, "kernel '{}' has no argument '{}'; its arguments are {}", name(),
         parameter, joined(names, ", "));
  });
}

Result<std::vector<Argument>> Kernel::arrange(std::span<const NamedArgument> arguments) const {
  return guarded([&] {
    std::vector<Argument> arranged(parameters().size());
    for (const NamedArgument &argument : arguments) {
      Argument &place = arranged[indexOf(argument.name).value()];
      if (!std::holds_alternative<std::monostate>(place))
        fail(ErrorKind::Argument, "argument '{}' was given twice", argument.name);
      place = argument.value;
    }
    return arranged;
  });
}

Status Kernel::call(std::span<const Argument> arguments, const CallOptions &options) const {
  return guarded([&] { state_->run(arguments, options, true); });
}

Status Kernel::callByName(std::span<const NamedArgument> arguments,
                          const CallOptions &options) const {
  return guarded([&] { state_->run(arrange(arguments).value(), options, true); });
}

Result<Tensor> Kernel::resultShape(size_t parameter, std::span<const Argument> arguments) const {
  return guarded([&] {
    if (parameter >= parameters().size() || !parameters()[parameter].result)
      fail(ErrorKind::Argument, "argument number {} of kernel '{}' is not a result", parameter,
           name());
    const auto call = state_->borrowCall();
    call->describe(arguments, true, parameter);
    return call->freshResult(parameter);
  });
}

Result<size_t> Kernel::workspaceBytes(std::span<const Argument> arguments,
                                      const CallOptions &options) const {
  return guarded([&] { return state_->run(arguments, options, false); });
}

Status Kernel::prepare(std::span<const Argument> arguments, const CallOptions &options) const {
  return guarded([&] { state_->run(arguments, options, false); });
}

Status Kernel::checkSupport(const Workload &workload) const {
  return guarded([&] { state_->variantsFor(workload); });
}

Status Kernel::prepareAll(const Workload &workload) const {
  return guarded([&] { state_->prepareAll(workload); });
}

Result<size_t> Kernel::workspaceBound(const Workload &workload) const {
  return guarded([&] { return state_->variantsFor(workload).workspaceBound(); });
}

} // namespace treadle
