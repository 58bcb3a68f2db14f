// Evaluates a spec in f64 on host tensors. It shares nothing with the templates.
#pragma once

#include "compiler/Spec.h"

#include <span>

namespace treadle {

/// `arguments` follow `spec.interface().parameters`, have passed its checks, and have their
/// fallbacks filled in. A float result may be an f64 tensor, which receives it unrounded.
void runReference(const Spec &spec, std::span<const Argument> arguments);

} // namespace treadle
