// Everything in Treadle's C++ API. A program that only loads bundles needs just treadle/runtime.h.
#pragma once

#include "treadle/error.h"
#include "treadle/jit.h"
#include "treadle/kernel.h"
#include "treadle/ops.h"
#include "treadle/runtime.h"
#include "treadle/source.h"
#include "treadle/tensor.h"
