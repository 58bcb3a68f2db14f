#include "compiler/lowering/Conversions.h"

#include <fmt/format.h>

#include <cmath>

using namespace mlir;

namespace treadle::lowering {
namespace {

bool isE4M3(Type type) { return isa<Float8E4M3FNType>(type); }

/// Bytes 0 and 1 of `word`, or bytes 2 and 3, as two f16.
Val pairToHalves(Emitter &e, Val word, Type from, bool upper) {
  if (from.isInteger()) {
    // The f16 with bits 0x6400 + n is 1024 + n.
    const bool isSigned = !from.isUnsignedInteger();
    const Val biased = permuteBytes(e, isSigned ? word ^ e.i32(0x80808080) : word, e.i32(0x64),
                                    upper ? 0x4342 : 0x4140);
    return e.purePtx("sub.f16x2 $0, $1, $2;", e.i32Type(),
                     {biased, isSigned ? 0x64806480 : 0x64006400});
  }
  if (isE4M3(from) && e.target().hasFp8Conversions)
    return e.purePtx(fmt::format("{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; "
                                 "cvt.rn.f16x2.e4m3x2 $0, h{:d}; }}",
                                 upper),
                     e.i32Type(), word);
  // e5m2 is the high byte of an f16.
  const Val high = permuteBytes(e, word, e.i32(0), upper ? 0x3424 : 0x1404);
  if (!isE4M3(from))
    return high;
  // Moved down a bit, e4m3 reads as an f16 that is 256 times too small. Its NaN needs one more bit.
  const Val magnitude = (high & 0x7f007f00) >> 1;
  const Val nanBit = (magnitude + 0x00800080) & 0x40004000;
  return e.purePtx("mul.f16x2 $0, $1, $2;", e.i32Type(),
                   {(high & e.i32(0x80008000)) | magnitude | nanBit, 0x5c005c00});
}

/// `(word & mask) ^ flips` in each half. As two operations on constants it would stay two.
Val maskAndFlip(Emitter &e, Val word, unsigned mask, unsigned flips) {
  return e.purePtx(
      fmt::format("lop3.b32 $0, $1, {:#x}, {:#x}, 0x6a;", mask * 0x10001, flips * 0x10001),
      e.i32Type(), word);
}

/// Of pairs. Before Hopper, bf16 has only fma.
Val addPairs(Emitter &e, Val a, Val b, Type type) {
  if (type.isF16() || e.target().isHopper)
    return e.purePtx(fmt::format("add.rn.{}x2 $0, $1, $2;", type.isF16() ? "f16" : "bf16"),
                     e.i32Type(), {a, b});
  return e.purePtx("fma.rn.bf16x2 $0, $1, $2, $3;", e.i32Type(), {a, e.i32(0x3f803f80), b});
}

/// The i8 in the low byte of each half, as bf16. The bits 0x4300 + n are 128 + n for seven bits of
/// n, and the sign bit there makes 256.
Val lowBytesToBf16(Emitter &e, Val word) {
  return addPairs(e, maskAndFlip(e, word, 0x7f, 0x4300), maskAndFlip(e, word, 0x80, 0xc300),
                  e.ir().getBF16Type());
}

bool widensByMasks(Type from, Type to) { return from.isSignlessInteger(8) && to.isBF16(); }

/// What cvt.rn.satfinite does, for targets that lack it.
Val softwareFp8(Emitter &e, Val value, Type to) {
  const int mantissa = isE4M3(to) ? 3 : 2;
  const int bias = isE4M3(to) ? 7 : 15;
  const int dropped = 23 - mantissa;
  const Val magnitude = min(abs(value), isE4M3(to) ? 448.0 : 57344.0);
  const Val bits = bitcast(magnitude, e.i32Type());
  const Val rounded = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped;
  const Val normal = rounded - ((127 - bias) << mantissa);
  // The addition rounds: the last bit of this constant is worth the smallest subnormal.
  const Val subnormal =
      bitcast(magnitude + std::ldexp(1.0, 1 - bias + dropped), e.i32Type()) & 0xff;
  const Val sign = (bitcast(value, e.i32Type()) >> 24) & 0x80;
  const Val finite = sign | select(magnitude < std::ldexp(1.0, 1 - bias), subnormal, normal);
  return select(value == value, finite, 0x7f); // NOLINT(misc-redundant-expression)
}

/// Two elements in the low 16 bits, or in all 32.
Val packPair(Emitter &e, Val low, Val high, Type to) {
  if (to.isF16() || to.isBF16())
    return e.purePtx(fmt::format("cvt.rn.{}x2.f32 $0, $2, $1;", to.isF16() ? "f16" : "bf16"),
                     e.i32Type(), {low, high});
  if (to.isInteger()) {
    const auto byte = [&](Val value) {
      return e.purePtx("cvt.rni.sat.s8.f32 $0, $1;", e.i32Type(), value);
    };
    return permuteBytes(e, byte(low), byte(high), 0x40);
  }
  if (!e.target().hasFp8Conversions)
    return softwareFp8(e, low, to) | softwareFp8(e, high, to) << 8;
  return e.purePtx(fmt::format("{{ .reg .b16 h; cvt.rn.satfinite.{}x2.f32 h, $2, $1; "
                               "cvt.u32.u16 $0, h; }}",
                               isE4M3(to) ? "e4m3" : "e5m2"),
                   e.i32Type(), {low, high});
}

Val elementOf(Emitter &e, Val word, Type element, int index) {
  const bool odd = index % 2 == 1;
  if (element.isBF16())
    return bitcast(odd ? word & e.i32(0xffff0000) : word << 16, e.f32Type());
  if (element.isInteger(16))
    return e.purePtx("cvt.rn.f32.s16 $0, $1;", e.f32Type(), odd ? word >> 16 : word);
  const Val halves = element.isF16() ? word : pairToHalves(e, word, element, index >= 2);
  return e.purePtx(
      fmt::format("{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; cvt.f32.f16 $0, h{:d}; }}", odd),
      e.f32Type(), halves);
}

} // namespace

Val permuteBytes(Emitter &e, Val low, Val high, int selector) {
  return e.purePtx(fmt::format("prmt.b32 $0, $1, $2, {:#x};", selector), e.i32Type(), {low, high});
}

Registers unpack(Emitter &e, Val word, Type element, int count) {
  Registers values;
  for (int index = 0; index < count; ++index)
    values.push_back(elementOf(e, word, element, index));
  return values;
}

Val pack(Emitter &e, ArrayRef<Val> values, Type element) {
  // In this form ptxas lets the second conversion join the halves.
  if (values.size() == 4 && !element.isInteger() && e.target().hasFp8Conversions)
    return e.purePtx(
        fmt::format("{{ .reg .b16 h<2>; cvt.rn.satfinite.{0}x2.f32 h0, $2, $1; "
                    "cvt.rn.satfinite.{0}x2.f32 h1, $4, $3; mov.b32 $0, {{h0, h1}}; }}",
                    isE4M3(element) ? "e4m3" : "e5m2"),
        e.i32Type(), values);
  const Val first = packPair(e, values[0], values[values.size() > 1 ? 1 : 0], element);
  if (values.size() <= 2)
    return first;
  return permuteBytes(e, first, packPair(e, values[2], values[3], element), 0x5410);
}

std::array<Val, 2> widenBytes(Emitter &e, Val word, Type from, Type to) {
  const auto widen = [&](bool upper) {
    if (widensByMasks(from, to))
      return lowBytesToBf16(e, permuteBytes(e, word, word, upper ? 0x3322 : 0x1100));
    const Val halves = pairToHalves(e, word, from, upper);
    return to.isF16() ? halves : pack(e, unpack(e, halves, e.ir().getF16Type(), 2), to);
  };
  return {widen(false), widen(true)};
}

std::array<Val, 2> widenAlternateBytes(Emitter &e, Val word, Type from, Type to) {
  if (widensByMasks(from, to))
    return {lowBytesToBf16(e, word), lowBytesToBf16(e, word >> 8)};
  return widenBytes(e, permuteBytes(e, word, word, 0x3120), from, to);
}

Val widenNibbles(Emitter &e, Val word, int first, Type to) {
  // These bits are 1,032 in f16 and 136 in bf16, where the last bit is worth 1. Flipping a nibble's
  // sign adds 8 to it.
  const unsigned bias = to.isF16() ? 0x6408 : 0x4308;
  return addPairs(e, maskAndFlip(e, first == 0 ? word : word >> 4 * first, 0xf, bias),
                  e.i32((bias | 0x8000) * 0x10001), to);
}

} // namespace treadle::lowering
