// TMA and the matrix instructions. No case knows a layout: each fills memory and registers with
// numbers, runs one instruction, and writes out what it finds.
#include "runtime/Numeric.h"
#include "tests/unit/simulator/ByteOperands.h"

#include <fmt/format.h>

#include <bit>
#include <sstream>

namespace treadle::test {
namespace {

/// Pairs of whole numbers from -4 to 4, so that every sum is exact in any order.
Words smallNumbers(DType dtype, size_t words) {
  Noise noise;
  const auto one = [&] { return toBits(dtype, static_cast<double>(noise.next() % 9) - 4); };
  Words result(words);
  for (uint32_t &word : result) {
    word = one();
    word |= one() << 16;
  }
  return result;
}

/// Each 16-bit element holds its own index.
Words numberedElements(size_t words) {
  Words result(words);
  for (uint32_t i = 0; i < words; ++i)
    result[i] = 2 * i | (2 * i + 1) << 16;
  return result;
}

std::string registerList(int first, int count) {
  std::string list;
  for (int i = first; i < first + count; ++i)
    list += fmt::format("{}%r{}", i == first ? "{" : ", ", i);
  return list + "}";
}

/// Runs `line` for each word of `bytes`, with its shared address in %r1 and its offset in %d0.
std::string forEachWord(int bytes, int threads, std::string_view line) {
  return fmt::format(R"({{ shl.b32 %r0, %t, 2;
    WORD: add.u32 %r1, %r0, %s; cvt.u64.u32 %d0, %r0; {}
    add.u32 %r0, %r0, {}; setp.lt.u32 %p0, %r0, {}; @%p0 bra WORD; }}
    fence.proxy.async; bar.sync 0;
  )",
                     line, 4 * threads, bytes);
}

std::string fillShared(int bytes, int threads) {
  return forEachWord(bytes, threads,
                     "add.u64 %d0, %d0, %in; ld.global.b32 %r2, [%d0]; st.shared.b32 [%r1], %r2;");
}

std::string dumpShared(int bytes) {
  return forEachWord(bytes, 32,
                     "add.u64 %d0, %d0, %out; ld.shared.b32 %r2, [%r1]; st.global.b32 [%d0], %r2;");
}

std::string loadRegisters(int first, int count, int threads, int offset = 0) {
  std::string text = "mad.wide.u32 %d0, %t, 4, %in;\n";
  for (int i = 0; i < count; ++i)
    text += fmt::format("ld.global.b32 %r{}, [%d0+{}];\n", first + i, offset + 4 * threads * i);
  return text;
}

/// Four sums to a word, a byte each.
std::string storeSums(int first, int count, int threads) {
  std::string text;
  for (int i = 0; i < count; ++i)
    text += fmt::format("cvt.rni.s32.f32 %r0, %r{}; st.global.u8 [%mine+{}], %r0;\n", first + i,
                        i / 4 * 4 * threads + i % 4);
  return text;
}

RecordedCase single(const std::string &name, Snippet snippet) {
  const size_t words = snippet.outputWords;
  return {name, std::move(snippet), {{"output", words}}};
}

RecordedCase matrixTransfer(bool stores, int count, bool transposes) {
  const std::string opcode = stores ? "stmatrix" : "ldmatrix";
  const std::string registers = registerList(8, count);
  std::string body = fillShared(1024, 32) + loadRegisters(8, 4, 32) +
                     "mul.lo.u32 %r3, %t, 112; and.b32 %r3, %r3, 1023; add.u32 %r3, %r3, %s;\n" +
                     fmt::format("{}.sync.aligned.m8n8.x{}{}.shared.b16 {}, {}; bar.sync 0;\n",
                                 opcode, count, transposes ? ".trans" : "",
                                 stores ? "[%r3]" : registers, stores ? registers : "[%r3]");
  for (int i = 0; !stores && i < count; ++i)
    body += fmt::format("st.global.b32 [%mine+{}], %r{};\n", 128 * i, 8 + i);
  return single(fmt::format("{}_x{}{}", opcode, count, transposes ? "_trans" : ""),
                {body + (stores ? dumpShared(1024) : ""), 32, stores ? 256U : 32U * count,
                 numberedElements(256)});
}

