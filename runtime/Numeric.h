// Exact host conversions between double and every DType. A float widens to double without loss.
#pragma once

#include "treadle/tensor.h"

namespace treadle {

enum class Rounding : uint8_t { NearestEven, TowardZero };

bool isFloat(DType dtype);

/// The greatest finite value.
double maxValue(DType dtype);

/// The value of an element whose bytes are the low ones of `bits`. Only i64 can be rounded.
double fromBits(DType dtype, uint64_t bits);

/// The bytes of `value`, rounded once, in the low end of the result.
///
/// Integers and 8-bit floats saturate, from infinity too. Wider floats overflow as in IEEE 754.
/// NaN stays NaN (for 8 and 16 bits, all ones but the sign, as on a GPU), or becomes the integer 0.
uint64_t toBits(DType dtype, double value, Rounding rounding = Rounding::NearestEven);

/// `value` as it would read back after being stored.
inline double roundTo(DType dtype, double value, Rounding rounding = Rounding::NearestEven) {
  return fromBits(dtype, toBits(dtype, value, rounding));
}

/// These three take any alignment.
double loadElement(DType dtype, const void *address);
void storeElement(DType dtype, void *address, double value);
/// Exact for every integer dtype and bool.
int64_t loadInteger(DType dtype, const void *address);

} // namespace treadle
