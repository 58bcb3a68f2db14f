// Any bytes give a kernel or an error of kind Spec. Seed it with a copy of examples/.
#include "compiler/Spec.h"
#include "treadle/error.h"

#include <cstdint>

/// MLIR is not instrumented, so it does not unpoison what our copies of its allocators poison.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" __attribute__((visibility("default"))) const char *__asan_default_options() {
  return "allow_user_poisoning=0";
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  try {
    treadle::Spec::parse({std::string(reinterpret_cast<const char *>(data), size)});
  } catch (const treadle::Error &error) {
    if (error.kind() != treadle::ErrorKind::Spec)
      throw;
  }
  return 0;
}