RecordedCase matrixTranspose() {
  return single("movmatrix",
                {loadRegisters(8, 1, 32) + "movmatrix.sync.aligned.m8n8.trans.b16 %r9, %r8;"
                                           "st.global.b32 [%mine], %r9;",
                 32, 32, numberedElements(32)});
}

RecordedCase warpProduct(DType dtype) {
  const std::string product =
      fmt::format("cvt.rn.f32.u32 %r4, %t; mov.f32 %r5, 1.0; mov.f32 %r6, 2.0; mov.f32 %r7, 3.0;\n"
                  "mma.sync.aligned.m16n8k16.row.col.f32.{0}.{0}.f32 {1}, {2}, {3}, {4};\n",
                  nameOf(dtype), registerList(16, 4), registerList(8, 4), registerList(12, 2),
                  registerList(4, 4));
  return single(
      fmt::format("mma_{}", nameOf(dtype)),
      {loadRegisters(8, 6, 32) + product + storeSums(16, 4, 32), 32, 32, smallNumbers(dtype, 192)});
}

struct Matrix {
  int swizzleBytes;
  uint64_t start;
  uint64_t leading;
  uint64_t stride;
  bool transposed;

  uint64_t descriptor() const {
    const uint64_t mode = swizzleBytes == 0 ? 0 : 8 - std::countr_zero<unsigned>(swizzleBytes);
    return start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | mode << 62;
  }
};

/// Sets %d1 and %d2 to the descriptors of A and B.
std::string setDescriptors(const std::optional<Matrix> &a, const Matrix &b) {
  return fmt::format("cvt.u64.u32 %d3, %s; shr.u64 %d3, %d3, 4; add.u64 %d1, %d3, {:#x};\n"
                     "add.u64 %d2, %d3, {:#x};\n",
                     a ? a->descriptor() : 0, b.descriptor());
}

/// Two steps on one accumulator: the first overwrites, and the second adds with B moved on by
/// `step`.
RecordedCase groupProduct(const std::string &name, DType dtype, int columns,
                          std::optional<Matrix> a, Matrix b, int step, int sign = 1) {
  constexpr int threads = 128;
  constexpr int bytes = 32768;
  std::string body =
      fillShared(bytes, threads) + loadRegisters(8, 4, threads) + setDescriptors(a, b) +
      fmt::format("add.u64 %d3, %d2, {};\n"
                  "setp.eq.u32 %p0, %s, 1; setp.ne.u32 %p1, %s, 1; wgmma.fence.sync.aligned;\n",
                  step >> 4);
  for (const int i : {0, 1})
    body += fmt::format("wgmma.mma_async.sync.aligned.m64n{0}k16.f32.{1}.{1} {2}, {3}, %d{4}, "
                        "%p{5}, {6}, 1, {7}{8:d};\n",
                        columns, nameOf(dtype), registerList(16, columns / 2),
                        a ? "%d1" : registerList(8, 4), 2 + i, i, sign,
                        a ? fmt::format("{:d}, ", a->transposed) : "", b.transposed);
  body += "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;\n" +
          storeSums(16, columns / 2, threads);
  return single("wgmma_" + name,
                {body, threads, size_t{16} * columns, smallNumbers(dtype, bytes / 4), bytes});
}

/// A lies in the first `aBytes` of shared memory or in registers, and B in the rest.
constexpr int aBytes = 8192;

struct ByteLayout {
  int columns = 8;
  std::optional<Matrix> a;
  Matrix b = {0, aBytes, 128, 256};
  /// Each goes on by 32 bytes in A and in B.
  int steps = 1;
  /// Whether the first step adds to the accumulator.
  bool accumulates = true;
  /// Those of the float forms.
  const char *signs = "1, 1";
};

