#pragma once

namespace treadle {

/// Holds the one mutex that fork() waits for, so that a child never inherits it locked or sees what
/// it guards half changed. For brief bookkeeping only: it is process-wide and not recursive.
class ForkSafeLock {
public:
  ForkSafeLock();
  ~ForkSafeLock();
  ForkSafeLock(const ForkSafeLock &) = delete;
  ForkSafeLock &operator=(const ForkSafeLock &) = delete;
};

/// Changes in the child of each fork() after the first call. Cheaper than getpid().
unsigned forkGeneration();

} // namespace treadle
