// The parts of DLPack's ABI that nanobind does not declare. Distributions' dlpack.h predates them.
#pragma once

#include <nanobind/ndarray.h>

namespace treadle::python::dlpack {

using nanobind::dlpack::dltensor;
using nanobind::dlpack::dtype_code;

struct Version {
  uint32_t major;
  uint32_t minor;
};

/// What a capsule named "dltensor_versioned" holds. One named "dltensor" starts with the tensor.
struct VersionedTensor {
  static constexpr uint64_t readOnly = 1;
  static constexpr uint64_t copied = 2;

  Version version;
  void *context;
  void (*deleter)(VersionedTensor *);
  uint64_t flags;
  dltensor tensor;
};

/// What an array type offers as `__dlpack_c_exchange_api__`. Its functions return 0, or set a
/// Python error.
struct ExchangeTable {
  Version version;
  const ExchangeTable *older;
  void *allocate;
  void *exportOwning;
  void *importOwning;
  int (*view)(void *object, dltensor *tensor);
  int (*currentStream)(int32_t deviceType, int32_t device, void **stream);
};

} // namespace treadle::python::dlpack
