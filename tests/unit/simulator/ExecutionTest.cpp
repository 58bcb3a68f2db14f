// Control flow, memory and the device interface. Single instructions are in RecordedTest.cpp.
#include "tests/unit/simulator/Harness.h"

#include "treadle/error.h"

#include <bit>
#include <cmath>
#include <set>

namespace treadle::test {
namespace {

template <typename Body>
Error errorOf(Body &&body) {
  try {
    body();
  } catch (const Error &error) {
    return error;
  }
  return {ErrorKind::Internal, "no error"};
}

TEST(Execution, LanesLoopApartAndMeetForAShuffle) {
  const Snippet snippet{R"(
    mov.u32 %r0, 0; mov.u32 %r1, 0;
  LOOP:
    add.u32 %r0, %r0, %r1; add.u32 %r1, %r1, 1;
    setp.le.u32 %p0, %r1, %lane; @%p0 bra LOOP;
    shfl.sync.bfly.b32 %r0, %r0, 31, 31, -1;
    st.global.u32 [%mine], %r0;)",
                        32, 32};
  EXPECT_TRUE(gives(snippet, [](uint32_t i) { return (31 - i) * (32 - i) / 2; }));
}

TEST(Execution, LanesReconvergeAfterABlockPlacedOutOfLine) {
  const Snippet snippet{R"(
    setp.eq.u32 %p0, %lane, 5; @%p0 bra COLD;
  BACK:
    activemask.b32 %r0; st.global.u32 [%mine], %r0; ret;
  COLD:
    bra.uni BACK;)",
                        32, 32};
  EXPECT_TRUE(gives(snippet, [](uint32_t) { return ~0U; }));
}

TEST(Execution, LanesThatCouldReconvergeMayFirstServeEachOther) {
  const Snippet snippet{R"(
    setp.eq.u32 %p0, %lane, 0;
    @%p0 mbarrier.init.shared.b64 [%s], 31;
    bar.sync 0;
    @!%p0 bra REST;)" + waitFor("%s", "0") +
                            R"(
  REST:
    @!%p0 mbarrier.arrive.shared.b64 _, [%s];
    st.global.u32 [%mine], 1;)",
                        32, 32};
  EXPECT_TRUE(gives(snippet, [](uint32_t) { return 1U; }));
}

TEST(Execution, BarriersAndVotesDoNotWaitForThreadsThatHaveExited) {
  const Snippet snippet{R"(
    setp.ge.u32 %p0, %t, 40; @%p0 bra END;
    bar.red.popc.u32 %r0, 0, !%p0;
    vote.sync.ballot.b32 %r1, !%p0, -1; popc.b32 %r1, %r1;
    mad.lo.u32 %r0, %r0, 100, %r1; st.global.u32 [%mine], %r0;
  END:)",
                        96, 96};
  EXPECT_TRUE(gives(snippet, [](uint32_t i) { return i < 32 ? 4032U : i < 40 ? 4008U : 0U; }));
}

TEST(Execution, IndexedBranch) {
  const Snippet snippet{R"(
    rem.u32 %r0, %t, 3;
  TABLE: .branchtargets A, B, C;
    brx.idx %r0, TABLE;
  A: mov.u32 %r1, 10; bra END;
  B: mov.u32 %r1, 20; bra END;
  C: mov.u32 %r1, 30;
  END: st.global.u32 [%mine], %r1;)",
                        32, 32};
  EXPECT_TRUE(gives(snippet, [](uint32_t i) { return 10 + 10 * (i % 3); }));
}

TEST(Execution, NestedScopesHaveTheirOwnRegistersAndLabels) {
  const Snippet snippet{R"(
    mov.u32 %r0, 1;
    { .reg.b32 %r0; mov.u32 %r0, 7; bra L; trap; L: add.u32 %r1, %r0, 0; }
    { bra L; trap; L: /* outer */ add.u32 %r1, %r1, %r0; } // 8
    st.global.u32 [%mine], %r1;)",
                        32, 32};
  EXPECT_TRUE(gives(snippet, [](uint32_t) { return 8U; }));
}

