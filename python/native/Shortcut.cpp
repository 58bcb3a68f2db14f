#include "python/native/Shortcut.h"

#include "python/native/Errors.h"

namespace treadle::python {
namespace {

vectorcallfunc runBody = nullptr;
// Never freed: the interpreter may be gone by the time that statics are.
const std::function<Attention &()> *findAttention = nullptr;

bool isExporting() {
  static PyObject *const moduleName = PyUnicode_InternFromString("torch.compiler");
  static PyObject *const flagName = PyUnicode_InternFromString("_is_exporting_flag");
  static nb::handle ask;
  static nb::handle globals;
  if (!ask.is_valid()) {
    const nb::handle compiler = PyDict_GetItem(PyImport_GetModuleDict(), moduleName);
    if (!compiler.is_valid() || !nb::hasattr(compiler, "is_exporting"))
      return false;
    globals = nb::getattr(compiler, "__dict__").release();
    ask = nb::getattr(compiler, "is_exporting").release();
  }
  // The function only returns this flag, in the versions that have it, and its frame takes 0.1 us.
  if (const PyObject *flag = PyDict_GetItem(globals.ptr(), flagName))
    return flag == Py_True;
  return ask().is(Py_True);
}

/// torch.compile hooks the running of frames, and torch.export runs the body on fake tensors.
bool mayBeTraced() {
  return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) !=
             _PyEval_EvalFrameDefault ||
         isExporting();
}

nb::object tryAttention(PyObject *const *arguments, size_t positional, PyObject *keywords) {
  try {
    return mayBeTraced() ? nb::object()
                         : (*findAttention)().tryCall(arguments, positional, keywords);
  } catch (const Error &error) {
    raiseInPython(error);
    throw nb::python_error();
  }
}

PyObject *enter(PyObject *function, PyObject *const *arguments, size_t countAndFlag,
                PyObject *keywords) noexcept {
  try {
    if (nb::object result = tryAttention(arguments, PyVectorcall_NARGS(countAndFlag), keywords);
        result.is_valid())
      return result.release().ptr();
  } catch (nb::python_error &error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc &) {
    return PyErr_NoMemory();
  } catch (const std::exception &error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
  return runBody(function, arguments, countAndFlag, keywords);
}

} // namespace

void installShortcut(nb::handle function, std::function<Attention &()> attention) {
  if (!PyFunction_Check(function.ptr()))
    throw Error(ErrorKind::Internal, "only a Python function can have a shortcut");
  auto *object = reinterpret_cast<PyFunctionObject *>(function.ptr());
  if (object->vectorcall != enter)
    runBody = object->vectorcall;
  findAttention = new std::function(std::move(attention));
#if PY_VERSION_HEX >= 0x030C0000
  PyFunction_SetVectorcall(object, enter);
#else
  object->vectorcall = enter;
#endif
}

} // namespace treadle::python
