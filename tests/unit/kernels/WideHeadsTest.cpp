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

TREADLE_ON_EACH_TARGET(WideHeadsTest);

} // namespace
} // namespace treadle::test
