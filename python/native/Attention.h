// treadle.attention. It is in C++ because a warm call has a few microseconds to spend.
#pragma once

#include "python/native/Call.h"
#include "treadle/jit.h"

#include <map>

namespace treadle::python {

Precision precisionNamed(std::string_view name);

/// Use it only with the GIL held.
class Attention {
public:
  explicit Attention(Jit jit) : jit_(std::move(jit)) {}

  /// Takes the arguments as the user gave them. Gives NotImplemented for a call that needs
  /// PyTorch's dispatcher, and for one that does not fit the signature.
  nb::object call(const nb::tuple &positional, const nb::dict &named);
  /// For tracers, whose arrays are Views with no memory. Gives the source, and by parameter each
  /// scalar's value or each array's shape and strides.
  nb::tuple describe(const nb::dict &named);
  /// After tuning, the kernels that were found before may have an outdated schedule.
  void forget();

private:
  struct Entry;
  /// With the schedule.
  using Key = std::pair<AttentionSpec, std::string>;

  nb::object run(std::span<const nb::handle> objects);
  std::shared_ptr<const Entry> find(const AttentionSpec &spec, std::string_view schedule);

  Jit jit_;
  std::map<Key, std::shared_ptr<const Entry>> kernels_;
  /// Layer after layer asks for the same kernel.
  std::shared_ptr<const Entry> latest_;
};

} // namespace treadle::python