/// Sums past the eighth column are hashed into the first eight, to keep the recording short.
RecordedCase byteProduct(const std::string &name, const std::string &types,
                         const ByteOperands &operands, const ByteLayout &layout = {}) {
  constexpr int threads = 128;
  constexpr int bytes = aBytes + 12288;
  constexpr int firstSum = 24;
  const int sums = layout.columns / 2;
  std::string body = fillShared(bytes, threads) + loadRegisters(8, 4 * layout.steps, threads) +
                     loadRegisters(firstSum, sums, threads, bytes) +
                     setDescriptors(layout.a, layout.b) + "wgmma.fence.sync.aligned;\n";
  for (int step = 0; step < layout.steps; ++step)
    body += fmt::format("wgmma.mma_async.sync.aligned.m64n{}k32.{} {}, {}, %d2, {:d}{};\n"
                        "add.u64 %d1, %d1, 2; add.u64 %d2, %d2, 2;\n",
                        layout.columns, types, registerList(firstSum, sums),
                        layout.a ? "%d1" : registerList(8 + 4 * step, 4),
                        layout.accumulates || step > 0,
                        types.starts_with("f32") ? fmt::format(", {}", layout.signs) : "");
  body += "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;\n";
  for (int i = 4; i < sums; ++i)
    body += fmt::format("shf.l.wrap.b32 %r{0}, %r{0}, %r{0}, 7; add.u32 %r{0}, %r{0}, %r{1};\n",
                        firstSum + i % 4, firstSum + i);
  for (int i = 0; i < 4; ++i)
    body += fmt::format("st.global.b32 [%mine+{}], %r{};\n", 4 * threads * i, firstSum + i);
  Noise noise;
  Words input = drawOperands(operands, aBytes, bytes - aBytes, size_t{threads} * sums, noise);
  return single("wgmma_" + name, {body, threads, size_t{4} * threads, std::move(input), bytes});
}

std::vector<RecordedCase> byteLayoutCases() {
  const ByteOperands floats{{0x20, 0x50}, {0x20, 0x50}, floatsBetween(-2, 8)};
  const ByteOperands integers{{0, 0x7f}, {0, 0x7f}, {0, 0xfffff}};
  const Matrix a{128, 0, 16, 1024};
  const Matrix b{128, aBytes, 16, 1024};
  return {
      byteProduct("e4m3_scores_n80", "f32.e4m3.e4m3", floats, {80, a, b, 4, false}),
      byteProduct("e4m3_values_n64", "f32.e4m3.e4m3", floats, {64, {}, b, 4}),
      byteProduct("e4m3_e5m2_swizzle64_negated", "f32.e4m3.e5m2", floats,
                  {24, {{64, 0, 16, 512}}, {64, aBytes, 16, 512}, 2, true, "-1, 1"}),
      byteProduct("e5m2_e4m3_swizzle32_negated", "f32.e5m2.e4m3", floats,
                  {40, {}, {32, aBytes, 16, 256}, 1, true, "1, -1"}),
      byteProduct("e5m2_unswizzled_negated_twice", "f32.e5m2.e5m2", floats,
                  {16, {{0, 16, 128, 384}}, {0, aBytes, 640, 128}, 1, true, "-1, -1"}),
      byteProduct("s8_scores_n80", "s32.s8.s8", integers, {80, a, b, 4, false}),
      byteProduct("u8_s8_values_n24", "s32.u8.s8", integers, {24, {}, b, 4}),
      byteProduct("s8_u8", "s32.s8.u8", integers, {8, a}),
  };
}

