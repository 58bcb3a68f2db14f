// Treadle's errors as the exceptions of treadle/_errors.py.
#pragma once

#include "treadle/error.h"

namespace treadle::python {

/// Sets Python's error indicator.
void raiseInPython(const Error &error);

} // namespace treadle::python
