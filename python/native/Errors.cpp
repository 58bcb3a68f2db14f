#include "python/native/Errors.h"

#include <nanobind/nanobind.h>

namespace treadle::python {
namespace {

namespace nb = nanobind;

const char *classOf(ErrorKind kind) {
  switch (kind) {
  case ErrorKind::Spec:
    return "SpecError";
  case ErrorKind::Argument:
    return "ArgumentError";
  case ErrorKind::Unsupported:
    return "UnsupportedError";
  case ErrorKind::Device:
    return "DeviceError";
  case ErrorKind::File:
    return "FileError";
  case ErrorKind::Internal:
    break;
  }
  return "InternalError";
}

/// Messages quote specs and paths, which need not be UTF-8.
nb::object decode(const std::string &text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), Py_ssize_t(text.size()), "replace"));
}

} // namespace

void raiseInPython(const Error &error) {
  nb::object type = nb::module_::import_("treadle._errors").attr(classOf(error.kind()));
  nb::object raised = type(decode(error.message()));
  if (const SourceLocation &location = error.location(); location.line > 0) {
    raised.attr("file") = decode(location.file);
    raised.attr("line") = location.line;
    raised.attr("column") = location.column;
  }
  PyErr_SetObject(type.ptr(), raised.ptr());
}

} // namespace treadle::python
