#include "runtime/cuda/Scratch.h"

#include "runtime/device/Parameters.h"

#include <algorithm>

namespace treadle::runtime {
namespace {

/// The driver does not say when a stream is destroyed, so the number of sets needs a bound.
constexpr size_t maxStreams = 128;
constexpr size_t maxKeptCounters = 1024;

size_t roundUp(size_t bytes) {
  constexpr size_t alignment = 256;
  return (bytes + alignment - 1) / alignment * alignment;
}

} // namespace

struct Scratch::Block {
  CUdeviceptr address = 0;
  size_t bytes = 0;
};

struct Scratch::Buffers {
  std::mutex mutex;
  Block workspace;
  Block counters;
  /// Outgrown blocks too: queued work may use them, and freeing would wait for the whole GPU.
  /// Blocks at least double, so these take less than the current ones.
  std::vector<CUdeviceptr> allocations;
};

struct Scratch::ForStream {
  unsigned long long id = 0;
  Buffers buffers;
};

struct Scratch::ForGraph {
  cuuint64_t capture = 0;
  CUstream stream = nullptr;
  std::atomic<bool> inUse = false;
  Buffers buffers;
};

Scratch::Scratch(const Driver &driver, CUcontext context) : driver_(driver), context_(context) {}

Scratch::~Scratch() = default;

CUdeviceptr Scratch::allocate(size_t bytes) {
  const DriverScope scope(driver_, context_);
  CUdeviceptr address = 0;
  driver_.check(driver_.cuMemAlloc_v2(&address, bytes),
                "allocate " + std::to_string(bytes) + " bytes of scratch memory");
  return address;
}

CUresult Scratch::clearNow(CUdeviceptr address, size_t bytes) const {
  // On a stream of its own, which is no part of any graph.
  CUstream stream = nullptr;
  CUresult result = driver_.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
  if (result != CUDA_SUCCESS)
    return result;
  result = driver_.cuMemsetD8Async(address, 0, bytes, stream);
  if (result == CUDA_SUCCESS)
    result = driver_.cuStreamSynchronize(stream);
  driver_.cuStreamDestroy_v2(stream);
  return result;
}

CUdeviceptr Scratch::allocateZeros(size_t bytes, std::optional<CUstream> onlyUser) {
  const DriverScope scope(driver_, context_);
  const CUdeviceptr address = allocate(bytes);
  const CUresult result =
      onlyUser ? driver_.cuMemsetD8Async(address, 0, bytes, *onlyUser) : clearNow(address, bytes);
  if (result != CUDA_SUCCESS)
    driver_.cuMemFree_v2(address);
  driver_.check(result, "clear scratch memory");
  return address;
}

void Scratch::grow(Buffers &buffers, size_t workspaceBytes, size_t counterBytes,
                   std::optional<CUstream> onlyUser) {
  const auto growBlock = [&](Block &block, size_t bytes, auto allocateBlock) {
    constexpr size_t smallest = 4096;
    if (block.bytes >= bytes)
      return;
    bytes = std::max({roundUp(bytes), 2 * block.bytes, smallest});
    block = {allocateBlock(bytes), bytes};
    buffers.allocations.push_back(block.address);
  };
  growBlock(buffers.workspace, workspaceBytes, [&](size_t bytes) { return allocate(bytes); });
  growBlock(buffers.counters, counterBytes,
            [&](size_t bytes) { return allocateZeros(bytes, onlyUser); });
}

uint64_t Scratch::zeroBlock() {
  if (zeroBlock_ == 0) {
    const std::scoped_lock lock(mutex_);
    if (zeroBlock_ == 0)
      zeroBlock_ = allocateZeros(zeroBlockBytes, std::nullopt);
  }
  return zeroBlock_;
}

Scratch::Buffers *Scratch::buffersOfStream(CUstream stream) {
  // Handles are reused, and the per-thread stream has one handle for all threads; ids are unique.
  unsigned long long id = 0;
  driver_.check(driver_.cuStreamGetId(stream, &id), "use the stream");
  const auto matches = [id](const ForStream &known) { return known.id == id; };
  if (ForStream *known = streams_.find(matches))
    return &known->buffers;
  if (streams_.size() >= maxStreams)
    return nullptr;
  auto added = std::make_unique<ForStream>();
  added->id = id;
  return &streams_.add(std::move(added), matches).buffers;
}

Scratch::Buffers &Scratch::buffersOfCapture(CUstream stream, bool hasWorkspace) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t capture = 0;
  CUgraph graph = nullptr;
  driver_.check(
      driver_.cuStreamGetCaptureInfo_v2(stream, &status, &capture, &graph, nullptr, nullptr),
      "use the stream");
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
    driver_.raise(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "use the stream");

