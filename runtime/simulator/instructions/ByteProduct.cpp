// docs/simulator.md states the arithmetic. Every float operation here is exact, or gives a value
// too small to survive the truncation that follows it.
#include "runtime/simulator/instructions/ByteProduct.h"

#include "runtime/Numeric.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace treadle::runtime::sim {
namespace {

// Floats, Ints and Words have one value for each lane of a quad, and Shorts one for each column.
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using Shorts = int16_t __attribute__((vector_size(16)));
constexpr int quadLanes = 4;
constexpr int quads = warpSize / quadLanes;

/// A row's sums in the even columns of a panel, and in the odd ones.
using Sums = std::array<Words, 2>;
using Panel = ByteProduct::Panel;

constexpr int keptFractionBits = 13;
constexpr int fractionBits = 23;
constexpr int bias = 127;
constexpr uint32_t canonicalNan = 0x7fffffff;

/// Exponents that put a product with such a factor below, or above, those of all floats.
constexpr int16_t zeroExponent = -1000;
constexpr int16_t nonFiniteExponent = 4000;

struct Element {
  float value;
  int16_t exponent;
};
using Elements = std::array<Element, 256>;

Elements tabulateFloats(DType dtype, int leastExponent) {
  Elements elements;
  for (size_t bits = 0; bits < elements.size(); ++bits) {
    const auto value = static_cast<float>(fromBits(dtype, bits));
    const int exponent = value == 0              ? zeroExponent
                         : !std::isfinite(value) ? nonFiniteExponent
                                                 : std::max(std::ilogb(value), leastExponent);
    elements[bits] = {value, static_cast<int16_t>(exponent)};
  }
  return elements;
}

Elements tabulateIntegers(int least) {
  Elements elements;
  for (int value = least; value < least + 256; ++value)
    elements[value & 0xff] = {static_cast<float>(value), 0};
  return elements;
}

const Elements &elementsOf(ByteFormat format) {
  static const Elements tables[] = {tabulateFloats(DType::E4M3, -6),
                                    tabulateFloats(DType::E5M2, -14), tabulateIntegers(-128),
                                    tabulateIntegers(0)};
  return tables[static_cast<int>(format)];
}

template <typename Vector>
Vector load(const void *address) {
  Vector vector;
  std::memcpy(&vector, address, sizeof vector);
  return vector;
}

/// A row of A, with each element in every lane.
struct SpreadRow {
  Floats values[byteDepth];
  Shorts exponents[byteDepth];

