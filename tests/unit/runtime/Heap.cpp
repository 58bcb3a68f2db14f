#include "tests/unit/runtime/Heap.h"

#include <malloc.h>

#include <atomic>
#include <cstdlib>
#include <new>

namespace {

std::atomic<int64_t> allocations = 0;
std::atomic<int64_t> bytesInUse = 0;

} // namespace

int64_t treadle::test::heapAllocations() { return allocations; }
int64_t treadle::test::heapBytesInUse() { return bytesInUse; }

// ThreadSanitizer has an operator new of its own.
#ifndef __SANITIZE_THREAD__

void *operator new(size_t bytes) {
  void *memory = std::malloc(bytes);
  if (!memory)
    throw std::bad_alloc();
  ++allocations;
  bytesInUse += static_cast<int64_t>(malloc_usable_size(memory));
  return memory;
}

void operator delete(void *memory) noexcept {
  bytesInUse -= static_cast<int64_t>(malloc_usable_size(memory));
  std::free(memory);
}

void operator delete(void *memory, size_t /*bytes*/) noexcept { operator delete(memory); }

#endif
