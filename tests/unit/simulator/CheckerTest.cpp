// Each right pattern runs clean in every order, and each way of breaking it fails in every order.
#include "tests/unit/simulator/Harness.h"

#include <numeric>

namespace treadle::test {
namespace {

Words counting(size_t count) {
  Words words(count);
  std::iota(words.begin(), words.end(), 0);
  return words;
}

TEST(Bounds, Global) {
  EXPECT_TRUE(failsWith({"st.global.u32 [%mine+4], 0;", 64, 64},
                        {"block 0, thread 63: out-of-bounds global write of 4 bytes", "offset 256",
                         "PTX line 15: st.global.u32 [%mine+4], 0;"}));
  EXPECT_TRUE(failsWith({"ld.global.u32 %r0, [%in+-4];"}, {"out-of-bounds global read"}));
  EXPECT_TRUE(
      failsWith({"ld.global.v2.u32 {%r0, %r1}, [%mine];"}, {"thread 1: misaligned global"}));
}

TEST(Bounds, AnAccessNearOneAllocationIsInNoOther) {
  for (int offset = 256; offset <= 64 * 1024; offset *= 2)
    for (const int signedOffset : {offset, -offset})
      EXPECT_TRUE(
          failsWith({.body = "ld.global.u32 %r0, [%in+" + std::to_string(signedOffset) + "];",
                     .threads = 1,
                     .outputWords = 4096,
                     .input = counting(64)},
                    {"out-of-bounds global read"}));
}

TEST(Bounds, SharedAndLocal) {
  EXPECT_TRUE(
      failsWith({"ld.shared.u32 %r0, [%s+4096];"}, {"out-of-bounds shared", "offset 4096"}));
  EXPECT_TRUE(failsWith({"ld.shared.u32 %r0, [%s+-4];"}, {"out-of-bounds shared", "offset -4"}));
  EXPECT_TRUE(failsWith({"ld.shared.u64 %d0, [%s+4];"}, {"misaligned shared"}));
  EXPECT_TRUE(failsWith({".local .b32 x; ld.local.u32 %r0, [x+4];"}, {"of local memory"}));
}

TEST(Liveness, RunawayLoop) {
  EXPECT_TRUE(
      failsWith({"L: st.global.u32 [%mine], %r0; add.u32 %r0, %r0, 1; bra L;"}, {"runaway loop"}));
}

TEST(Liveness, LanesAtDifferentCollectives) {
  EXPECT_TRUE(failsWith({R"(
    setp.eq.u32 %p0, %lane, 0; @%p0 bra OTHER;
    shfl.sync.idx.b32 %r0, %t, 0, 31, -1; ret;
  OTHER:
    vote.sync.any.pred %p1, %p0, -1;)"},
                        {"deadlock", "for lanes 0x00000001 of the same warp", "vote.sync"}));
}

TEST(Liveness, RegistersMustBeGivenUpBeforeTheyAreTaken) {
  const Snippet snippet{R"(
    setp.lt.u32 %p0, %warp, 4;
    @%p0 setmaxnreg.dec.sync.aligned.u32 24;
    @!%p0 setmaxnreg.inc.sync.aligned.u32 240;
    st.global.u32 [%mine], 1;)",
                        384, 384};
  EXPECT_TRUE(gives(snippet, [](uint32_t) { return 1U; }));
  EXPECT_TRUE(failsWith(edited(snippet, "24;", "40;"), {"deadlock", "72 more registers"}));
}

/// Two warps swap bytes that share words.
const Snippet exchange{R"(
    mad.lo.u32 %r0, %lane, 2, %warp; xor.b32 %r1, %r0, 1; add.u32 %r0, %r0, %s; add.u32 %r1, %r1, %s;
    st.shared.u8 [%r0], %t;
    bar.sync 0;
    ld.shared.u8 %r2, [%r1];
    bar.sync 1, 64;
    st.shared.u8 [%r0], 0;
    st.global.u32 [%mine], %r2;)",
                       64, 64};

TEST(Races, BarriersOrderReadsAndWrites) {
  EXPECT_TRUE(gives(exchange, [](uint32_t i) { return i ^ 32; }));
  EXPECT_TRUE(failsWith(edited(exchange, "bar.sync 0;", ""),
                        {"shared-memory race", "ld.shared.u8", "st.shared.u8 [%r0], %t"}));
  EXPECT_TRUE(failsWith(edited(exchange, "bar.sync 1, 64;", ""), {"shared-memory race"}));
  EXPECT_TRUE(failsWith(edited(exchange, "bar.sync 1", "bar.arrive 1"), {"shared-memory race"}));
  EXPECT_TRUE(failsWith(edited(exchange, "1, 64", "1, 96"),
                        {"deadlock", "threads 0 to 63 wait for barrier 1", "64 threads have"}));
}