  Floats times(const Panel &panel, int k, int odd) const {
    return values[k] * load<Floats>(&panel.values[k][quadLanes * odd]);
  }
};

Ints truncated(Floats values) { return __builtin_convertvector(values, Ints); }

Floats powerOfTwo(Ints exponents) {
  return std::bit_cast<Floats>((exponents + bias) << fractionBits);
}

template <typename Vector>
Vector greater(Vector a, Vector b) {
  return a > b ? a : b;
}

std::array<Floats, 2> plainSums(const SpreadRow &row, const Panel &panel) {
  // Four chains, so that no addition waits for the last.
  Floats sums[4] = {};
  for (int k = 0; k < byteDepth; k += 2) {
    sums[0] += row.times(panel, k, 0);
    sums[1] += row.times(panel, k, 1);
    sums[2] += row.times(panel, k + 1, 0);
    sums[3] += row.times(panel, k + 1, 1);
  }
  return {sums[0] + sums[2], sums[1] + sums[3]};
}

/// The products' sum is under 2^21, so a float holds it.
Sums integerSums(const SpreadRow &row, const Panel &panel, Sums addends) {
  const auto sums = plainSums(row, panel);
  for (const int odd : {0, 1})
    addends[odd] += std::bit_cast<Words>(truncated(sums[odd]));
  return addends;
}

/// The greatest exponent among each sum's terms, which is above `bias` if one is not finite.
std::array<Ints, 2> topExponents(const SpreadRow &row, const Panel &panel, const Sums &addends) {
  Shorts tops = Shorts{} + int16_t{1 - bias};
#pragma GCC unroll 8
  for (int k = 0; k < byteDepth; ++k)
    tops = greater(tops, row.exponents[k] + load<Shorts>(panel.exponents[k]));
  const auto exponents = [](Words bits) {
    return std::bit_cast<Ints>(bits >> fractionBits & 0xff) - bias;
  };
  return {greater(Ints{tops[0], tops[1], tops[2], tops[3]}, exponents(addends[0])),
          greater(Ints{tops[4], tops[5], tops[6], tops[7]}, exponents(addends[1]))};
}

/// Sums in units of 2^(top - 13). `screen` must replace what is not finite.
template <typename Screen>
Words alignedSum(const SpreadRow &row, const Panel &panel, int odd, Floats addend, Ints top,
                 Screen screen) {
  constexpr float unitsInOne = 1 << keptFractionBits;
  // Under 2^-64 every product is zero, and the true scale could overflow.
  const Floats scale = powerOfTwo(keptFractionBits - greater(top, Ints{} - 64));
  Ints units = truncated(screen(addend) / powerOfTwo(top) * unitsInOne);
#pragma GCC unroll 8
  for (int k = 0; k < byteDepth; ++k)
    units += truncated(screen(row.times(panel, k, odd)) * scale);
  const Words kept = std::bit_cast<Words>(__builtin_convertvector(units, Floats)) &
                     ~0U << (fractionBits - keptFractionBits);
  return std::bit_cast<Words>(std::bit_cast<Floats>(kept) / unitsInOne * powerOfTwo(top));
}

Sums narrowSums(const SpreadRow &row, const Panel &panel, Sums sums) {
  const auto tops = topExponents(row, panel, sums);
  for (const int odd : {0, 1}) {
    const auto addend = std::bit_cast<Floats>(sums[odd]);
    const Ints finite = tops[odd] <= bias;
    if (std::bit_cast<std::array<int64_t, 2>>(finite) == std::array<int64_t, 2>{-1, -1}) {
      sums[odd] = alignedSum(row, panel, odd, addend, tops[odd], [](Floats x) { return x; });
      continue;
    }
    sums[odd] = alignedSum(row, panel, odd, addend, tops[odd] & finite,
                           [&](Floats x) { return finite ? x : Floats{}; });
    const Floats plain = plainSums(row, panel)[odd] + addend;
    for (int lane = 0; lane < quadLanes; ++lane)
      if (const float value = plain[lane]; finite[lane] == 0)
        sums[odd][lane] = std::isnan(value) ? canonicalNan : std::bit_cast<uint32_t>(value);
  }
  return sums;
}

} // namespace

ByteRows readByteRows(const Warp &warp, const Operand *registers) {
  ByteRows rows;
  constexpr int half = byteDepth / 2;
  for (int r = 0; r < 4; ++r)
    for (int quad = 0; quad < quads; ++quad)
      std::memcpy(&rows[quad + quads * (r % 2)][half * (r / 2)],
                  &warp.row(registers[r])[quadLanes * quad], half);
  return rows;
}

ByteProduct::ByteProduct(ByteFormat left, ByteFormat right, bool negates,
                         std::span<const ByteLine> columns)
    : left_(left), negates_(negates), panels_(columns.size() / panelColumns) {
  const Elements &elements = elementsOf(right);
  for (size_t column = 0; column < columns.size(); ++column) {
    Panel &panel = panels_[column / panelColumns];
    const size_t place = column % 2 * quadLanes + column % panelColumns / 2;
    for (int k = 0; k < byteDepth; ++k) {
      const Element element = elements[columns[column][k]];
      panel.values[k][place] = element.value;
      panel.exponents[k][place] = element.exponent;
    }
  }
}

void ByteProduct::multiplyAdd(Warp &warp, const ByteRows &left, bool accumulates,
                              const Operand *sums) const {
  const Elements &elements = elementsOf(left_);
  const bool isInteger = left_ == ByteFormat::S8 || left_ == ByteFormat::U8;
  for (int row = 0; row < productRows; ++row) {
    SpreadRow spread;
    for (int k = 0; k < byteDepth; ++k) {
      const Element element = elements[left[row][k]];
      spread.values[k] = Floats{1, 1, 1, 1} * (negates_ ? -element.value : element.value);
      spread.exponents[k] = Shorts{} + element.exponent;
    }
    const Operand *pair = sums + 2 * (row / quads);
    for (const Panel &panel : panels_) {
      const auto place = [&](int odd) { return &warp.target(pair[odd])[row % quads * quadLanes]; };
      const Sums addends =
          accumulates ? Sums{load<Words>(place(0)), load<Words>(place(1))} : Sums{};
      const Sums results =
          isInteger ? integerSums(spread, panel, addends) : narrowSums(spread, panel, addends);
      for (const int odd : {0, 1})
        std::memcpy(place(odd), &results[odd], sizeof(Words));
      pair += 4;
    }
  }
}

} // namespace treadle::runtime::sim