std::vector<RecordedCase> byteArithmeticCases() {
  using enum Signs;
  const std::string e4m3 = "f32.e4m3.e4m3";
  const std::string e5m2 = "f32.e5m2.e5m2";
  const Draw nearOne{0x28, 0x47};
  const Draw fullSignificands{0x3e, 0x3f, 0, {}, Positive};
  const Draw finiteE5m2{0, 0x7b};
  const Draw zeros{0, 0, 0, {}, Positive};
  const Draw wildAddends{0, 0x7f7fffff, 64, {0x7f800000, 0x7f800001, 0x7fc12345, 0x7f7fffff, 0}};
  return {
      byteProduct("e4m3_whole_range", e4m3, {{0, 0x7e}, {0, 0x7e}, floatsBetween(-4, 18)}),
      byteProduct("e5m2_whole_range", e5m2, {finiteE5m2, finiteE5m2, floatsBetween(4, 32)}),
      byteProduct("large_addend", e4m3, {nearOne, nearOne, floatsBetween(6, 18)}),
      byteProduct("carries", e4m3, {fullSignificands, fullSignificands, floatsBetween(-6, 4)}),
      byteProduct("cancellation", e4m3, {{0x10, 0x6f}, {0x10, 0x6f}, floatsBetween(-8, 4), true}),
      byteProduct("subnormal_e4m3", "f32.e4m3.e5m2",
                  {{0, 7, 160}, finiteE5m2, floatsBetween(-14, 2)}),
      byteProduct("subnormal_e5m2", "f32.e5m2.e4m3",
                  {{0, 3, 160}, {0, 0x7e}, floatsBetween(-28, -12)}),
      byteProduct("zero_times_large", e5m2, {{0, 0x20, 232}, finiteE5m2, floatsBetween(-40, -10)}),
      byteProduct("tiny_addend_alone", e4m3,
                  {zeros, nearOne, {0, 0xffffff, 64, {0, 1, 0x3ff, 0x400, 0x7fff}}}),
      byteProduct("negative_zeros", e4m3, {{0, 0, 0, {}, Negative}, fullSignificands, {}}),
      byteProduct("e4m3_nan", e4m3, {{0, 0x7e, 2, {0x7f}}, {0, 0x7e, 2, {0x7f}}, wildAddends}),
      byteProduct("e5m2_infinities", e5m2,
                  {{0, 0x7b, 12, {0, 0x7c, 0x7c, 0x7c, 0x7c, 0x7d}},
                   {0, 0x7b, 16, {0, 0, 0, 0x7c}},
                   wildAddends}),
      byteProduct("unread_addend", e4m3, {nearOne, nearOne, wildAddends}, {.accumulates = false}),
      byteProduct("u8_wraps", "s32.u8.u8", {{0, 0x7f}, {0, 0x7f}, {0x7ff00000, 0x7fffffff}}),
  };
}

struct Box {
  int sharedOffset;
  const char *coordinates;
};

/// Lane i copies box i, all in one instruction.
RecordedCase tensorCopy(const std::string &name, const TensorMapFields &map,
                        const std::vector<Box> &boxes) {
  constexpr int bytes = 2048;
  size_t boxBytes = map.elementBytes;
  for (int axis = 0; axis < map.rank; ++axis)
    boxBytes *= map.box[axis];
  std::string body = forEachWord(bytes, 32, "st.shared.b32 [%r1], 7;") +
                     fmt::format(R"(setp.eq.u32 %p0, %t, 0; prefetch.tensormap [%map];
    @%p0 mbarrier.init.shared.b64 [%s+2048], 1; fence.proxy.async; bar.sync 0;
    @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%s+2048], {};
  )",
                                 boxBytes * boxes.size());
  for (size_t lane = 0; lane < boxes.size(); ++lane) {
    body += fmt::format("setp.eq.u32 %p0, %t, {}; @%p0 add.u32 %r3, %s, {};", lane,
                        boxes[lane].sharedOffset);
    std::istringstream coordinates(boxes[lane].coordinates);
    for (int axis = 0, value = 0; coordinates >> value; ++axis)
      body += fmt::format(" @%p0 mov.b32 %r{}, {};", 8 + axis, value);
  }
  body += fmt::format("\nsetp.lt.u32 %p0, %t, {}; mov.b64 %d1, 0x12F0000000000000;\n"
                      "@%p0 cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::"
                      "bytes.L2::cache_hint [%r3], [%map, {}], [%s+2048], %d1;\n",
                      boxes.size(), map.rank, registerList(8, map.rank)) +
          waitFor("%s+2048", "0") + dumpShared(bytes);
  Snippet snippet{body, 32, bytes / 4, numberedElements(8192)};
  snippet.map = map;
  return single("tma_" + name, std::move(snippet));
}

