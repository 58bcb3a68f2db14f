// Kernels compiled ahead of time. Everything here works with no compiler present.
#pragma once

#include "treadle/kernel.h"

namespace treadle {

/// The kernels of a file written by `treadle compile --emit bundle`. Cheap to copy and thread-safe.
/// Loading does not touch CUDA.
class TREADLE_API Bundle {
public:
  static Result<Bundle> load(const std::string &path);
  /// Copies what it needs from `bytes`.
  static Result<Bundle> fromBytes(std::string_view bytes);

  std::span<const Kernel> kernels() const { return *kernels_; }
  /// `name` may be empty if the bundle has one kernel.
  Result<Kernel> kernel(std::string_view name = {}) const;

private:
  explicit Bundle(std::vector<Kernel> kernels)
      : kernels_(std::make_shared<const std::vector<Kernel>>(std::move(kernels))) {}

  std::shared_ptr<const std::vector<Kernel>> kernels_;
};

} // namespace treadle
