// One call from Python: it borrows the arrays, finds the stream, allocates results and launches.
#pragma once

#include "python/native/View.h"
#include "treadle/kernel.h"

namespace treadle::python {

/// The keywords that every call takes, as Python gave them. Each may be None.
struct CallKeywords {
  nb::handle stream;
  nb::handle workspace;
  nb::handle backend;
  nb::handle target;
  nb::handle checkValues;
};

/// The first array that it sees decides the stream and the type of the results.
class Call {
public:
  explicit Call(const CallKeywords &keywords);

  Tensor tensor(std::string_view name, nb::handle array, bool written = false);
  /// None, a number or an array.
  Argument argument(std::string_view name, nb::handle value, bool written = false);
  /// Allocates the result at `index`, and puts it in `arguments`.
  nb::object allocate(const Kernel &kernel, size_t index, std::span<Argument> arguments);
  /// `spec` is the kernel's text, or None.
  void run(const Kernel &kernel, nb::handle spec, std::span<const Argument> arguments);

private:
  Tensor viewByTable(std::string_view name, nb::handle array, bool isFirst);
  Tensor viewInPython(std::string_view name, nb::handle array, bool isFirst, bool written);
  void takeWorkspace();

  CallKeywords keywords_;
  CallOptions options_;
  nb::handle first_;
  const dlpack::ExchangeTable *table_ = nullptr;
  int device_ = Tensor::host;
  std::vector<nb::object> borrowed_;
};

/// Runs `function` with this thread's calls not launched, and compiled only if `compiles`.
/// Gives the greatest workspace that one of them needs, and the spec of the last.
nb::tuple rehearse(nb::handle function, bool compiles);

/// Empty for None.
std::string_view textOf(std::string_view name, nb::handle value);
bool flagOf(std::string_view name, nb::handle value);

/// Other threads run meanwhile: any call into Treadle may compile.
template <typename Function>
auto withoutGil(Function function) {
  nb::gil_scoped_release release;
  return function().value();
}

} // namespace treadle::python