TEST(Races, ThreadsMayStoreOneValueButNotSeveral) {
  const Snippet snippet{
      "st.shared.u32 [%s], 7;\nbar.sync 0; ld.shared.u32 %r0, [%s]; st.global.u32 [%mine], %r0;",
      64, 64};
  EXPECT_TRUE(gives(snippet, [](uint32_t) { return 7U; }));
  EXPECT_TRUE(failsWith(edited(snippet, "7", "%warp"), {"shared-memory race: this write"}));
  EXPECT_TRUE(failsWith(edited(snippet, "7", "%lane"), {"lanes store different values"}));
}

TEST(Races, AtomicsDoNotRaceWithEachOther) {
  const Snippet snippet{R"(
    st.shared.u32 [%s], 0; bar.sync 0;
    red.shared.add.u32 [%s], %t; bar.sync 1;
    ld.shared.u32 %r0, [%s]; st.global.u32 [%mine], %r0;)",
                        64, 64};
  EXPECT_TRUE(gives(snippet, [](uint32_t) { return 63U * 32; }));
  EXPECT_TRUE(failsWith(edited(snippet, "bar.sync 1;", ""), {"shared-memory race", "atomic"}));
}

/// Each of two blocks stores a word and counts. The second to count reads both.
const Snippet lastMerges{.body = R"(
    mov.u32 %r0, %ctaid.x; mad.wide.u32 %d0, %r0, 4, %out; st.global.u32 [%d0+4], 1;
    atom.acq_rel.gpu.global.inc.u32 %r1, [%out+12], 1;
    setp.eq.u32 %p0, %r1, 1;
    @%p0 ld.global.u32 %r2, [%out+4]; @%p0 ld.global.u32 %r3, [%out+8];
    @%p0 and.b32 %r2, %r2, %r3; @%p0 st.global.u32 [%out], %r2;)",
                         .threads = 1,
                         .outputWords = 4,
                         .blocks = 2};

TEST(Races, OnlyAnOrderedAtomicOrdersBlocks) {
  EXPECT_TRUE(gives(lastMerges, [](uint32_t i) { return i < 3 ? 1U : 0U; }));
  EXPECT_TRUE(
      failsWith(edited(lastMerges, "acq_rel", "relaxed"), {"race between blocks", "a store"}));
}

TEST(Races, ABlockMayNotClearWhatAnotherAddsTo) {
  const Snippet sum{
      .body = "/**/ red.global.add.u32 [%out], 1;", .threads = 1, .outputWords = 1, .blocks = 2};
  EXPECT_TRUE(gives(sum, [](uint32_t) { return 2U; }));
  EXPECT_TRUE(failsWith(edited(sum, "/**/", "st.global.u32 [%out], 0;"), {"race between blocks"}));
}

TEST(Races, WarpsNeedABarrierInGlobalMemoryToo) {
  const Snippet snippet{R"(
    st.global.u32 [%mine], %t; bar.sync 0;
    xor.b32 %r0, %t, 32; mad.wide.u32 %d0, %r0, 4, %out; ld.global.u32 %r1, [%d0];)",
                        64, 64};
  EXPECT_TRUE(gives(snippet, [](uint32_t i) { return i; }));
  EXPECT_TRUE(failsWith(edited(snippet, "bar.sync 0;", ""), {"race between warps"}));
}

TEST(Races, PingPongOnNamedBarriers) {
  const Snippet snippet{R"(
    add.u32 %r1, %warp, 1; sub.u32 %r2, 2, %warp; mov.u32 %r3, 0;
    setp.eq.u32 %p0, %warp, 1;
    @%p0 st.shared.u32 [%s], 0;
    @%p0 bar.arrive 1, 64;
  TURN:
    bar.sync %r1, 64;
    ld.shared.u32 %r0, [%s]; add.u32 %r0, %r0, 1; st.shared.u32 [%s], %r0;
    bar.arrive %r2, 64;
    add.u32 %r3, %r3, 1; setp.lt.u32 %p1, %r3, 5; @%p1 bra TURN;
    st.global.u32 [%mine], %r0;)",
                        64, 64};
  EXPECT_TRUE(gives(snippet, [](uint32_t i) { return 9 + i / 32; }));
  EXPECT_TRUE(failsWith(edited(snippet, "@%p0 bar.arrive 1, 64;", ""), {"deadlock"}));
}

