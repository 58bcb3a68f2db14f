// The launch that evaluates a mask ahead. It changes which tiles are visited, and no result.
#include "compiler/Compile.h"
#include "tests/unit/kernels/Counting.h"
#include "tests/unit/support/RandomExpressions.h"
#include "treadle/jit.h"

#include <sys/mman.h>

namespace treadle::test {
namespace {

using SurveyTest = OnEachTarget;
TREADLE_ON_EACH_TARGET(SurveyTest);

const std::vector<std::string> allGradients{"q", "k", "v"};
/// It has empty, full and partial chunks, and hides some keys from every query.
constexpr const char *stripes =
    "keep (k.pos + q.pos // 3) % 170 < 90 and k.pos % 101 != 7 and k.pos < q.pos + 70";

bool hasSurvey(const AttentionText &text, const std::string &target) {
  return describeSchedule(*text.parse(), {target}).schedule.find("survey_mb=") != std::string::npos;
}

TEST_P(SurveyTest, IsBuiltInOnlyWhereIntervalsFallShort) {
  const auto isSurveyed = [](const std::string &keep) {
    return hasSurvey({.parameters = "n: i32, ids: i32[_], flags: bool[_, _], blocks: i8[_, _]",
                      .body = "keep " + keep},
                     GetParam());
  };
  for (const char *keep : {"0 <= q.pos - k.pos < n", "k.pos <= q.pos and ids[q.pos] == ids[k.pos]",
                           "k.pos <= q.pos and q.pos // n == k.pos // n", "flags[q.row, k.pos]",
                           "blocks[q.row // 128, k.pos // 128] != 0"})
    EXPECT_FALSE(isSurveyed(keep)) << keep;
  for (const char *keep :
       {"k.pos % 64 <= q.pos % 64", "(q.pos ^ k.pos) < n", "ids[ids[k.pos]] < q.pos",
        "sin(k.pos * q.head) > 0", "k.pos % (q.head + 1) == 0"})
    EXPECT_TRUE(isSurveyed(keep)) << keep;
}

TEST_P(SurveyTest, SkipsTheTilesThatAFormulaSkipsInBothPasses) {
  if (onGpu())
    GTEST_SKIP() << "it runs in the simulator";
  for (const bool isBackward : {false, true}) {
    const auto products = [&](const std::string &keep, const char *schedule) {
      const Trial trial(
          {.text = AttentionText{.body = "keep " + keep, .qHeads = 1, .dim = 32}.str(),
           .schedule = schedule,
           .gradients = isBackward ? allGradients : std::vector<std::string>()},
          {.batch = 1, .qLength = 200, .kvLength = 380, .layout = Layout::Padded}, platform());
      return countLines(trial, GetParam(), "test_", {"mma_async", "mma.sync"});
    };
    const std::string opaque = "cos(q.row // 128 - k.pos // 128) > 0.9";
    const double expected = products("q.row // 128 == k.pos // 128", "survey_mb=1");
    EXPECT_EQ(products(opaque, ""), expected);
    EXPECT_GT(products(opaque, "survey_mb=0"), 1.3 * expected);
  }
}

TEST_P(SurveyTest, EvaluatesAPairOnceForAllHeadsAndRequests) {
  if (onGpu())
    GTEST_SKIP() << "it runs in the simulator";
  const Trial trial({.body = "keep sin(q.pos * k.pos) > 0", .qHeads = 4, .kvHeads = 2},
                    {.batch = 2, .qLength = 64, .kvLength = 96, .layout = Layout::Padded},
                    platform());
  EXPECT_EQ(countLines(trial, GetParam(), "test_", {"sin.approx"}), 64 * 96);
}

TEST_P(SurveyTest, EveryStorageInBothPasses) {
  const Problem dense{.qLengths = {75, 75}, .kvLengths = {230, 41}};
  const Problem ragged{.qLengths = {70, 0, 3, 33}, .kvLengths = {200, 9, 130, 0}, .gaps = true};
  struct Case {
    const char *q, *kv, *more;
  };
  for (const Case &each : std::vector<Case>{{"dense", "dense", ""},
                                            {"ragged", "ragged", " or k.pos == q.head + request"},
                                            {"ragged", "paged", " or k.pos == k.head + q.start"}}) {
    const AttentionText text{.body = std::string(stripes) + each.more,
                             .qStorage = each.q,
                             .kvStorage = each.kv,
                             .qHeads = 4,
                             .kvHeads = 2,
                             .dim = 32};
    const Problem &problem = text.qStorage == "dense" ? dense : ragged;
    Source source{.text = text.str(), .schedule = "survey_mb=8"};
    EXPECT_TRUE(Trial(source, problem, platform()).matchesReference());
    source.gradients = allGradients;
    if (text.kvStorage != "paged")
      EXPECT_TRUE(Trial(source, problem, platform()).matchesReference());
  }
}

TEST_P(SurveyTest, BlocksAndTilesThatStraddleChunks) {
  const AttentionText text{.body = stripes, .qHeads = 1, .dim = 32};
  for (const char *schedule :
       {"keys=48", GetParam() == "sm_80" ? "rows=64 keys=176" : "rows=128 keys=176"})
    EXPECT_TRUE(Trial({.text = text.str(), .schedule = schedule},
                      {.batch = 1, .qLength = 110, .kvLength = 400}, platform())
                    .matchesReference());
}

TEST_P(SurveyTest, TermsOfEveryType) {
  const AttentionText text{
      .parameters = "on: bool[_], fine: f64[_], late: i64[_], gain: bf16[_], flag: bool, cut: f64",
      .body = "keep (on[q.row] != on[k.pos] or fine[q.row] < fine[k.pos] + cut) and "
              "(late[q.row] < late[k.pos] or (gain[q.row] < gain[k.pos]) == flag)",
      .qHeads = 1,
      .dim = 32};
  EXPECT_TRUE(
      Trial(text, {.batch = 1, .qLength = 40, .kvLength = 70}, platform()).matchesReference());
}

TEST_P(SurveyTest, WideHeads) {
  const AttentionText text{.body = stripes, .qHeads = 3, .dim = 320, .vDim = 128};
  EXPECT_TRUE(
      Trial(text, {.batch = 1, .qLength = 40, .kvLength = 200}, platform()).matchesReference());
}

TEST_P(SurveyTest, ItsWorkspaceHasABoundForAnyShapes) {
  const AttentionText text{.body = stripes, .qStorage = "ragged", .kvStorage = "paged"};
  const Jit jit({.cacheDir = ""});
  const Kernel kernel = jit.compile({.text = text.str(), .schedule = "survey_mb=8"}).value();
  EXPECT_LT(kernel.workspaceBound({.device = std::nullopt, .target = GetParam(), .sms = 4}).value(),
            size_t{12} << 20);
}

TEST_P(SurveyTest, CallsTooLargeForItsWordsOrForItsStates) {
  // The page table sets the width of the survey. With 1 MiB, 8,192 chunks have words, and 131,072
  // have states.
  const AttentionText text{.body = stripes, .kvStorage = "paged"};
  for (const int64_t pages : {8192, 131072}) {
    Trial trial({.text = text.str(), .schedule = "survey_mb=1"},
                {.batch = 1, .qLength = 130, .kvLength = 300}, platform());
    const Inputs before = trial.inputs;
    const Tensor &narrow = before.tensor("page_table");
    fill(trial.inputs.allocate("page_table", narrow.dtype, {1, pages}), [&](const Index &at) {
      return at[1] < narrow.shape[1] ? loadElement(narrow.dtype, addressOf(narrow, at)) : -1;
    });
    EXPECT_TRUE(trial.matchesReference());
  }
}

TEST_P(SurveyTest, MoreKeysThanOneBlockSurveys) {
  const AttentionText text{.body = "keep (k.pos + q.row) % 4100 < 50", .qHeads = 1, .dim = 32};
  EXPECT_TRUE(
      Trial(text, {.batch = 1, .qLength = 40, .kvLength = 8300}, platform()).matchesReference());
}

TEST_P(SurveyTest, RandomMasks) {
  for (int seed = 0; seed < fromEnvironment("TREADLE_TEST_SPECS", 60) / 15; ++seed) {
    Random random(seed);
    const AttentionText text{.parameters = RandomExpressions::parameters,
                             .body = "keep " + RandomExpressions(random).predicate(3),
                             .qStorage = random.pick({"dense", "ragged"}),
                             .kvStorage = random.pick({"dense", "ragged"})};
    const Source source{.text = text.str(),
                        .schedule = "survey_mb=8",
                        .gradients = seed % 3 == 2 ? allGradients : std::vector<std::string>()};
    EXPECT_TRUE(Trial(source,
                      {.qLengths = {90, 90},
                       .kvLengths = {random.between(0, 300), random.between(0, 100)},
                       .seed = static_cast<uint64_t>(seed)},
                      platform())
                    .matchesReference());
  }
}

TEST_P(SurveyTest, IsNeverStale) {
  constexpr size_t bytes = 1 << 16;
  const auto textOf = [](const char *relation) {
    return AttentionText{
        .parameters = "n: i32, own: i32[_], other: i32[_]",
        .body = fmt::format("keep (own[q.row] + other[k.pos] + q.pos) % n {} k.pos % 7", relation),
        .qHeads = 1,
        .dim = 32}
        .str();
  };
  Source source{.text = textOf("<"), .schedule = "split_blocks=0"};
  Problem problem{.batch = 1, .qLength = 40, .kvLength = 70, .values = {{"n", "9"}}};
  const Trial owner(source, problem, platform());
  Device &device = owner.device();
  auto *memory = static_cast<std::byte *>(device.allocate(bytes));
  device.clear(memory, bytes, nullptr);

  // Each call differs from the one before in one thing.
  std::vector<int64_t> own{1, 2, 3}, other{0, 5};
  const auto check = [&](const char *change) {
    const Trial trial(source, problem, {.target = GetParam(), .workspace = {memory, bytes}});
    set(trial.inputs.tensor("own"), own);
    set(trial.inputs.tensor("other"), other);
    EXPECT_TRUE(trial.matchesReference()) << change;
  };
  check("the first call");
  check("nothing");
  own[1] = 6;
  check("a table of the query");
  other[0] = 3;
  check("a table of the key");
  problem.values["n"] = "11";
  check("a scalar");
  problem.kvLength = 71;
  check("a length");
  source.text = textOf(">");
  check("the mask");
  // The tables' summary, the states and the words come first, and the digests last.
  for (size_t first = 0; first < 1280; first += 256) {
    device.clear(memory + first, 256, nullptr);
    check("a part of the workspace");
  }
  device.release(memory);
}

TEST_P(SurveyTest, IsNotMadeAgainWhileItHolds) {
  if (onGpu())
    GTEST_SKIP() << "it runs in the simulator";
  constexpr size_t bytes = 1 << 16;
  void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  const auto trialOf = [&](const std::string &score, uint64_t seed) {
    // Tables of reals have no summary, which would be written again.
    const AttentionText text{.parameters = "own: f32[_], other: f32[_]",
                             .body = stripes + (" and own[q.row] <= other[k.pos]" + score)};
    const Problem problem{.batch = 1,
                          .qLength = 70,
                          .kvLength = 200,
                          .seed = seed,
                          .values = {{"own", "1"}, {"other", "2"}}};
    return Trial({.text = text.str(), .schedule = "split_blocks=0"}, problem,
                 {.target = GetParam(), .workspace = {static_cast<std::byte *>(memory), bytes}});
  };
  EXPECT_TRUE(trialOf("", 0).matchesReference());
  // Another layer has the same mask. Any write to the workspace would now be a fault.
  ASSERT_EQ(mprotect(memory, bytes, PROT_READ), 0);
  EXPECT_TRUE(trialOf(" score dot(q, k) / 5", 1).matchesReference());
  munmap(memory, bytes);
}

} // namespace
} // namespace treadle::test