TEST(Execution, CallsAFunctionThatReadsATable) {
  const std::string call = R"({ .param .b32 a; .param .b32 r; st.param.b32 [a+0], %r0;
    call.uni (r), lookUp, (a); ld.param.b32 %r0, [r+0]; })";
  Snippet snippet{"mov.u32 %r0, %t;" + call + call + "st.global.u32 [%mine], %r0;", 32, 32};
  snippet.declarations = R"(
    .const .align 4 .u32 table[4] = {2, 3, 1, 9};
    .func (.param .b32 result) lookUp(.param .b32 index) {
      .reg .b32 %r<2>; .reg .b64 %d<2>; .reg .pred %p<1>;
      ld.param.u32 %r0, [index]; st.param.b32 [result], %r0;
      setp.ge.u32 %p0, %r0, 4; @%p0 ret;
      mov.u64 %d0, table; mad.wide.u32 %d0, %r0, 4, %d0;
      ld.const.u32 %r1, [%d0]; st.param.b32 [result], %r1; ret;
    })";
  EXPECT_TRUE(gives(snippet, [](uint32_t i) { return i < 4 ? std::array{1U, 9U, 3U, 9U}[i] : i; }));
}

TEST(Execution, GenericAddressesReachEverySpace) {
  const Snippet snippet{R"(
    .local .align 8 .b8 depot[8];
    mov.u64 %d0, depot; cvta.local.u64 %d1, %d0;
    st.u32 [%d1+4], %t; ld.local.u32 %r0, [%d0+4];
    mad.lo.u32 %r1, %t, 4, %s; cvt.u64.u32 %d2, %r1; cvta.shared.u64 %d2, %d2;
    st.u32 [%d2], %r0; cvta.to.shared.u64 %d2, %d2; ld.shared.u32 %r2, [%d2];
    add.u64 %d3, %mine, 8; st.u32 [%d3+-8], %r2;)",
                        32, 32};
  EXPECT_TRUE(gives(snippet, [](uint32_t i) { return i; }));
}

TEST(Execution, NarrowLoadsExtendToTheirRegister) {
  const Snippet snippet{R"(
    ld.global.nc.L1::no_allocate.v2.s8 {%r0, %r1}, [%in];
    ld.global.s16 %d0, [%in+2]; mov.b64 {%r2, %r3}, %d0;
    st.global.v4.b32 [%out], {%r0, %r1, %r2, %r3};)",
                        1,
                        4,
                        {0x8001'7f80}};
  EXPECT_EQ(simulate(snippet), (Words{0xffffff80, 0x7f, 0xffff8001, 0xffffffff}));
}

TEST(Execution, CarriesAndBorrows) {
  const Snippet snippet{R"(
    mov.b32 %r9, -1;
    mad.lo.cc.u32 %r0, %r9, 2, 3; madc.hi.cc.u32 %r1, %r9, 2, %r9; addc.u32 %r2, 10, 0;
    sub.cc.u64 %d0, 1, 2; subc.u32 %r3, 10, 4;
    st.global.v4.b32 [%out], {%r0, %r1, %r2, %r3};)",
                        1, 4};
  EXPECT_EQ(simulate(snippet), (Words{1, 1, 11, 5}));
}

TEST(Execution, MemoryStartsAsPoison) {
  const Snippet snippet{"ld.shared.u32 %r0, [%s+64]; st.global.v2.u32 [%out], {%r0, %r1};", 1, 2};
  EXPECT_TRUE(gives(snippet, [](uint32_t) { return ~0U; }));
}

/// Each block takes tiles from the counter in word 0, and signs them.
Snippet persistentBlocks() {
  Snippet snippet{R"(
    mov.u32 %r1, %ctaid.x; add.u32 %r1, %r1, 1;
  NEXT:
    atom.global.add.u32 %r0, [%out], 1;
    setp.ge.u32 %p0, %r0, 20000; @%p0 ret;
    mad.wide.u32 %d0, %r0, 4, %out; red.global.add.u32 [%d0+4], %r1; bra NEXT;)",
                  1, 20001};
  snippet.blocks = 4;
  return snippet;
}

TEST(Execution, AsManyBlocksInterleaveAsThereAreSms) {
  for (const int smCount : {1, 3}) {
    const Words output = simulate(persistentBlocks(), {.smCount = smCount});
    EXPECT_EQ(output[0], 20004U);
    const std::set<uint32_t> signatures(output.begin() + 1, output.end());
    EXPECT_EQ(signatures, (smCount == 1 ? std::set{1U} : std::set{1U, 2U, 3U}));
  }
}

TEST(Execution, TheSeedChoosesTheOrder) {
  EXPECT_EQ(simulate(persistentBlocks(), {.seed = 1}), simulate(persistentBlocks(), {.seed = 1}));
  EXPECT_NE(simulate(persistentBlocks(), {.seed = 1}), simulate(persistentBlocks(), {.seed = 2}));
}

