// The memory behind `$workspace` and `$counters`.
//
// Work on one stream is ordered, so each stream keeps one set of buffers, and kernels leave the
// counters zero. A graph may be replayed on any stream, beside any other, so each capture gets a
// set of its own, which is reused only after the graph is destroyed. Learning of that takes a user
// object, for which the driver adds 2 us to each launch of the graph. So counters alone, which are
// small, are kept for good instead.
#pragma once

#include "runtime/cuda/Driver.h"
#include "runtime/support/GrowingList.h"

#include <map>
#include <mutex>
#include <optional>
#include <vector>

namespace treadle::runtime {

/// Thread-safe. The context must be current.
class Scratch {
  struct Buffers;

public:
  Scratch(const Driver &driver, CUcontext context);
  ~Scratch();

  /// Holds a stream's buffers for the launches of one call, so that another thread's launches on
  /// that stream cannot come between them.
  class Lease {
  public:
    Lease(Scratch &scratch, void *stream, size_t workspaceBytes, size_t counterBytes);
    ~Lease();
    Lease(const Lease &) = delete;
    Lease &operator=(const Lease &) = delete;

    uint64_t workspace() const { return workspace_; }
    uint64_t counters() const { return counters_; }
    void resetCounters() const noexcept;

  private:
    void allocateForThisCall(size_t workspaceBytes, CUcontext context);

    const Driver &driver_;
    CUstream stream_;
    size_t counterBytes_;
    std::unique_lock<std::mutex> lock_;
    CUdeviceptr workspace_ = 0;
    CUdeviceptr counters_ = 0;
    CUcontext contextOfOwnMemory_ = nullptr;
  };

  /// 1 KiB that stays zero.
  uint64_t zeroBlock();
  /// Frees all that no graph can still use.
  void release(bool graphsMayReadZeroBlock) noexcept;

private:
  struct Block;
  struct ForStream;
  struct ForGraph;

  /// Null once there are too many streams to keep buffers for.
  Buffers *buffersOfStream(CUstream stream);
  Buffers &buffersOfCapture(CUstream stream, bool hasWorkspace);
  void grow(Buffers &buffers, size_t workspaceBytes, size_t counterBytes,
            std::optional<CUstream> onlyUser);
  CUdeviceptr allocate(size_t bytes);
  /// Memory that only one stream will use is cleared in that stream's order, with no wait.
  CUdeviceptr allocateZeros(size_t bytes, std::optional<CUstream> onlyUser);
  /// It waits until the GPU has room for the work.
  CUresult clearNow(CUdeviceptr address, size_t bytes) const;

  const Driver &driver_;
  CUcontext context_;
  GrowingList<ForStream> streams_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<ForGraph>> graphs_;
  std::map<std::pair<cuuint64_t, CUstream>, std::unique_ptr<Buffers>> keptCounters_;
  std::atomic<CUdeviceptr> zeroBlock_ = 0;
};

} // namespace treadle::runtime
