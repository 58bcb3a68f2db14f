#include "runtime/Numeric.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace treadle {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int doubleMantissaBits = 52;
constexpr int doubleBias = 1023;
constexpr double infinity = std::numeric_limits<double>::infinity();

struct FloatFormat {
  int exponentBits;
  int mantissaBits;
  /// The bits of the greatest finite value. Infinity, if there is one, comes next.
  uint64_t maxFinite;
  bool hasInfinity;
  bool saturates;

  constexpr int bias() const { return (1 << (exponentBits - 1)) - 1; }
  constexpr uint64_t signBit() const { return uint64_t{1} << (exponentBits + mantissaBits); }
};

constexpr FloatFormat f32Format{8, 23, 0x7f7fffff, true, false};
constexpr FloatFormat f16Format{5, 10, 0x7bff, true, false};
constexpr FloatFormat bf16Format{8, 7, 0x7f7f, true, false};
constexpr FloatFormat e4m3Format{4, 3, 0x7e, false, true};
constexpr FloatFormat e5m2Format{5, 2, 0x7b, true, true};

double powerOfTwo(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + doubleBias) << doubleMantissaBits);
}

double decodeFloat(const FloatFormat &format, uint64_t bits) {
  const uint64_t magnitude = bits & (format.signBit() - 1);
  const double sign = (bits & format.signBit()) != 0 ? -1.0 : 1.0;
  if (magnitude > format.maxFinite)
    return format.hasInfinity && magnitude == format.maxFinite + 1
               ? sign * infinity
               : std::numeric_limits<double>::quiet_NaN();
  const int exponent = std::max(static_cast<int>(magnitude >> format.mantissaBits), 1);
  const uint64_t significand =
      magnitude - (static_cast<uint64_t>(exponent - 1) << format.mantissaBits);
  return sign * static_cast<double>(significand) *
         powerOfTwo(exponent - format.bias() - format.mantissaBits);
}

uint64_t encodeFloat(const FloatFormat &format, double value, Rounding rounding) {
  if (std::isnan(value))
    return format.signBit() - 1;
  const uint64_t sign = std::signbit(value) ? format.signBit() : 0;
  if (std::isinf(value))
    return sign | (format.maxFinite + (format.saturates ? 0 : 1));

  const auto bits = std::bit_cast<uint64_t>(std::fabs(value));
  const int exponent = static_cast<int>(bits >> doubleMantissaBits) - doubleBias;
  const int storedExponent = std::max(exponent, 1 - format.bias());
  const int dropped = doubleMantissaBits - format.mantissaBits + storedExponent - exponent;
  if (dropped > doubleMantissaBits + 1)
    return sign;

  constexpr uint64_t leadingOne = uint64_t{1} << doubleMantissaBits;
  uint64_t significand = (bits & (leadingOne - 1)) | leadingOne;
  if (rounding == Rounding::NearestEven)
    significand += (uint64_t{1} << (dropped - 1)) - 1 + ((significand >> dropped) & 1);
  // The leading one, and a carry out of the mantissa, both add to the exponent.
  const uint64_t magnitude =
      (static_cast<uint64_t>(storedExponent + format.bias() - 1) << format.mantissaBits) +
      (significand >> dropped);
  const bool overflowsToInfinity = !format.saturates && rounding == Rounding::NearestEven;
  return sign | std::min(magnitude, format.maxFinite + (overflowsToInfinity ? 1 : 0));
}

template <typename Integer>
uint64_t encodeInteger(double value, Rounding rounding) {
  using Limits = std::numeric_limits<Integer>;
  const double whole =
      rounding == Rounding::NearestEven ? std::nearbyint(value) : std::trunc(value);
  Integer result = 0;
  if (whole >= static_cast<double>(Limits::max()))
    result = Limits::max();
  else if (whole <= static_cast<double>(Limits::min()))
    result = Limits::min();
  else if (!std::isnan(whole))
    result = static_cast<Integer>(whole);
  return static_cast<std::make_unsigned_t<Integer>>(result);
}

int64_t decodeInteger(DType dtype, uint64_t bits) {
  switch (dtype) {
  case DType::Bool:
    return static_cast<uint8_t>(bits) != 0 ? 1 : 0;
  case DType::U8:
    return static_cast<uint8_t>(bits);
  default: {
    const int unused = 64 - 8 * sizeOf(dtype);
    return static_cast<int64_t>(bits << unused) >> unused;
  }
  }
}

uint64_t loadBits(DType dtype, const void *address) {
  uint64_t bits = 0;
  std::memcpy(&bits, address, sizeOf(dtype));
  return bits;
}

} // namespace

bool isFloat(DType dtype) {
  return dtype == DType::F16 || dtype == DType::BF16 || dtype == DType::F32 ||
         dtype == DType::F64 || dtype == DType::E4M3 || dtype == DType::E5M2;
}

double maxValue(DType dtype) {
  return roundTo(dtype, std::numeric_limits<double>::max(), Rounding::TowardZero);
}

double fromBits(DType dtype, uint64_t bits) {
  switch (dtype) {
  case DType::F64:
    return std::bit_cast<double>(bits);
  case DType::F32:
    return std::bit_cast<float>(static_cast<uint32_t>(bits));
  case DType::F16:
    return decodeFloat(f16Format, bits);
  case DType::BF16:
    return decodeFloat(bf16Format, bits);
  case DType::E4M3:
    return decodeFloat(e4m3Format, bits);
  case DType::E5M2:
    return decodeFloat(e5m2Format, bits);
  default:
    return static_cast<double>(decodeInteger(dtype, bits));
  }
}

uint64_t toBits(DType dtype, double value, Rounding rounding) {
  switch (dtype) {
  case DType::Bool:
    return value != 0 ? 1 : 0;
  case DType::I8:
    return encodeInteger<int8_t>(value, rounding);
  case DType::U8:
    return encodeInteger<uint8_t>(value, rounding);
  case DType::I16:
    return encodeInteger<int16_t>(value, rounding);
  case DType::I32:
    return encodeInteger<int32_t>(value, rounding);
  case DType::I64:
    return encodeInteger<int64_t>(value, rounding);
  case DType::F16:
    return encodeFloat(f16Format, value, rounding);
  case DType::BF16:
    return encodeFloat(bf16Format, value, rounding);
  case DType::F32:
    return encodeFloat(f32Format, value, rounding);
  case DType::E4M3:
    return encodeFloat(e4m3Format, value, rounding);
  case DType::E5M2:
    return encodeFloat(e5m2Format, value, rounding);
  case DType::F64:
    break;
  }
  return std::bit_cast<uint64_t>(value);
}

double loadElement(DType dtype, const void *address) {
  return fromBits(dtype, loadBits(dtype, address));
}

void storeElement(DType dtype, void *address, double value) {
  const uint64_t bits = toBits(dtype, value);
  std::memcpy(address, &bits, sizeOf(dtype));
}

int64_t loadInteger(DType dtype, const void *address) {
  return decodeInteger(dtype, loadBits(dtype, address));
}

} // namespace treadle