const Snippet asyncCopy{R"(
    mad.lo.u32 %r0, %t, 4, %s; mad.wide.u32 %d0, %t, 4, %in;
    cp.async.ca.shared.global [%r0], [%d0], 4; cp.async.commit_group;
    cp.async.ca.shared.global [%r0+256], [%d0+4096], 4, 0; cp.async.commit_group;
    cp.async.wait_group 1;
    bar.sync 0;
    xor.b32 %r0, %r0, 128; ld.shared.u32 %r1, [%r0]; st.global.u32 [%mine], %r1;)",
                        64, 64, counting(64)};

TEST(Races, CpAsyncNeedsItsWaitAndABarrier) {
  EXPECT_TRUE(gives(asyncCopy, [](uint32_t i) { return i ^ 32; }));
  EXPECT_TRUE(failsWith(edited(asyncCopy, "wait_group 1", "wait_group 2"),
                        {"cp.async write", "still in flight"}));
  EXPECT_TRUE(failsWith(edited(asyncCopy, "cp.async.commit_group;", ""), {"still in flight"}));
  EXPECT_TRUE(failsWith(edited(asyncCopy, "bar.sync 0;", ""), {"shared-memory race"}));
  EXPECT_TRUE(failsWith(edited(asyncCopy, "4, 0;", "4, 2;"), {"out-of-bounds global read of 2"}));
}

TEST(Races, ABulkAdditionNeedsAFenceBeforeItAndAWaitAfter) {
  const std::string wait = "cp.async.bulk.wait_group.read 0;";
  const std::string add =
      "@%p0 cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%out], [%s], 128;";
  const Snippet snippet{R"(
    setp.eq.u32 %p0, %t, 0; mad.lo.u32 %r0, %t, 4, %s; st.global.u32 [%mine], 0x3f800000;
    st.shared.u32 [%r0], 0x40000000; fence.proxy.async; bar.warp.sync -1;)" +
                            add + add + "cp.async.bulk.commit_group;" + wait + "/**/",
                        32, 32};
  EXPECT_TRUE(gives(snippet, [](uint32_t) { return std::bit_cast<uint32_t>(5.0F); }));
  EXPECT_TRUE(failsWith(edited(snippet, "fence.proxy.async;", ""), {"missing proxy fence"}));
  EXPECT_TRUE(failsWith(edited(snippet, wait, ""), {"wait_group is missing"}));
  EXPECT_TRUE(
      failsWith(edited(snippet, wait, "ld.shared.u32 %r1, [%r0]; st.shared.u32 [%r0], 0;" + wait),
                {"TMA read", "still in flight"}));
}

TEST(Races, CpAsyncCanEndOnAnMbarrier) {
  const std::string wait = waitFor("%s+1024", "0");
  Snippet snippet = edited(edited(asyncCopy, "bar.sync 0;", wait), "cp.async.wait_group 1;",
                           "cp.async.mbarrier.arrive.noinc.shared.b64 [%s+1024];");
  snippet.body.insert(0, "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%s+1024], 64;"
                         "bar.sync 0;");
  EXPECT_TRUE(gives(snippet, [](uint32_t i) { return i ^ 32; }));
  EXPECT_TRUE(failsWith(edited(snippet, wait, ""), {"shared-memory race", "cp.async write"}));
  EXPECT_TRUE(failsWith(edited(snippet, ".noinc", ""), {"deadlock", "lacks 64 arrivals"}));
}

const std::string waitUntilEmpty = waitFor("%r2+16", "%r4");
const std::string waitUntilFull = waitFor("%r2", "%r3");
const std::string releaseSlot = "@%p0 mbarrier.arrive.shared::cta.b64 _, [%r2+16];\n";
const std::string waitForProduct = "wgmma.wait_group.sync.aligned 0;\n";