TEST(Execution, ALongRunThatKeepsWritingIsNoRunaway) {
  EXPECT_EQ(simulate(persistentBlocks(), {.smCount = 1, .idleLimit = 2000})[0], 20004U);
}

TEST(Loading, RefusesWhatItCannotExecute) {
  const std::pair<const char *, const char *> cases[] = {
      {"tex.1d.v4.f32.s32 %r0, %r1;", "unknown opcode tex"},
      {"prmt.b32.f4e %r0, %r1, %r2, 1;", "unknown modifier .f4e"},
      {"add.u32 %r0, %r1;", "operands do not fit"},
      {"add.u32 1, %r1, %r2;", "must be a register"},
      {"add.u32 %r0, %r1, %q2;", "unknown name %q2"},
      {"bra NOWHERE;", "unknown label NOWHERE"},
      {"call.uni missing, ();", "missing is not defined"},
      {"mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 %r0;", "only with .m16n8k16"},
      {"wgmma.mma_async.sync.aligned.m64n8k16.f32.e4m3.e4m3 %r0;", "m64nNk32 for 8"},
      {"wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.s8 %r0;", "only with .e4m3 or .e5m2"},
      {"wgmma.mma_async.sync.aligned.m64n8k32.f16.e4m3.e4m3 %r0;", "only with .f32 or .s32"},
      {"wgmma.mma_async.sync.aligned.m64n40k32.s32.s8.s8 %r0;", "a multiple of 16"},
      {"wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {%r0, %r1, %r2, %r3}, %d0, %d1, 1, 1, 1;",
       "too many operands"},
      {"wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%r0, %r1, %r2, %r3}, %d0, %d1, 1, 1, "
       "1, 0, 0;",
       "too many operands"},
  };
  for (const auto &[line, why] : cases) {
    EXPECT_TRUE(failsWith({line}, {why, "PTX line 15: " + std::string(line)}));
    EXPECT_EQ(errorOf([&] { simulate({line}); }).kind(), ErrorKind::Unsupported);
  }
}

TEST(Loading, TextCutOffAnywhereIsAnError) {
  const Variant whole = variantOf(persistentBlocks());
  const auto device = makeSimulator({});
  for (size_t length = 0; length < whole.ptx.rfind('}'); ++length) {
    Variant cut = whole;
    cut.ptx.resize(length);
    EXPECT_NE(errorOf([&] { device->load(cut); }).kind(), ErrorKind::Internal) << length;
  }
}

TEST(Loading, SharedMemoryMustFitTheCapability) {
  Snippet snippet;
  snippet.sharedBytes = 100 * 1024;
  EXPECT_NO_THROW(simulate(snippet, {.capability = 80}));
  EXPECT_EQ(errorOf([&] { simulate(snippet, {.capability = 86}); }).message(),
            "kernel snippet needs 102400 bytes of shared memory, but sm_86 has 101376");
}

TEST(Launching, ChecksAccessesAgainstTheCallersRanges) {
  std::array<uint32_t, 32> data{};
  struct {
    TensorMap map;
    void *in;
    void *out;
  } parameters{{}, nullptr, data.data()};
  const auto module = makeSimulator({})->load(variantOf({"st.global.u32 [%mine], %t;"}));
  const auto launch = [&](uint64_t size, bool writable) {
    const MemoryRange range{reinterpret_cast<uint64_t>(data.data()), size, writable, "q"};
    return errorOf([&] {
             module->launch(0, {1, std::as_bytes(std::span(&parameters, 1)), {&range, 1}});
           })
        .message();
  };
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "read-only memory: 4 bytes at offset 0 of q",
                      launch(128, false));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "offset 124 of q, which has 126 bytes",
                      launch(126, true));
  EXPECT_EQ(data[31], 0U);
  EXPECT_EQ(launch(128, true), "no error");
  EXPECT_EQ(data[31], 31U);
}

TEST(Launching, RefusesTensorMapsThatTheDriverWould) {
  Snippet snippet;
  snippet.map = TensorMapFields{2, 2, 0, {64, 8}, {136}, {64, 8}};
  EXPECT_TRUE(failsWith(snippet, {"a stride is 136"}));
  snippet.map = TensorMapFields{2, 2, 0, {128, 8}, {256}, {128, 8}};
  EXPECT_TRUE(failsWith(snippet, {"width in bytes is 256"}));
}

} // namespace
} // namespace treadle::test
