#include "runtime/support/ForkSafeLock.h"

#include <pthread.h>

#include <atomic>
#include <mutex>

namespace treadle {
namespace {

// Process-wide because fork handlers take no argument and cannot be removed.
std::mutex mutex;
std::atomic<unsigned> generation = 0;

void watchForks() {
  // Unlike a function-local static, pthread_once survives a fork that interrupts it.
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                   [] {
                     ++generation;
                     mutex.unlock();
                   });
  });
}

} // namespace

ForkSafeLock::ForkSafeLock() {
  watchForks();
  mutex.lock();
}

ForkSafeLock::~ForkSafeLock() { mutex.unlock(); }

unsigned forkGeneration() {
  watchForks();
  return generation.load(std::memory_order_relaxed);
}

} // namespace treadle
