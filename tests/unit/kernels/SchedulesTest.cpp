// Code that the usual call does not reach: tuning candidates, and the other targets.
#include "compiler/Compile.h"
#include "compiler/verify/Random.h"
#include "runtime/cuda/Assembler.h"
#include "runtime/device/Targets.h"
#include "tests/unit/kernels/Harness.h"

#include <gmock/gmock.h>

namespace treadle::test {
namespace {

const std::string window = "keep k.pos <= q.pos and q.pos - k.pos < 300";

TEST(Schedules, KeysThatDoNotFitATallerTileGetThePlainOne) {
  const auto spec = AttentionText{.dim = 72}.parse();
  const auto scheduleWith = [&](const char *keys) {
    return describeSchedule(*spec, {.target = "sm_90a", .schedule = keys}).schedule;
  };
  EXPECT_THAT(scheduleWith("ping_pong=0"), testing::HasSubstr("rows=192 keys=80 stages=3"));
  EXPECT_THAT(scheduleWith("keys=160"), testing::HasSubstr("rows=128 keys=160 stages=2"));
}

TEST(Schedules, AShortCallOfALargeGroupTakesPrefillUnlessItsKeysAreDecodes) {
  const auto spec = AttentionText{.qHeads = 8, .kvHeads = 1}.parse();
  const auto scheduleWith = [&](const char *keys) {
    const TraitValues traits{{trait::shapeClass, static_cast<int64_t>(ShapeClass::Short)}};
    return describeSchedule(*spec, {"sm_90a", traits, keys}).schedule;
  };
  EXPECT_THAT(scheduleWith(""), testing::StartsWith("hopper_prefill:"));
  EXPECT_THAT(scheduleWith("cluster=2"), testing::StartsWith("hopper_prefill:"));
  EXPECT_THAT(scheduleWith("decode.stages=3"), testing::StartsWith("decode:"));
}

class SchedulesTest : public OnEachTarget {
protected:
  void checkCandidates(const AttentionText &text, ShapeClass shapeClass, const Problem &problem) {
    std::vector<std::string> candidates =
        scheduleCandidates(*text.parse(), {GetParam(),
                                           {{trait::shapeClass, static_cast<int64_t>(shapeClass)},
                                            {trait::pageSize, problem.pageSize}}});
    ASSERT_FALSE(candidates.empty());
    std::vector<int64_t> order = Random(text.dim).permutation(std::ssize(candidates));
    order.resize(std::min<size_t>(order.size(), fromEnvironment("TREADLE_TEST_SCHEDULES", 5)));
    for (int64_t index : order) {
      Source source{.text = text.str(), .schedule = candidates[index]};
      EXPECT_TRUE(
          Trial(source, problem, {GetParam(), 2, static_cast<uint64_t>(index)}).matchesReference());
    }
  }
};

TEST_P(SchedulesTest, DensePrefillCandidatesAreRight) {
  checkCandidates({.body = window, .dim = 64}, ShapeClass::Long,
                  {.batch = 1, .qLength = 300, .kvLength = 450});
}

TEST_P(SchedulesTest, PagedPrefillCandidatesAreRight) {
  checkCandidates({.body = window, .qStorage = "ragged", .kvStorage = "paged", .dim = 128},
                  ShapeClass::Long, {.qLengths = {200, 1, 30}, .kvLengths = {410, 50, 10}});
}

TEST_P(SchedulesTest, CandidatesWithAQueryClauseAndAn8BitCacheAreRight) {
  checkCandidates({.body = window + "\n query q - 0.5 * q[D - 1 - channel]",
                   .qStorage = "ragged",
                   .kvStorage = "paged",
                   .kType = "e4m3",
                   .dim = 96},
                  ShapeClass::Long, {.qLengths = {200, 1, 30}, .kvLengths = {410, 50, 10}});
}

TEST_P(SchedulesTest, CandidatesOnSmallPagesAreRight) {
  for (const auto &[kType, pageSize] : {std::pair{"bf16", 1}, {"e4m3", 3}})
    checkCandidates(
        {.body = window, .qStorage = "ragged", .kvStorage = "paged", .kType = kType, .dim = 80},
        ShapeClass::Long,
        {.qLengths = {200, 1, 30}, .kvLengths = {410, 50, 10}, .pageSize = pageSize});
}

TEST_P(SchedulesTest, EitherStreamMayHave8Bits) {
  for (const auto &[kType, vType] : {std::pair{"e5m2", "bf16"}, {"bf16", "i8"}, {"i8", "e4m3"}})
    for (const char *schedule : {"overlap_tiles=0", "overlap_tiles=1"}) {
      const AttentionText text{
          .body = "score dot(q, k) / 200", .kvStorage = "paged", .kType = kType, .vType = vType};
      EXPECT_TRUE(Trial(Source{.text = text.str(), .schedule = schedule},
                        {.qLengths = {150, 150}, .kvLengths = {403, 21}}, {GetParam(), 2})
                      .matchesReference());
    }
}

TEST(ChosenTemplate, OnHopperIsItsOwnForEveryTypeAndClause) {
  const AttentionText texts[] = {{.body = "query 2 * q"},
                                 {.qType = "e4m3", .kType = "bf16"},
                                 {.kvStorage = "paged", .kType = "e4m3", .dim = 256}};
  for (const AttentionText &text : texts) {
    const ScheduleReport report = describeSchedule(*text.parse(), {"sm_90a"});
    EXPECT_TRUE(report.schedule.starts_with("hopper_prefill:")) << report.schedule;
    EXPECT_TRUE(report.notes.empty());
  }
}

TEST_P(SchedulesTest, DecodeCandidatesAreRight) {
  checkCandidates({.kvStorage = "paged", .qHeads = 8, .kvHeads = 2, .dim = 128}, ShapeClass::Decode,
                  {.qLengths = {1, 1}, .kvLengths = {1500, 70}});
}

TEST(ChosenSchedule, NotesTheKeysThatHaveNoEffect) {
  const std::shared_ptr<const Spec> spec = AttentionText{}.parse();
  const ScheduleReport report = describeSchedule(
      *spec, {.schedule = "cluster=2 q_in_registers=1 decode.keys=128 row_warps=8 ping_pong=1"});
  EXPECT_EQ(report.schedule, describeSchedule(*spec, {}).schedule);
  using testing::HasSubstr;
  EXPECT_THAT(report.notes, testing::ElementsAre(
                                HasSubstr("cluster=2 has no effect"), HasSubstr("q_in_registers=1"),
                                HasSubstr("decode.keys=128"), HasSubstr("row_warps=8")));
}

TEST(ChosenSchedule, IsRefusedForTheSharedMemoryThatItsKernelWouldTake) {
  const std::shared_ptr<const Spec> spec = AttentionText{.kType = "e4m3", .dim = 128}.parse();
  const auto bytesWith = [&](const char *target) {
    return compile(*spec, {target, {}, "stages=6 keys=64"}).plan.launches.back().sharedBytes;
  };
  EXPECT_THAT([&] { bytesWith("sm_86"); },
              testing::ThrowsMessage<Error>(testing::HasSubstr(
                  fmt::format("needs {} bytes of shared memory", bytesWith("sm_80")))));
}

TEST(HopperSchedule, SpeculativeWeightsSurviveScoresThatRise) {
  if (targets().front() != "sm_90a")
    GTEST_SKIP() << "this GPU is no Hopper";
  // Blocks are taken from the last, so a negative slope makes each outgrow the top: now and then,
  // always, or beyond what f32 holds.
  const AttentionText text{.parameters = "slope: f32",
                           .body = "keep k.pos <= q.pos\n"
                                   "score dot(q, k) / sqrt(D) - slope * (q.pos - k.pos)",
                           .qType = "f16",
                           .dim = 128};
  for (const char *slope : {"-0.02", "-0.3", "-5", "0.01", "40"})
    EXPECT_TRUE(Trial(Source{.text = text.str(), .schedule = "hopeful=1"},
                      {.batch = 1, .qLength = 70, .kvLength = 640, .values = {{"slope", slope}}},
                      {"sm_90a", 1})
                    .matchesReference());
}

TREADLE_ON_EACH_TARGET(SchedulesTest);

class OtherTargetsTest : public OnEachTarget {};

TEST_P(OtherTargetsTest, TheLargestTilesFitAndAreRight) {
  const AttentionText texts[] = {
      {.body = window, .dim = 256},
      {.kvStorage = "paged", .kType = "e4m3", .outType = "e5m2", .dim = 128},
      {.kvStorage = "paged", .qHeads = 4, .dim = 576, .vDim = 512, .valuesInKeys = true}};
  for (const AttentionText &text : texts)
    for (auto [shapeClass, queries] : {std::pair{ShapeClass::Long, 20}, {ShapeClass::Decode, 1}}) {
      Variant variant = compile(
          *text.parse(), {GetParam(), {{trait::shapeClass, static_cast<int64_t>(shapeClass)}}});
      for (const Launch &launch : variant.plan.launches)
        EXPECT_LE(launch.sharedBytes, Target::named(GetParam()).sharedBytesPerBlock);
      if (auto assembler = findAssembler(Settings::fromEnvironment(), GetParam());
          assembler && &text == &texts[1]) {
        assembler->assemble(variant);
        EXPECT_FALSE(variant.cubin.empty());
      }
      // A GPU may be older than the target.
      if (!onGpu())
        EXPECT_TRUE(Trial(text, {.batch = 1, .qLength = queries}, platform()).matchesReference());
    }
}

INSTANTIATE_TEST_SUITE_P(On, OtherTargetsTest,
                         testing::Values("sm_86", "sm_89", "sm_100", "sm_120"),
                         [](const auto &info) { return info.param; });

} // namespace
} // namespace treadle::test
