// The rules of the 8-bit products, one at a time, on sums that can be worked out on paper.
#include "tests/unit/simulator/Harness.h"

#include <fmt/format.h>

#include <bit>

namespace treadle::test {
namespace {

/// The addend plus eight times the dot product of the four bytes of `a` and those of `b`.
uint32_t dot(std::string_view types, uint32_t a, uint32_t b, uint32_t addend) {
  const std::string body = fmt::format(R"(
    mad.lo.u32 %r0, %t, 4, %s; st.shared.b32 [%r0], {2}; fence.proxy.async; bar.sync 0;
    cvt.u64.u32 %d0, %s; shr.u64 %d0, %d0, 4; mov.b32 %r8, {1};
    mov.b32 %r4, {3}; mov.b32 %r5, {3}; mov.b32 %r6, {3}; mov.b32 %r7, {3};
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k32.{0} {{%r4, %r5, %r6, %r7}}, {{%r8, %r8, %r8, %r8}},
      %d0, 1{4};
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; st.global.b32 [%mine], %r4;)",
                                       types, a, b, addend, types[0] == 'f' ? ", 1, 1" : "");
  return simulate({body, 128})[0];
}

float floatDot(const std::string &formats, uint32_t a, uint32_t b, float addend) {
  return std::bit_cast<float>(dot("f32." + formats, a, b, std::bit_cast<uint32_t>(addend)));
}

// In e4m3.
constexpr uint32_t one = 0x38;
constexpr uint32_t oneAndAHalf = 0x3c;
constexpr uint32_t minus = 0x80;

TEST(ByteProduct, EachOperandHasItsOwnFormat) {
  EXPECT_EQ(floatDot("e4m3.e5m2", 0x3c, 0x40, 0), 8 * 1.5 * 2);
  EXPECT_EQ(floatDot("e5m2.e4m3", 0x3c, 0x40, 0), 8 * 1 * 2);
  EXPECT_EQ(dot("s32.s8.u8", 0xff, 0xfe, 5), static_cast<uint32_t>(5 + 8 * -1 * 254));
  EXPECT_EQ(dot("s32.u8.s8", 0xff, 0xfe, 5), static_cast<uint32_t>(5 + 8 * 255 * -2));
}

TEST(ByteProduct, EachTermIsCutThirteenBitsBelowTheGreatest) {
  EXPECT_EQ(floatDot("e4m3.e4m3", oneAndAHalf, one, 4096), 4096 + 12);
  EXPECT_EQ(floatDot("e4m3.e4m3", oneAndAHalf, one, 8192), 8192 + 8);
  EXPECT_EQ(floatDot("e4m3.e4m3", oneAndAHalf | minus, one, 8192), 8192 - 8);
  EXPECT_EQ(floatDot("e4m3.e4m3", oneAndAHalf, one, 16384), 16384);
}

TEST(ByteProduct, TheSumIsCutToThirteenFractionBits) {
  EXPECT_EQ(floatDot("e4m3.e4m3", one, one, 16383), 16390);
  EXPECT_EQ(floatDot("e4m3.e4m3", 0, 0, 1 + 0x1p-13F + 0x1p-14F), 1 + 0x1p-13F);
}

TEST(ByteProduct, InfinityTimesZeroIsNan) {
  EXPECT_EQ(dot("f32.e5m2.e4m3", 0x7c, one, 0), 0x7f800000U);
  EXPECT_EQ(dot("f32.e5m2.e4m3", 0x7c, 0, 0), 0x7fffffffU);
}

} // namespace
} // namespace treadle::test
