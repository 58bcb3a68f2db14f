#include "tests/unit/frontend/Harness.h"

namespace treadle::testing {
namespace {

TEST(Numeric, EveryValueAndMidpointOfANarrowFloatRoundsRightly) {
  for (const DType dtype : {DType::F16, DType::BF16, DType::E4M3, DType::E5M2}) {
    const uint64_t sign = uint64_t{1} << (8 * sizeOf(dtype) - 1);
    for (uint64_t bits = 0; bits < toBits(dtype, maxValue(dtype)); ++bits) {
      const double low = fromBits(dtype, bits);
      const double high = fromBits(dtype, bits + 1);
      const double middle = (low + high) / 2;
      ASSERT_EQ(toBits(dtype, -low), bits | sign);
      ASSERT_EQ(toBits(dtype, middle), bits + bits % 2);
      // Rounding through f32 first would take these two to the midpoint.
      ASSERT_EQ(toBits(dtype, std::nextafter(middle, low)), bits);
      ASSERT_EQ(toBits(dtype, std::nextafter(middle, high)), bits + 1);
      ASSERT_EQ(toBits(dtype, std::nextafter(high, low), Rounding::TowardZero), bits);
    }
    EXPECT_TRUE(std::isnan(roundTo(dtype, nan)));
  }
}

TEST(Numeric, FormatsHaveTheirRanges) {
  EXPECT_EQ(maxValue(DType::F16), 65504);
  EXPECT_EQ(fromBits(DType::F16, 1), std::ldexp(1, -24));
  EXPECT_EQ(fromBits(DType::BF16, 0x3fc0), 1.5);
  EXPECT_EQ(fromBits(DType::E4M3, 1), std::ldexp(1, -9));
  EXPECT_EQ(roundTo(DType::F16, 65520), inf);
  EXPECT_EQ(roundTo(DType::E4M3, inf), 448);
  EXPECT_EQ(roundTo(DType::E5M2, -inf), -57344);
  EXPECT_EQ(fromBits(DType::E5M2, 0x7c), inf);
  EXPECT_EQ(roundTo(DType::I8, -128.6), -128);
  EXPECT_EQ(roundTo(DType::I8, nan), 0);
  EXPECT_EQ(toBits(DType::I64, 1e30), uint64_t{INT64_MAX});
}

} // namespace
} // namespace treadle::testing
