#include "runtime/Fail.h"
#include "treadle/c.h"
#include "treadle/runtime.h"

#include <algorithm>

namespace treadle {
namespace {

static_assert(TREADLE_E5M2 == static_cast<int>(DType::E5M2));
static_assert(TREADLE_ERROR_INTERNAL == static_cast<int>(ErrorKind::Internal) + 1);
static_assert(TREADLE_MAX_RANK == Tensor::maxRank && TREADLE_HOST == Tensor::host);

thread_local std::string lastError;

template <typename Body>
treadle_status report(const Body &body) {
  const Status status = guarded(body);
  if (status)
    return TREADLE_OK;
  lastError = status.error().message();
  return static_cast<treadle_status>(static_cast<int>(status.error().kind()) + 1);
}

template <typename T>
T *required(T *pointer, std::string_view name) {
  if (!pointer)
    fail(ErrorKind::Argument, "'{}' must not be null", name);
  return pointer;
}

// The handles are the C++ objects under another name.
const Kernel &unwrap(const treadle_kernel *kernel) {
  return *reinterpret_cast<const Kernel *>(kernel);
}

treadle_bundle *wrap(Result<Bundle> bundle) {
  return reinterpret_cast<treadle_bundle *>(new Bundle(std::move(*bundle)));
}

Tensor convert(const treadle_tensor &from) {
  // Any number that is no dtype stays one, for the call to refuse by the argument's name.
  const auto dtype = static_cast<DType>(std::min<uint32_t>(from.dtype, UINT8_MAX));
  return {from.data,  dtype, from.rank, std::to_array(from.shape), std::to_array(from.strides),
          from.device};
}

Argument convert(const treadle_argument &from) {
  switch (from.kind) {
  case TREADLE_ARGUMENT_NONE:
    return {};
  case TREADLE_ARGUMENT_TENSOR:
    return from.tensor ? Argument(convert(*from.tensor)) : Argument();
  case TREADLE_ARGUMENT_INTEGER:
    return from.integer;
  case TREADLE_ARGUMENT_FLOAT:
    return from.real;
  case TREADLE_ARGUMENT_BOOL:
    return from.integer != 0;
  default:
    fail(ErrorKind::Argument, "{} is not a treadle_argument_kind", from.kind);
  }
}

/// Valid until this thread's next call. The buffer is kept so that a warm call allocates nothing.
std::span<const Argument> convert(const treadle_argument *arguments, size_t count) {
  thread_local std::vector<Argument> converted;
  converted.clear();
  for (size_t i = 0; i < count; ++i)
    converted.push_back(convert(required(arguments, "arguments")[i]));
  return converted;
}

CallOptions convert(const treadle_call_options *from) {
  if (!from)
    return {};
  CallOptions options{from->stream, from->workspace, from->workspace_bytes};
  if (from->backend == TREADLE_BACKEND_CUDA)
    options.backend = Backend::Cuda;
  else if (from->backend == TREADLE_BACKEND_SIMULATOR)
    options.backend = Backend::Simulator;
  else if (from->backend != TREADLE_BACKEND_DEFAULT)
    fail(ErrorKind::Argument, "{} is not a treadle_backend", from->backend);
  if (std::ranges::any_of(from->reserved, [](int64_t word) { return word != 0; }))
    fail(ErrorKind::Argument, "the reserved fields of treadle_call_options must be zero");
  options.target = from->target ? from->target : "";
  options.checkValues = from->check_values != 0;
  return options;
}

} // namespace
} // namespace treadle

using namespace treadle;

const char *treadle_last_error() { return lastError.c_str(); }

treadle_status treadle_bundle_load(const char *path, treadle_bundle **bundle) {
  return report([&] {
    *required(bundle, "bundle") = nullptr;
    *bundle = wrap(Bundle::load(required(path, "path")));
  });
}

treadle_status treadle_bundle_from_bytes(const void *bytes, size_t size, treadle_bundle **bundle) {
  return report([&] {
    *required(bundle, "bundle") = nullptr;
    *bundle = wrap(Bundle::fromBytes({static_cast<const char *>(required(bytes, "bytes")), size}));
  });
}

void treadle_bundle_free(treadle_bundle *bundle) { delete reinterpret_cast<Bundle *>(bundle); }

treadle_status treadle_bundle_kernel(const treadle_bundle *bundle, const char *name,
                                     const treadle_kernel **kernel) {
  return report([&] {
    *required(kernel, "kernel") = nullptr;
    const auto &owner = *reinterpret_cast<const Bundle *>(required(bundle, "bundle"));
    const Kernel found = owner.kernel(name ? name : "").value();
    const Kernel &kept = *std::ranges::find(owner.kernels(), found.state(), &Kernel::state);
    *kernel = reinterpret_cast<const treadle_kernel *>(&kept);
  });
}

size_t treadle_kernel_parameter_count(const treadle_kernel *kernel) {
  return kernel ? unwrap(kernel).parameters().size() : 0;
}

const char *treadle_kernel_parameter_name(const treadle_kernel *kernel, size_t index) {
  if (index >= treadle_kernel_parameter_count(kernel))
    return nullptr;
  return unwrap(kernel).parameters()[index].name.c_str();
}

treadle_status treadle_kernel_call(const treadle_kernel *kernel, const treadle_argument *arguments,
                                   size_t count, const treadle_call_options *options) {
  return report([&] {
    unwrap(required(kernel, "kernel")).call(convert(arguments, count), convert(options)).value();
  });
}

treadle_status treadle_kernel_prepare(const treadle_kernel *kernel,
                                      const treadle_argument *arguments, size_t count,
                                      const treadle_call_options *options,
                                      size_t *workspace_bytes) {
  return report([&] {
    const size_t bytes = unwrap(required(kernel, "kernel"))
                             .workspaceBytes(convert(arguments, count), convert(options))
                             .value();
    if (workspace_bytes)
      *workspace_bytes = bytes;
  });
}
