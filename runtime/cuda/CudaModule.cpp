#include "runtime/Fail.h"
#include "runtime/cuda/CudaGpu.h"
#include "runtime/cuda/Install.h"
#include "runtime/device/Parameters.h"

#include <algorithm>
#include <charconv>

namespace treadle::runtime {
namespace {

/// The ISA in the `.version` directive: 81 for 8.1. 0 if there is none.
int ptxVersion(std::string_view ptx) {
  constexpr std::string_view directive = ".version ";
  const size_t place = ptx.find(directive);
  if (place == std::string_view::npos)
    return 0;
  const char *end = ptx.data() + ptx.size();
  uint8_t major = 0;
  uint8_t minor = 0;
  const char *dot = std::from_chars(ptx.data() + place + directive.size(), end, major).ptr;
  if (dot != end)
    std::from_chars(dot + 1, end, minor);
  return (10 * major) + minor;
}

/// ISA 7.x came with CUDA 11.x, and so on, except that CUDA 12.6 brought no new one.
int oldestCudaFor(int isa) {
  const int skipped = isa >= 86 && isa < 90 ? 1 : 0;
  return (1000 * ((isa / 10) + 4)) + (10 * ((isa % 10) + skipped));
}

CUmodule loadPtx(const CudaGpu &gpu, const std::string &ptx) {
  const Driver &driver = gpu.driver();
  if (const int isa = ptxVersion(ptx); oldestCudaFor(isa) > driver.version)
    fail(ErrorKind::Device,
         "the NVIDIA driver supports CUDA {}, but this kernel is PTX {}.{}, which needs CUDA {}; "
         "update the driver, or install ptxas\nhint: {}",
         cudaVersionText(driver.version), isa / 10, isa % 10, cudaVersionText(oldestCudaFor(isa)),
         howToInstall("nvidia-cuda-nvcc"));
  constexpr size_t logBytes = size_t{16} << 10;
  std::string notes(logBytes, '\0');
  std::string errors(logBytes, '\0');
  // The driver takes numbers in place of pointers.
  auto *const capacity = reinterpret_cast<void *>(logBytes - 1);
  std::array options{CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES,
                     CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
                     CU_JIT_LOG_VERBOSE};
  std::array<void *, options.size()> values{notes.data(), capacity, errors.data(), capacity,
                                            reinterpret_cast<void *>(1)};
  CUmodule module = nullptr;
  const CUresult result = driver.cuModuleLoadDataEx(&module, ptx.c_str(), options.size(),
                                                    options.data(), values.data());
  if (result != CUDA_SUCCESS)
    fail(ErrorKind::Device, "the driver cannot assemble the kernel: {}\n{}",
         driver.describe(result), errors.c_str());
  gpu.settings().note(fmt::format("the driver loaded PTX\n{}", notes.c_str()));
  return module;
}

CUmodule loadCode(const CudaGpu &gpu, const Variant &variant) {
  if (variant.cubin.empty())
    return loadPtx(gpu, variant.ptx);
  const Driver &driver = gpu.driver();
  CUmodule module = nullptr;
  const CUresult result =
      driver.cuModuleLoadDataEx(&module, variant.cubin.data(), 0, nullptr, nullptr);
  if (result == CUDA_SUCCESS)
    return module;
  // A bundle's cubin may be for another GPU, or newer than the driver.
  const std::string what =
      fmt::format("load the {} code that {} made", variant.architecture, variant.assembler);
  if (variant.ptx.empty())
    driver.raise(result, what);
  gpu.settings().note(fmt::format("cannot {}: {}", what, driver.describe(result)));
  return loadPtx(gpu, variant.ptx);
}

bool takesTensorMaps(const Launch &launch) {
  return std::ranges::count(launch.arguments, LaunchArgument::Type::TensorMap,
                            &LaunchArgument::type) > 0;
}

class CudaModule final : public LoadedModule {
public:
  CudaModule(CudaGpu &gpu, CUmodule module) : gpu_(gpu), module_(module) {}

  ~CudaModule() override {
    // A graph holds on to the functions that it launches, for who knows how long.
    if (!wasCaptured_)
      gpu_.retire(module_);
  }

