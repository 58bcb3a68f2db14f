// The schedule keys stage_tables and stage_pairs change where entries are read from, and no bit of
// the result.
#include "tests/unit/kernels/Counting.h"
#include "tests/unit/support/RandomExpressions.h"

namespace treadle::test {
namespace {

class StagedTablesTest : public testing::Test {
protected:
  void SetUp() override {
    if (targets().front() != "sm_90a")
      GTEST_SKIP() << "the GPU is no Hopper";
  }

  static void check(const AttentionText &text, const Problem &problem, const std::string &schedule,
                    int sms, const std::string &key = "stage_tables") {
    const auto trialWith = [&](const char *value) {
      return Trial(Source{.text = text.str(), .schedule = schedule + " " + key + value}, problem,
                   {"sm_90a", sms, problem.seed});
    };
    const Trial staged = trialWith("=1");
    const Inputs after = staged.run();
    EXPECT_TRUE(staged.matchesReference(after));
    const Inputs unstaged = trialWith("=0").run();
    EXPECT_TRUE(bitsOf(after.tensor("out")) == bitsOf(unstaged.tensor("out")))
        << text.str() << schedule;
  }
};

TEST_F(StagedTablesTest, EveryTypeAndIndex) {
  const AttentionText text{
      .parameters = "live: bool[batch, _], order: index[_], gain: bf16[HK, _], fine: f64[_], "
                    "code: e4m3[_], late: i8[_], own: f32[HQ, _]",
      .body = "keep live[request, k.pos] or late[k.pos - (k.len - q.len)] > q.start % 3\n"
              "score dot(q, k) / 8 + gain[k.head, order[k.pos]] + f32(fine[k.len - 1 - k.pos]) "
              "+ code[k.start + k.pos] + own[q.head, k.pos]",
      .qStorage = "ragged",
      .kvStorage = "ragged",
      .qHeads = 4,
      .kvHeads = 2};
  check(text, {.qLengths = {70, 0, 30}, .kvLengths = {200, 9, 130}}, "keys=80", 1);
}

TEST_F(StagedTablesTest, EveryOrderOfWork) {
  // More steps than the ring has slots, in several tiles.
  const AttentionText text{.parameters = "ids: i32[_], gain: f32[_]",
                           .body = "keep k.pos <= q.pos and ids[q.pos] <= ids[k.pos] + 2\n"
                                   "score dot(q, k) / 8 + gain[k.pos]",
                           .kvStorage = "paged"};
  for (const char *schedule :
       {"", "rows=128 hopeful=1", "q_buffers=1 overlap_tiles=0", "ping_pong=0 pack=1"})
    check(text, {.batch = 1, .qLength = 200, .kvLength = 650}, schedule, 2);
}

AttentionText withTerm(const char *parameters, const std::string &term, int qHeads = 2) {
  return {.parameters = parameters, .body = "score dot(q, k) / 8 + " + term, .qHeads = qHeads};
}

TEST_F(StagedTablesTest, MatricesOfEveryShape) {
  const Problem problem{.batch = 2, .qLength = 100, .kvLength = 200};
  const auto checkTerm = [&](const AttentionText &text, const char *schedule) {
    check(text, problem, schedule, 2, "stage_pairs");
  };
  checkTerm(withTerm("bias: bf16[batch, HQ, q.len, k.len]", "bias[request, q.head, q.row, k.pos]"),
            "");
  // Heads share it, and the reads leave it on three sides.
  checkTerm(withTerm("bias: f32[70, 152]", "bias[q.pos + -110, k.pos]"), "rows=128 keys=80");
  checkTerm(withTerm("a: f16[q.len, HQ, k.len], b: f16[HK, q.len, k.len], gain: f32[_]",
                     "a[q.row, q.head, k.pos] * b[k.head, q.row, k.pos] + gain[k.pos]"),
            "pack=1 q_buffers=1 overlap_tiles=0 ping_pong=0");
  // TMA cannot read rows of this length.
  checkTerm(withTerm("bias: bf16[q.len, 199]", "bias[q.row, k.pos]"), "");
}

TEST_F(StagedTablesTest, TermsByDistance) {
  AttentionText text = withTerm(
      "bucket: i32[90], bias: f32[HQ, 8], near: bf16[50]",
      "2 * bias[q.head, bucket[min(abs(q.pos - k.pos), 89)] % 8] + near[k.pos - q.row]", 4);
  text.qStorage = text.kvStorage = "ragged";
  for (const char *schedule : {"", "rows=128 keys=80 pack=1 hopeful=1"})
    check(text, {.qLengths = {70, 0, 30}, .kvLengths = {500, 9, 130}}, schedule, 1, "stage_pairs");
}

TEST_F(StagedTablesTest, SparesTheReadsForEachPair) {
  if (onGpu())
    GTEST_SKIP() << "it runs in the simulator";
  const auto reads = [](const char *parameters, const char *term) {
    const Trial trial(withTerm(parameters, term),
                      {.batch = 1, .qLength = 96, .kvLength = 192, .layout = Layout::Padded},
                      {"sm_90a"});
    return countLines(trial, "sm_90a", "test_prefill", {"ld.global.nc.u16"});
  };
  EXPECT_EQ(reads("bias: bf16[q.len, k.len]", "bias[q.row, k.pos]"), 0);
  EXPECT_LT(reads("bias: bf16[_]", "bias[q.row - k.pos]"), 96 * 192 / 10);
}

TEST_F(StagedTablesTest, LargerTilesStillFitBesideAMatrix) {
  AttentionText text = withTerm("bias: bf16[q.len, k.len]", "bias[q.row, k.pos]");
  text.dim = 128;
  EXPECT_TRUE(Trial({.text = text.str(), .schedule = "keys=160"},
                    {.batch = 1, .qLength = 40, .kvLength = 200}, {"sm_90a"})
                  .matchesReference());
}

TEST_F(StagedTablesTest, RandomExpressions) {
  for (int seed = 0; seed < fromEnvironment("TREADLE_TEST_SPECS", 60) / 10; ++seed) {
    Random random(seed);
    RandomExpressions expressions(random);
    std::string body = "keep " + expressions.predicate(2);
    body += "\nscore " + expressions.score(2);
    body += " + gains[k.pos + " + expressions.integer(1) + " % 3]";
    const AttentionText text{.parameters = RandomExpressions::parameters,
                             .body = body,
                             .qStorage = random.pick({"dense", "ragged"}),
                             .kvStorage = random.pick({"dense", "ragged", "paged"}),
                             .dim = random.pick({64, 128})};
    check(text,
          {.qLengths = {90, 90},
           .kvLengths = {random.between(0, 400), random.between(0, 100)},
           .seed = static_cast<uint64_t>(seed)},
          "", random.pick({1, 3}));
  }
}

} // namespace
} // namespace treadle::test
