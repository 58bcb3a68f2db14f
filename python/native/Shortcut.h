// Python takes a microsecond to fill in the 28 defaults of treadle.attention, so most calls go
// round its body. It stays a Python function, which torch.compile can trace and help() can show.
#pragma once

#include "python/native/Attention.h"

#include <functional>

namespace treadle::python {

/// Gives `function` an entry that tries `attention()` first. Before Python 3.12, calls that come
/// straight from Python code do not use it.
void installShortcut(nb::handle function, std::function<Attention &()> attention);

} // namespace treadle::python