/// A producer warp feeds six tiles of ones through a ring of two slots to a warpgroup, which adds
/// up their products with a tile of ones. Full barriers are at %s+2048, empty ones at %s+2064.
Snippet ring() {
  const std::string slot = R"(
    and.b32 %r1, %r0, 1; mad.lo.u32 %r2, %r1, 8, %s; add.u32 %r2, %r2, 2048;
    mad.lo.u32 %r1, %r1, 1024, %s; bfe.u32 %r3, %r0, 1, 1; xor.b32 %r4, %r3, 1;
  )";
  const std::string next = "add.u32 %r0, %r0, 1; setp.lt.u32 %p2, %r0, 6; @%p2 bra ";
  Snippet snippet{R"(
    setp.eq.u32 %p0, %t, 0; mov.u32 %r0, 0;
    @%p0 mbarrier.init.shared.b64 [%s+2048], 1; @%p0 mbarrier.init.shared.b64 [%s+2056], 1;
    @%p0 mbarrier.init.shared.b64 [%s+2064], 1; @%p0 mbarrier.init.shared.b64 [%s+2072], 1;
    fence.mbarrier_init.release.cluster; bar.sync 0;
    setp.lt.u32 %p1, %warp, 4; @%p1 bra CONSUMER;
    elect.sync _|%p1, -1; @!%p1 ret;
  PRODUCE:)" + slot + waitUntilEmpty +
                      R"(
    mbarrier.arrive.expect_tx.shared::cta.b64 _, [%r2], 1024;
    cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%r1], [%map, {0, 0}], [%r2];
    )" + next + R"(PRODUCE;
    ret;
  CONSUMER:
    mov.b32 %r8, 0x3c003c00;
  CONSUME:)" + slot + waitUntilFull +
                      R"(
    shr.u32 %r5, %r1, 4; mov.b64 %d0, {%r5, 0x40000040}; setp.ne.u32 %p3, %r0, 0;
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r10, %r11, %r12, %r13}, {%r8, %r8, %r8, %r8}, %d0, %p3, 1, 1, 0;
    wgmma.commit_group.sync.aligned;
    )" + waitForProduct +
                      releaseSlot + next + R"(CONSUME;
    cvt.rni.u32.f32 %r14, %r10; st.global.u32 [%mine], %r14;)",
                  160, 128, Words(256, 0x3c003c00)};
  snippet.map = TensorMapFields{2, 2, 0, {64, 8}, {128}, {64, 8}};
  return snippet;
}

uint32_t ringSum(uint32_t) { return 6 * 16; }

TEST(Ring, RunsClean) { EXPECT_TRUE(gives(ring(), ringSum)); }

TEST(Ring, MissingWaits) {
  EXPECT_TRUE(failsWith(edited(ring(), waitUntilFull, ""), {"race", "TMA write", "wgmma read"}));
  EXPECT_TRUE(failsWith(edited(ring(), waitUntilEmpty, ""), {"the simulator found a fault"}));
  EXPECT_TRUE(failsWith(edited(ring(), " bar.sync 0;", ""), {"mbarrier"}));
}

TEST(Ring, EarlyRelease) {
  EXPECT_TRUE(failsWith(edited(ring(), waitForProduct + releaseSlot, releaseSlot + waitForProduct),
                        {"this TMA write", "not ordered after the wgmma read by warpgroup 0"}));
}

TEST(Ring, OneThreadReleasesWhatItsWarpgroupReadBeforeTheProduct) {
  const std::string read = "ld.shared.u32 %r20, [%r1];";
  EXPECT_TRUE(gives(edited(ring(), waitUntilFull, waitUntilFull + read), ringSum));
  EXPECT_TRUE(failsWith(edited(ring(), waitForProduct, read + waitForProduct),
                        {"shared-memory race", "TMA write", read}));
}

TEST(Ring, AWaitThatTheNextPhaseCanOvertake) {
  // Under some seeds the hang happens, and is reported as a deadlock.
  EXPECT_TRUE(failsWith(edited(ring(), waitForProduct, waitUntilFull + waitForProduct),
                        {"mbarrier.try_wait"}));
}

TEST(Ring, MbarriersMustBeFencedForTma) {
  const std::string fence = "fence.mbarrier_init.release.cluster;";
  EXPECT_TRUE(gives(edited(ring(), fence, "fence.proxy.async;"), ringSum));
  EXPECT_TRUE(failsWith(edited(ring(), fence, ""), {"missing proxy fence", "mbarrier.init"}));
}

TEST(Ring, WrongParityOrByteCount) {
  EXPECT_TRUE(failsWith(edited(ring(), waitUntilEmpty, waitFor("%r2+16", "%r3")),
                        {"deadlock", "parity 0 of mbarrier 0xc10", "mbarrier.try_wait"}));
  EXPECT_TRUE(failsWith(edited(ring(), "[%r2], 1024", "[%r2], 2048"),
                        {"deadlock", "lacks 0 arrivals and 1024 bytes"}));
}

