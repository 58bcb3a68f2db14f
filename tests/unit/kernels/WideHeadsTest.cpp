// Head dims above 256. Hopper has a template for them, and other targets take decode's.
#include "tests/unit/kernels/Harness.h"

#include <fmt/format.h>

namespace treadle::test {
namespace {

constexpr const char *causal = "keep k.pos <= q.pos";

AttentionText latent(int heads, const std::string &body = causal) {
  return {.body = body,
          .kvStorage = "paged",
          .qHeads = heads,
          .dim = 576,
          .vDim = 512,
          .valuesInKeys = true};
}

class WideHeadsTest : public OnEachTarget {};

TEST_P(WideHeadsTest, LatentAttentionTakesAnyHeadsAndQueries) {
  for (const auto &[heads, queries] : {std::pair{128, 1}, {16, 5}, {20, 4}, {96, 2}, {3, 30}})
    EXPECT_TRUE(
        Trial(latent(heads),
              {.qLengths = {queries, queries}, .kvLengths = {150, 64}, .logits = Logits::Mixed},
              platform())
            .matchesReference());
}

TEST_P(WideHeadsTest, InAMixedBatchOnAnyPages) {
  for (const auto &[heads, pageSize] : {std::pair{16, 64}, {32, 1}, {8, 24}}) {
    AttentionText text = latent(heads);
    text.qStorage = "ragged";
    EXPECT_TRUE(Trial(text,
                      {.qLengths = {1, 0, 19, 2, 1},
                       .kvLengths = {131, 5, 19, 70, 0},
                       .pageSize = pageSize,
                       .gaps = true},
                      platform())
                    .matchesReference());
  }
}

TEST_P(WideHeadsTest, WithValuesOfTheirOwn) {
  for (const auto &[dim, vDim] : {std::pair{512, 512}, {576, 512}, {320, 72}, {64, 392}})
    EXPECT_TRUE(
        Trial({.body = causal, .kvStorage = "ragged", .qHeads = 2, .dim = dim, .vDim = vDim},
              {.qLengths = {40, 40}, .kvLengths = {101, 40}, .logits = Logits::Mixed}, platform())
            .matchesReference());
}

TEST_P(WideHeadsTest, WithClauses) {
  for (const char *body :
       {"keep 0 <= q.pos - k.pos < 50 score softcap(dot(q, k) / 24, 20) weights softmax(sink = 1)",
        "keep k.pos % 3 != 0 weights sigmoid(dot(q, k) / 24 - 3) output out * (1 + channel % 7)",
        "query q * (1 + q.pos % 2)"})
    EXPECT_TRUE(Trial(latent(32, body), {.batch = 1, .qLength = 3, .kvLength = 170}, platform())
                    .matchesReference());
}

TEST_P(WideHeadsTest, WithListsOfKeys) {
  for (const auto &[heads, clause] : {std::pair{128, ""}, {24, "keep k.pos % 5 != 0"}}) {
    AttentionText text =
        latent(heads, "keys indices[q.start + q.row, n] for n < 150\n" + std::string(clause));
    text.parameters = "indices: index[tokens, 150]";
    text.qStorage = "ragged";
    text.kvStorage = "indexed";
    EXPECT_TRUE(Trial(text, {.qLengths = {1, 0, 2}, .kvLengths = {90, 90, 90}}, platform())
                    .matchesReference());
  }
}

TEST_P(WideHeadsTest, QueriesMayComeInTwoParts) {
  for (const auto &[heads, first, rest] : {std::tuple{32, 512, 64}, {4, 512, 64}, {2, 128, 40}})
    for (const Layout layout : {Layout::Contiguous, Layout::Misaligned}) {
      const std::string text = fmt::format(
          "attention pair(q: ragged bf16[{0}, {1}], k: paged bf16[1, {1} + {2}], v: k[:{1}],"
          "  q_rest: ragged bf16[{0}, {2}]) -> bf16 {{ keep k.pos <= q.pos }}",
          heads, first, rest);
      EXPECT_TRUE(Trial(Source{text},
                        {.qLengths = {1, 18},
                         .kvLengths = {70, 40},
                         .layout = layout,
                         .logits = Logits::Mixed},
                        platform())
                      .matchesReference());
    }
}

/// DeepSeek's token of 656 bytes.
Source packedLatent(const char *storage, int heads, const std::string &body,
                    const char *parameters = "") {
  return {fmt::format("attention packed(q: ragged bf16[{1}, 576], k: {0} e4m3[1, 512], v: k[:512],"
                      "  k_steps: {0} f32[1, 4], k_rest: {0} bf16[1, 64]{3}) -> bf16 {{ {2} }}",
                      storage, heads, body, parameters)};
}

class WideningLoaderTest : public OnEachTarget {
protected:
  void SetUp() override {
    if (GetParam() != "sm_90a")
      GTEST_SKIP() << "CachesTest has these caches on the decode template";
  }
};

TEST_P(WideningLoaderTest, OnAnyPages) {
  for (const auto &[heads, pageSize] : {std::pair{128, 64}, {16, 5}})
    EXPECT_TRUE(Trial(packedLatent("paged", heads, causal),
                      {.qLengths = {1, 0, 3, 1},
                       .kvLengths = {331, 5, 70, 0},
                       .pageSize = pageSize,
                       .gaps = true,
                       .logits = Logits::Mixed},
                      platform())
                    .matchesReference());
}

TEST_P(WideningLoaderTest, WithListsOfKeys) {
  EXPECT_TRUE(Trial(packedLatent("indexed", 64, "keys indices[q.start + q.row, n] for n < 150",
                                 ", indices: index[tokens, 150]"),
                    {.qLengths = {1, 0, 2}, .kvLengths = {90, 90, 90}}, platform())
                  .matchesReference());
}

TEST_P(WideningLoaderTest, TheStepsOfKeysThatNoQuerySeesMayBeNaN) {
  Trial trial(packedLatent("dense", 32, "keep 0 <= q.pos - k.pos < 20"),
              {.batch = 1, .qLength = 2, .kvLength = 170}, platform());
  fill(narrow(trial.inputs.tensor("k_steps"), 1, 0, 149),
       [](const Index &) { return std::nan(""); });
  EXPECT_TRUE(trial.matchesReference());
}

TEST_P(WideningLoaderTest, OtherFormatsAndSchedules) {
  for (const auto &[parameters, schedule] :
       {std::pair{"q: f16[32, 576], k: paged e4m3[1, 576], v: k[:512]", "wide.keys=64"},
        {"q: bf16[40, 528], k: ragged e5m2[2, 528], k_steps: ragged f32[2], v: k[:400]",
         "wide.keys=48"},
        {"q: bf16[24, 280], k: e4m3[1, 256], k_rest: dense bf16[1, 24], v: k[:256]",
         "wide.keys=16 wide.stages=3"}}) {
    const Source source{.text = fmt::format("attention t({}) -> bf16 {{ {} }}", parameters, causal),
                        .schedule = schedule};
    EXPECT_TRUE(
        Trial(source, {.qLengths = {2, 2}, .kvLengths = {101, 40}}, platform()).matchesReference());
  }
}

TREADLE_ON_EACH_TARGET(WideHeadsTest);
TREADLE_ON_EACH_TARGET(WideningLoaderTest);

} // namespace
} // namespace treadle::test