RecordedCase partialCopies() {
  return single("cp_async", {R"(
    mad.lo.u32 %r3, %t, 16, %s; mad.wide.u32 %d1, %t, 32, %in; rem.u32 %r4, %t, 17;
    cp.async.cg.shared.global.L2::128B [%r3], [%d1], 16, %r4;
    setp.lt.u32 %p1, %t, 9;
    cp.async.ca.shared.global [%r3+512], [%d1+16], 16, %p1;
    cp.async.wait_all; bar.sync 0;)" +
                                 dumpShared(1024),
                             32, 256, numberedElements(256)});
}

/// One thread, so that the order is fixed.
RecordedCase atomics() {
  std::string body;
  int word = 0;
  for (const char *operation :
       {"add.u32 %r0, [%out], 5", "inc.u32 %r0, [%out], 6", "inc.u32 %r0, [%out], 6",
        "dec.u32 %r0, [%out], 9", "dec.u32 %r0, [%out], 3", "min.s32 %r0, [%out], -2",
        "max.u32 %r0, [%out], 4", "cas.b32 %r0, [%out], 1, 8", "cas.b32 %r0, [%out], -2, 12",
        "xor.b32 %r0, [%out], 6", "exch.b32 %r0, [%out], 0x3fc00000", "add.f32 %r0, [%out], 0.25"})
    body += fmt::format("atom.acq_rel.gpu.global.{}; st.global.b32 [%out+{}], %r0;\n", operation,
                        4 * ++word);
  return single("atomics", {body, 1, word + 1U});
}

} // namespace

std::vector<RecordedCase> tileCases() {
  using enum DType;
  std::vector<RecordedCase> cases = {
      matrixTranspose(),
      warpProduct(F16),
      warpProduct(BF16),
      partialCopies(),
      atomics(),
      groupProduct("scores_n80", BF16, 80, {{128, 32, 16, 1024}}, {128, 8192 + 64, 16, 1024}, 32),
      groupProduct("values_n80", F16, 80, {}, {128, 0, 10240, 1024, true}, 2048),
      groupProduct("values_n24_negated", BF16, 24, {}, {128, 2048 + 64, 8192, 1024, true}, 2048,
                   -1),
      groupProduct("transposed_a", F16, 8, {{128, 2048, 8192, 1024, true}}, {128, 8192, 16, 1024},
                   32),
      groupProduct("swizzle64", F16, 16, {{64, 32, 16, 512}}, {64, 8192, 16, 512}, 32),
      groupProduct("swizzle64_transposed", F16, 48, {{64, 0, 2048, 512, true}},
                   {64, 8192, 4096, 512, true}, 1024),
      groupProduct("swizzle32", BF16, 24, {{32, 0, 16, 256}}, {32, 8192, 1024, 256, true}, 512),
      groupProduct("unswizzled", BF16, 16, {{0, 16, 128, 384}}, {0, 8192, 640, 128, true}, 2048),
      tensorCopy("edges", {2, 2, 0, {80, 10}, {176}, {64, 8}}, {{0, "64 5"}, {1024, "-8 -3"}}),
      tensorCopy("one_row_boxes", {2, 3, 0, {64, 9, 3}, {128, 2048}, {64, 1, 1}},
                 {{128, "0 4 1"}, {384, "0 8 2"}, {896, "0 0 3"}, {1152, "0 1 0"}}),
      tensorCopy("box_across_swizzle_rows",
                 {1, 4, 0, {128, 3, 7, 2}, {256, 1024, 8192}, {128, 3, 4, 1}}, {{256, "0 0 5 1"}}),
      tensorCopy("stride_zero",
                 {2, 5, 16, {72, 4, 2, 2, 3}, {0, 160, 1024, 4096}, {64, 2, 2, 2, 2}},
                 {{0, "16 1 0 0 2"}}),
      tensorCopy("narrow_box", {2, 2, 0, {80, 10}, {176}, {32, 8}}, {{0, "8 1"}}),
  };
  for (const auto &more : {byteLayoutCases(), byteArithmeticCases()})
    cases.insert(cases.end(), more.begin(), more.end());
  for (const bool stores : {false, true})
    for (const int count : {1, 2, 4})
      for (const bool transposes : {false, true})
        cases.push_back(matrixTransfer(stores, count, transposes));
  return cases;
}

} // namespace treadle::test