TEST(Ring, ACopyMustBeWaitedForBeforeTheBlockEnds) {
  EXPECT_TRUE(failsWith(edited(ring(), "6; @%p2 bra CONSUME", "5; @%p2 bra CONSUME"),
                        {"no thread has waited for this TMA copy", "cp.async.bulk.tensor"}));
}

TEST(Ring, BadCopies) {
  EXPECT_TRUE(
      failsWith(edited(ring(), "bytes [%r1]", "bytes [%s+2048]"), {"hits the live mbarrier"}));
  EXPECT_TRUE(failsWith(edited(ring(), "bytes [%r1]", "bytes [%r1+64]"), {"multiple of 128"}));
  EXPECT_TRUE(failsWith(edited(ring(), "{0, 0}", "{4, 0}"), {"misaligned TMA copy"}));
  EXPECT_TRUE(failsWith(edited(ring(), "[%map,", "[%in,"), {"does not point to a tensor map"}));
  Snippet shortInput = ring();
  shortInput.input.resize(255);
  EXPECT_TRUE(failsWith(shortInput, {"out-of-bounds global read of 128 bytes"}));
}

TEST(Wgmma, RegistersInFlightAreOutOfReach) {
  const auto before = [](const std::string &line) {
    return edited(ring(), waitForProduct, line + waitForProduct);
  };
  EXPECT_TRUE(failsWith(before("add.f32 %r20, %r11, %r11;"), {"the accumulator of a wgmma"}));
  EXPECT_TRUE(failsWith(before("mov.b32 %r11, 0;"), {"the accumulator of a wgmma"}));
  EXPECT_TRUE(failsWith(before("mov.b32 %r8, 0;"), {"the A operand of a wgmma"}));
  EXPECT_TRUE(gives(before("mov.b32 %r20, %r10; mov.b32 %r10, %r20;"), ringSum));
  EXPECT_TRUE(failsWith(before("mov.b32 %r20, %r10; neg.f32 %r21, %r20;"), {"the accumulator"}));
}

TEST(Wgmma, AWaitRetiresAllButTheNewestGroups) {
  const std::string second = R"(
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r20, %r21, %r22, %r23}, {%r8, %r8, %r8, %r8}, %d0, 0, 1, 1, 0;
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1; neg.f32 %r30, %r10;
  )";
  const Snippet snippet = edited(ring(), waitForProduct, second + waitForProduct);
  EXPECT_TRUE(gives(snippet, ringSum));
  EXPECT_TRUE(failsWith(edited(snippet, "%r30, %r10", "%r30, %r20"), {"wait_group is missing"}));
}

TEST(Wgmma, NeedsItsFence) {
  const std::string fence = "wgmma.fence.sync.aligned;";
  EXPECT_TRUE(failsWith(edited(ring(), fence, ""), {"no wgmma.fence"}));
  EXPECT_TRUE(failsWith(edited(ring(), fence, fence + "abs.f32 %r12, %r12;"),
                        {"wgmma.fence is missing: accumulator register 2"}));
}

TEST(Wgmma, OrdinaryWritesNeedAProxyFence) {
  const std::string fence = "fence.proxy.async.shared::cta;";
  const std::string barrier = "bar.sync 0;";
  const std::string store = "st.shared.v2.b32 [%r0], {%r8, %r8};\n";
  const Snippet snippet{"mov.b32 %r8, 0x3c003c00; mad.lo.u32 %r0, %t, 8, %s;\n" + store + fence +
                            barrier + R"(
    shr.u32 %r5, %s, 4; mov.b64 %d0, {%r5, 0x40000040}; wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r10, %r11, %r12, %r13}, {%r8, %r8, %r8, %r8}, %d0, 0, 1, 1, 0;
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
    cvt.rni.u32.f32 %r14, %r10; st.global.u32 [%mine], %r14;)",
                        128, 128};
  const auto sixteen = [](uint32_t) { return 16U; };
  EXPECT_TRUE(gives(snippet, sixteen));
  EXPECT_TRUE(gives(edited(snippet, fence + barrier, barrier + fence), sixteen));
  EXPECT_TRUE(failsWith(edited(snippet, fence, ""), {"missing proxy fence", "st.shared.v2"}));
  EXPECT_TRUE(failsWith(edited(snippet, store + fence, fence + store), {"missing proxy fence"}));
  EXPECT_TRUE(failsWith(edited(snippet, barrier, ""), {"shared-memory race"}));
}

} // namespace
} // namespace treadle::test