  const std::scoped_lock lock(mutex_);
  if (const std::pair key{capture, stream};
      !hasWorkspace && (keptCounters_.size() < maxKeptCounters || keptCounters_.contains(key)))
    return *keptCounters_.try_emplace(key, std::make_unique<Buffers>()).first->second;
  std::shared_ptr<ForGraph> chosen;
  for (const auto &known : graphs_) {
    if (!known->inUse) {
      if (!chosen || known->buffers.workspace.bytes > chosen->buffers.workspace.bytes)
        chosen = known;
    } else if (known->capture == capture && known->stream == stream) {
      return known->buffers;
    }
  }
  if (!chosen)
    chosen = graphs_.emplace_back(std::make_shared<ForGraph>());

  // The driver calls this when the graph, its copies and their launches are all gone.
  using Share = std::shared_ptr<ForGraph>;
  const CUhostFn giveBack = [](void *pointer) {
    const std::unique_ptr<Share> share(static_cast<Share *>(pointer));
    (*share)->inUse = false;
  };
  auto share = std::make_unique<Share>(chosen);
  CUuserObject object = nullptr;
  driver_.check(driver_.cuUserObjectCreate(&object, share.get(), giveBack, 1,
                                           CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
                "tie scratch memory to the graph");
  std::ignore = share.release();
  chosen->inUse = true;
  chosen->capture = capture;
  chosen->stream = stream;
  const CUresult retained =
      driver_.cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  if (retained != CUDA_SUCCESS) {
    chosen->stream = nullptr;
    driver_.cuUserObjectRelease(object, 1);
    driver_.raise(retained, "tie scratch memory to the graph");
  }
  return chosen->buffers;
}

void Scratch::release(bool graphsMayReadZeroBlock) noexcept {
  const auto free = [&](const Buffers &buffers) {
    for (const CUdeviceptr address : buffers.allocations)
      driver_.cuMemFree_v2(address);
  };
  streams_.forEach([&](const ForStream &known) { free(known.buffers); });
  for (const auto &known : graphs_)
    if (!known->inUse)
      free(known->buffers);
  if (zeroBlock_ != 0 && !graphsMayReadZeroBlock)
    driver_.cuMemFree_v2(zeroBlock_);
}

Scratch::Lease::Lease(Scratch &scratch, void *stream, size_t workspaceBytes, size_t counterBytes)
    : driver_(scratch.driver_), stream_(static_cast<CUstream>(stream)),
      counterBytes_(counterBytes) {
  if (workspaceBytes == 0 && counterBytes == 0)
    return;
  const bool captured = driver_.isCapturing(stream_);
  Buffers *buffers = captured ? &scratch.buffersOfCapture(stream_, workspaceBytes != 0)
                              : scratch.buffersOfStream(stream_);
  if (!buffers) {
    allocateForThisCall(workspaceBytes, scratch.context_);
    return;
  }
  lock_ = std::unique_lock(buffers->mutex);
  scratch.grow(*buffers, workspaceBytes, counterBytes,
               captured ? std::nullopt : std::optional(stream_));
  workspace_ = buffers->workspace.address;
  counters_ = buffers->counters.address;
}

void Scratch::Lease::allocateForThisCall(size_t workspaceBytes, CUcontext context) {
  const DriverScope scope(driver_, context);
  const size_t before = roundUp(workspaceBytes);
  driver_.check(driver_.cuMemAllocAsync(&workspace_, before + counterBytes_, stream_),
                "allocate scratch memory");
  counters_ = workspace_ + before;
  contextOfOwnMemory_ = context;
  resetCounters();
}

Scratch::Lease::~Lease() {
  if (!contextOfOwnMemory_)
    return;
  const DriverScope scope(driver_, contextOfOwnMemory_);
  driver_.cuMemFreeAsync(workspace_, stream_);
}

void Scratch::Lease::resetCounters() const noexcept {
  // If this fails the stream is broken, and the next launch on it says so.
  if (counterBytes_ > 0)
    driver_.cuMemsetD8Async(counters_, 0, counterBytes_, stream_);
}

} // namespace treadle::runtime
