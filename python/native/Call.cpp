#include "python/native/Call.h"

#include <nanobind/stl/string_view.h>

namespace treadle::python {
namespace {

struct Rehearsal {
  bool compiles = false;
  size_t workspaceBytes = 0;
  nb::object spec = nb::none();
};

/// Set while this thread rehearses.
thread_local Rehearsal *rehearsal = nullptr;

/// A function of treadle/_arrays.py, which knows the frameworks.
nb::object helper(const char *name) { return nb::module_::import_("treadle._arrays").attr(name); }

std::string_view typeName(nb::handle value) { return Py_TYPE(value.ptr())->tp_name; }

void *toPointer(nb::handle address) {
  return reinterpret_cast<void *>(nb::cast<uintptr_t>(address));
}

int64_t toInteger(std::string_view name, nb::handle value) {
  int64_t integer = 0;
  if (!nb::try_cast(value, integer))
    refuse("'{}' does not fit in 64 bits", name);
  return integer;
}

} // namespace

std::string_view textOf(std::string_view name, nb::handle value) {
  std::string_view text;
  if (!value.is_none() && !nb::try_cast(value, text))
    refuse("'{}' must be a str, not {}", name, typeName(value));
  return text;
}

bool flagOf(std::string_view name, nb::handle value) {
  if (PyBool_Check(value.ptr()) || value.is_none())
    return value.ptr() == Py_True;
  if (!PyLong_Check(value.ptr()) && !typeName(value).starts_with("numpy.bool"))
    refuse("'{}' must be True or False, not {}", name, typeName(value));
  return PyObject_IsTrue(value.ptr()) == 1;
}

Call::Call(const CallKeywords &keywords) : keywords_(keywords) {
  if (!keywords.stream.is_none())
    options_.stream = toPointer(helper("stream_handle")(keywords.stream));
  if (!keywords.backend.is_none())
    options_.backend = parseBackend(textOf("backend", keywords.backend)).value();
  options_.target = textOf("target", keywords.target);
  options_.checkValues = flagOf("check_values", keywords.checkValues);
}

Tensor Call::tensor(std::string_view name, nb::handle array, bool written) {
  const dlpack::ExchangeTable *table = exchangeTableOf(array);
  bool isFirst = !first_.is_valid();
  if (isFirst) {
    first_ = array;
    table_ = table;
  }
  // An array of a second framework goes by __dlpack__, which makes our stream wait for its own.
  Tensor tensor = table && table == table_ ? viewByTable(name, array, isFirst)
                                           : viewInPython(name, array, isFirst, written);
  if (isFirst)
    device_ = tensor.device;
  return tensor;
}

Tensor Call::viewByTable(std::string_view name, nb::handle array, bool isFirst) {
  dlpack::dltensor source;
  if (table_->view(array.ptr(), &source) != 0)
    refuse("'{}' cannot be shared by DLPack: {}", name,
           nb::str(nb::python_error().value()).c_str());
  Tensor tensor = toTensor(name, source);
  // Asking takes as long as the view, and integers have no gradient.
  if (isFloat(tensor.dtype) && requiresGradient(array))
    helper("refuse_gradient")(name);
  if (isFirst && tensor.device != Tensor::host && keywords_.stream.is_none() &&
      table_->currentStream(nb::device::cuda::value, tensor.device, &options_.stream) != 0)
    throw nb::python_error();
  return tensor;
}

Tensor Call::viewInPython(std::string_view name, nb::handle array, bool isFirst, bool written) {
  if (isFirst && keywords_.stream.is_none())
    options_.stream = toPointer(helper("current_stream")(name, array));
  nb::object object = helper("view")(name, array, reinterpret_cast<uintptr_t>(options_.stream));
  const View &view = nb::cast<const View &>(object);
  if (written && !view.writable)
    refuse("'{}' is written by this call, but is read-only", name);
  borrowed_.push_back(object);
  return view.tensor;
}

Argument Call::argument(std::string_view name, nb::handle value, bool written) {
  if (value.is_none())
    return {};
  if (PyBool_Check(value.ptr()))
    return value.ptr() == Py_True;
  if (PyLong_Check(value.ptr()))
    return toInteger(name, value);
  if (PyFloat_Check(value.ptr()))
    return PyFloat_AsDouble(value.ptr());
  if (!exchangeTableOf(value)) {
    nb::object number = helper("plain_number")(value);
    if (!number.is_none())
      return argument(name, number);
  }
  return tensor(name, value, written);
}

nb::object Call::allocate(const Kernel &kernel, size_t index, std::span<Argument> arguments) {
  const std::string &name = kernel.parameters()[index].name;
  Tensor shape = kernel.resultShape(index, arguments).value();
  if (!first_.is_valid())
    refuse("'{}' must be given, because no other array says where it belongs", name);
  nb::object array = helper("empty")(std::string_view(name), first_, shapeOf(shape),
                                     nameOf(shape.dtype), keywords_.stream);
  arguments[index] = tensor(name, array);
  return array;
}

void Call::takeWorkspace() {
  Tensor memory = tensor("workspace", keywords_.workspace, true);
  if (memory.rank != 1 || (memory.shape[0] > 1 && memory.strides[0] != 1))
    refuse("'workspace' must be contiguous with one axis, but has shape {}", describeShape(memory));
  if (memory.device != device_)
    refuse("'workspace' is not on the device of the other arrays");
  // Null would ask for Treadle's own memory, which the caller has declined.
  alignas(16) static char nothing;
  options_.workspace = memory.shape[0] ? memory.data : &nothing;
  options_.workspaceBytes = memory.shape[0] * sizeOf(memory.dtype);
}

void Call::run(const Kernel &kernel, nb::handle spec, std::span<const Argument> arguments) {
  if (rehearsal) {
    rehearsal->spec = nb::borrow(spec);
    if (!rehearsal->compiles)
      return;
    size_t bytes = withoutGil([&] { return kernel.workspaceBytes(arguments, options_); });
    rehearsal->workspaceBytes = std::max(rehearsal->workspaceBytes, bytes);
    return;
  }
  if (!keywords_.workspace.is_none())
    takeWorkspace();
  withoutGil([&] { return kernel.call(arguments, options_); });
  if (!table_ && device_ != Tensor::host)
    helper("finish")(first_, reinterpret_cast<uintptr_t>(options_.stream));
}

nb::tuple rehearse(nb::handle function, bool compiles) {
  Rehearsal current{compiles};
  struct Restore {
    Rehearsal *previous;
    ~Restore() { rehearsal = previous; }
  } restore{std::exchange(rehearsal, &current)};
  function();
  return nb::make_tuple(current.workspaceBytes, current.spec);
}

} // namespace treadle::python