  void addEntry(const Launch &launch) {
    const Driver &driver = gpu_.driver();
    if (launch.sharedBytes > gpu_.info().sharedBytesPerBlock)
      fail(ErrorKind::Unsupported,
           "'{}' needs {} bytes of shared memory, but {} has {}; use target {}", launch.entry,
           launch.sharedBytes, gpu_.info().name, gpu_.info().sharedBytesPerBlock, gpu_.target());
    Entry entry{.name = launch.entry};
    if (takesTensorMaps(launch)) {
      entry.offsets = parameterOffsets(launch);
      entry.offsets.pop_back();
    }
    driver.check(driver.cuModuleGetFunction(&entry.function, module_, launch.entry.c_str()),
                 fmt::format("find '{}' in the kernel's code", launch.entry));
    if (launch.sharedBytes > 0)
      driver.check(
          driver.cuFuncSetAttribute(entry.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    launch.sharedBytes),
          fmt::format("give '{}' {} bytes of shared memory", launch.entry, launch.sharedBytes));
    entry.threads = launch.threads;
    entry.sharedBytes = launch.sharedBytes;
    if (launch.clusterSize > 1) {
      CUlaunchAttribute &cluster = entry.attributes.emplace_back();
      cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      cluster.value.clusterDim = {static_cast<unsigned>(launch.clusterSize), 1, 1};
    }
    constexpr int capturesEarlyStarts = 12030; // Earlier drivers cannot put one in a graph.
    if (launch.startsEarly && driver.version >= capturesEarlyStarts) {
      CUlaunchAttribute &overlap = entry.attributes.emplace_back();
      overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      overlap.value.programmaticStreamSerializationAllowed = 1;
    }
    entries_.push_back(std::move(entry));
  }

  void launch(size_t index, const LaunchCall &call) override {
    const Driver &driver = gpu_.driver();
    Entry &entry = entries_[index];
    if (!wasCaptured_.load(std::memory_order_relaxed) && driver.isCapturing(call.stream)) {
      wasCaptured_ = true;
      gpu_.noteCapturedLaunch();
    }
    auto *buffer = const_cast<std::byte *>(call.parameters.data());
    size_t bytes = call.parameters.size();
    std::array<void *, 5> whole{CU_LAUNCH_PARAM_BUFFER_POINTER, buffer, CU_LAUNCH_PARAM_BUFFER_SIZE,
                                &bytes, CU_LAUNCH_PARAM_END};
    std::array<void *, maxParameterBytes / 4> pointers;
    for (size_t i = 0; i < entry.offsets.size(); ++i)
      pointers[i] = buffer + entry.offsets[i];
    void **separate = entry.offsets.empty() ? nullptr : pointers.data();
    void **extra = separate || bytes == 0 ? nullptr : whole.data();
    auto *stream = static_cast<CUstream>(call.stream);
    CUresult result = CUDA_SUCCESS;
    if (entry.attributes.empty()) {
      result = driver.cuLaunchKernel(entry.function, call.blocks, 1, 1, entry.threads, 1, 1,
                                     entry.sharedBytes, stream, separate, extra);
    } else {
      const CUlaunchConfig config{.gridDimX = call.blocks,
                                  .gridDimY = 1,
                                  .gridDimZ = 1,
                                  .blockDimX = entry.threads,
                                  .blockDimY = 1,
                                  .blockDimZ = 1,
                                  .sharedMemBytes = entry.sharedBytes,
                                  .hStream = stream,
                                  .attrs = entry.attributes.data(),
                                  .numAttrs = static_cast<unsigned>(entry.attributes.size())};
      result = driver.cuLaunchKernelEx(&config, entry.function, separate, extra);
    }
    if (result != CUDA_SUCCESS)
      driver.raise(result, fmt::format("launch '{}' with {} blocks on GPU {}{}", entry.name,
                                       call.blocks, gpu_.context().ordinal,
                                       result == CUDA_ERROR_INVALID_HANDLE
                                           ? " (is the stream of another GPU or context?)"
                                           : ""));
  }

private:
  struct Entry {
    std::string name;
    /// Empty if the parameters go as one buffer, which is faster. Tensor maps cannot: ptxas aligns
    /// them within the constant bank, where parameters start at an offset that depends on the GPU.
    std::vector<uint32_t> offsets;
    CUfunction function = nullptr;
    unsigned threads = 0;
    unsigned sharedBytes = 0;
    std::vector<CUlaunchAttribute> attributes;
  };

  CudaGpu &gpu_;
  CUmodule module_;
  std::vector<Entry> entries_;
  std::atomic<bool> wasCaptured_ = false;
};

} // namespace

std::unique_ptr<LoadedModule> CudaGpu::load(const Variant &variant) {
  const DriverScope scope(driver_, context_.handle);
  auto module = std::make_unique<CudaModule>(*this, loadCode(*this, variant));
  for (const Launch &launch : variant.plan.launches)
    module->addEntry(launch);
  // Clearing it waits for the GPU, as loading does; the first call with an empty tensor must not.
  if (std::ranges::any_of(variant.plan.launches, takesTensorMaps))
    scratch_.zeroBlock();
  return module;
}

} // namespace treadle::runtime
