// Hopper's prefill with its keys split. Short blocks and pieces make small calls split.
#include "tests/unit/kernels/Harness.h"

namespace treadle::test {
namespace {

constexpr const char *causal = "keep k.pos <= q.pos";
constexpr const char *shortPieces = "keys=32 wide.keys=16 split_blocks=1";

class SplitKeysTest : public testing::Test {
protected:
  void SetUp() override {
    if (targets().front() != "sm_90a")
      GTEST_SKIP() << "this GPU is not a Hopper";
  }

  static Trial trialOf(const AttentionText &text, const Problem &problem, int sms,
                       const std::string &schedule = shortPieces) {
    return {Source{.text = text.str(), .schedule = schedule}, problem, {"sm_90a", sms}};
  }
};

TEST_F(SplitKeysTest, FewTilesAreSplitAndFullWavesAreNot) {
  const AttentionText text{.body = causal, .outType = "f32", .qHeads = 4, .dim = 128};
  const auto bits = [&](int64_t batch, const std::string &schedule) {
    const Trial trial =
        trialOf(text, {.batch = batch, .qLength = 20, .kvLength = 700}, 4, schedule);
    const Inputs after = trial.run();
    EXPECT_TRUE(trial.matchesReference(after));
    return bitsOf(after.tensor("out"));
  };
  EXPECT_FALSE(bits(1, shortPieces) == bits(1, "keys=32 split_blocks=0"));
  if (!onGpu()) {
    EXPECT_TRUE(bits(4, shortPieces) == bits(4, "keys=32 split_blocks=0"));
    EXPECT_FALSE(bits(5, shortPieces) == bits(5, "keys=32 split_blocks=0"));
  }
}

TEST_F(SplitKeysTest, ALongLastWaveIsSplitIfThereIsNoMask) {
  const int heads = onGpu() ? 27 : 1;
  const AttentionText text{.outType = "f32", .qHeads = heads, .kvHeads = heads, .dim = 128};
  const Problem fiveTilesOfEachHead{.batch = 1, .qLength = 520, .kvLength = 520};
  const Trial trial = trialOf(text, fiveTilesOfEachHead, 4);
  const Inputs split = trial.run();
  const Inputs whole = trialOf(text, fiveTilesOfEachHead, 4, "keys=32 split_blocks=0").run();
  EXPECT_TRUE(trial.matchesReference(split));
  EXPECT_FALSE(bitsOf(split.tensor("out")) == bitsOf(whole.tensor("out")));
}

/// The bits show whether prefill ran, since only it reads `split_blocks`.
TEST_F(SplitKeysTest, SmallCallsAreLeftToDecode) {
  const auto isLeft = [](const char *storage, int64_t queries, int64_t keys) {
    const AttentionText text{.body = causal, .qStorage = storage, .outType = "f32", .qHeads = 8};
    const auto bits = [&](const char *schedule) {
      Problem problem{.batch = 1, .qLength = queries, .kvLength = keys};
      if (text.qStorage == "ragged") // Too low for the longer one.
        problem.values["max_q_len"] = "19";
      const Trial trial = trialOf(text, problem, 12, schedule);
      const Inputs after = trial.run();
      EXPECT_TRUE(trial.matchesReference(after));
      return bitsOf(after.tensor("out"));
    };
    return bits("split_blocks=1") == bits("split_blocks=0");
  };
  EXPECT_TRUE(isLeft("dense", 5, 1100));
  EXPECT_TRUE(isLeft("ragged", 19, 1100));
  EXPECT_FALSE(isLeft("dense", 5, 1000));
  EXPECT_FALSE(isLeft("ragged", onGpu() ? 600 : 51, 1100));
}

TEST_F(SplitKeysTest, WithEveryKindOfClause) {
  for (const AttentionText &text :
       {AttentionText{.qHeads = 3},
        {.body = "keep 0 <= q.pos - k.pos < 100 or k.pos < 4", .qHeads = 4, .dim = 80},
        {.body = "keep 0 <= q.pos - k.pos < 40", .kvStorage = "paged", .kType = "e4m3"},
        {.parameters = "s: f32[HQ]",
         .body = "keep k.pos <= q.pos weights softmax(sink = s[q.head]) output out * 2",
         .kvStorage = "ragged",
         .dim = 256},
        {.body = "weights sigmoid(dot(q, k) / 8 - 5)"},
        {.body = "keep k.pos <= q.pos result top = key_max(dot(q, k))"},
        {.body = causal,
         .kvStorage = "paged",
         .qHeads = 32,
         .dim = 320,
         .vDim = 272,
         .valuesInKeys = true}})
    for (const Logits logits : {Logits::Normal, Logits::Mixed})
      EXPECT_TRUE(
          trialOf(
              text,
              {.batch = 1, .qLength = text.dim > 256 ? 3 : 21, .kvLength = 600, .logits = logits},
              5)
              .matchesReference());
}

TEST_F(SplitKeysTest, TheLongRequestsOfAMixedBatch) {
  Problem problem{.gaps = true, .logits = Logits::Mixed};
  for (int64_t request = 0; request < 70; ++request) {
    const bool isLong = request == 2 || request == 66;
    problem.qLengths.push_back(isLong ? 9 + request / 2 : request == 40 ? 100 : request % 3);
    problem.kvLengths.push_back(isLong ? 1900 : request == 40 ? 100 : request);
  }
  for (const int sms : {2, 7})
    EXPECT_TRUE(trialOf({.body = causal, .qStorage = "ragged", .kvStorage = "paged", .qHeads = 4},
                        problem, sms)
                    .matchesReference());
}

/// One request's first tile, which is cut short, is followed by a segment of one block. A warpgroup
/// may store that while another still folds.
TEST_F(SplitKeysTest, WarpsKeepToTheirOwnRowsOfASegment) {
  const Problem problem{.qLengths = {24, 48, 24},
                        .kvLengths = {140, 140, 140},
                        .values = {{"batch_invariant", "true"}}};
  EXPECT_TRUE(
      trialOf({.body = causal, .qStorage = "ragged", .kvStorage = "paged", .qHeads = 4}, problem, 1)
          .matchesReference());
}

/// A long chunk fills the GPU and folds its segments in turn. A short one has them merged.
TEST_F(SplitKeysTest, FixedPointsGiveARowTheSameBitsInEveryChunk) {
  for (AttentionText text :
       {AttentionText{.body = causal, .qHeads = 4, .dim = 128},
        {.parameters = "s: f32[HQ]",
         .body = "keep 0 <= q.pos - k.pos < 300 weights softmax(sink = s[q.head])",
         .qHeads = 4},
        {.body = "keep k.pos <= q.pos output out * rsqrt(row_mean(out * out) + 1)", .qHeads = 4},
        {.body = causal, .qHeads = 2, .dim = 320, .vDim = 272, .valuesInKeys = true}}) {
    text.qStorage = "ragged";
    text.kvStorage = "paged";
    text.outType = "f32";
    const int64_t queries = onGpu() ? 9000 : 200, history = 90;
    Trial trial = trialOf(text,
                          {.batch = 1,
                           .qLength = queries,
                           .kvLength = history + queries,
                           .values = {{"batch_invariant", "true"}},
                           .logits = Logits::Mixed},
                          2);
    const Inputs whole = trial.run();
    EXPECT_TRUE(trial.matchesReference(whole));
    const auto all = trial.inputs.byName();
    for (const auto &[first, count] : {std::pair<int64_t, int64_t>{queries - 1, 1},
                                       {37, 1},
                                       {38, 1},
                                       {160, 9},
                                       {3, 5},
                                       {21, 170}}) {
      for (const char *name : {"q", "out", "lse"})
        trial.inputs[name] = narrow(std::get<Tensor>(all.at(name)), 0, first, count);
      set(trial.inputs.tensor("kv_lens"), {history + first + count});
      set(trial.inputs.tensor("q_starts"), {0, count});
      const Inputs chunk = trial.run();
      for (const char *name : {"out", "lse"})
        EXPECT_TRUE(bitsOf(chunk.tensor(name)) ==
                    bitsOf(narrow(whole.tensor(name), 0, first, count)))
            << name << ", " << count << " queries from " << first << " of\n"
            << text.str();
    }
  }
}

} // namespace
} // namespace treadle::test
