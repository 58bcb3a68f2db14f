// Caches with steps, with a rest of K, and of i4; and the transforms that write them.
#include "tests/unit/kernels/Harness.h"

#include <fmt/format.h>

namespace treadle::test {
namespace {

/// Each @ stands for the storage kind.
Source attention(const std::string &storage, std::string parameters,
                 const std::string &body = "keep k.pos <= q.pos", const char *type = "bf16") {
  for (size_t at = 0; (at = parameters.find('@')) != std::string::npos;)
    parameters.replace(at, 1, storage);
  return {fmt::format("attention test({}) -> {} {{ {} }}", parameters, type, body)};
}

/// One launch takes the prompt, and another the decodes, which it splits.
const Problem mixedBatch{.qLengths = {1, 40, 0, 2},
                         .kvLengths = {530, 75, 3, 17},
                         .gaps = true,
                         .logits = Logits::Mixed};
const Problem decodes{.qLengths = {1, 1}, .kvLengths = {150, 33}};

class CachesTest : public OnEachTarget {};

TEST_P(CachesTest, StepsForEachTokenAndHeadInEveryKindOfStorage) {
  for (const auto &[storage, type, cache] : {std::tuple{"paged", "bf16", "i8"},
                                             {"ragged", "f16", "e4m3"},
                                             {"paged", "f16", "i4"},
                                             {"dense", "bf16", "i4"}}) {
    const std::string parameters =
        fmt::format("q: ragged {0}[4, 128], k: @ {1}[2, 128], v: @ {1}[2, 128], "
                    "k_steps: @ f32[2], v_steps: @ f32[2]",
                    type, cache);
    EXPECT_TRUE(
        Trial(attention(storage, parameters, "keep k.pos <= q.pos", type), mixedBatch, platform())
            .matchesReference());
  }
}

TEST_P(CachesTest, GroupsAndMixedFormats) {
  for (const char *parameters :
       {"q: bf16[2, 128], k: @ i4[1, 128], v: @ i4[1, 64], k_steps: @ f32[1, 4], "
        "v_steps: @ f32[1, 2]",
        "q: bf16[2, 64], k: @ e5m2[1, 64], v: @ i4[1, 160], k_steps: @ f32[1, 2]",
        "q: bf16[2, 160], k: @ i4[1, 160], v: @ bf16[1, 64], k_steps: @ f32[1, 1]",
        "q: bf16[2, 80], k: @ bf16[1, 64], k_rest: @ bf16[1, 16], v: @ i8[1, 48], "
        "v_steps: @ f32[1, 3]",
        // Groups that are applied to the elements, and rows that end inside a piece.
        "q: bf16[2, 40], k: @ i4[1, 40], v: @ i4[1, 22], k_steps: @ f32[1, 5], v_steps: @ "
        "f32[1]"}) {
    Problem call = decodes;
    call.pageSize = 5;
    EXPECT_TRUE(Trial(attention("paged", parameters), call, platform()).matchesReference());
  }
}

TEST_P(CachesTest, LongPrompts) {
  for (const auto &[parameters, pageSize] :
       {std::pair{"q: i8[2, 64], k: @ i8[1, 64], v: k[:32], k_steps: @ f32[1]", 8},
        {"q: f16[2, 96], k: @ i4[1, 96], v: @ i4[1, 160], v_steps: @ f32[1, 1]", 3},
        {"q: bf16[2, 64], k: @ i8[1, 64], v: @ i4[1, 64], k_steps: @ f32[1, 2], "
         "v_steps: @ f32[1, 2]",
         16}})
    EXPECT_TRUE(Trial(attention("paged", parameters),
                      {.batch = 1, .qLength = 70, .kvLength = 150, .pageSize = pageSize},
                      platform())
                    .matchesReference());
}

TEST_P(CachesTest, RowsThatAreNotAligned) {
  Problem call = decodes;
  call.layout = Layout::Scattered;
  EXPECT_TRUE(Trial(attention("dense", "q: bf16[2, 64], k: i4[1, 64], v: i4[1, 64], "
                                       "k_steps: @ f32[1, 2], v_steps: @ f32[1]"),
                    call, platform())
                  .matchesReference());
}

TEST_P(CachesTest, ClausesSeeWhatAKeyMeans) {
  EXPECT_TRUE(Trial(attention("paged",
                              "q: bf16[2, 96], k: @ i4[1, 64], k_rest: @ bf16[1, 32], "
                              "v: @ i8[1, 32], k_steps: @ f32[1, 2], v_steps: @ f32[1]",
                              "key rmsnorm(k) + k[95 - channel] "
                              "weights softmax() * sigmoid(dot(q, k) / 10)"),
                    decodes, platform())
                  .matchesReference());
}

TEST_P(CachesTest, DeepSeeksTokenOnPages) {
  EXPECT_TRUE(Trial(attention("paged", "q: bf16[16, 576], k: @ e4m3[1, 512], k_steps: @ f32[1, 4], "
                                       "k_rest: @ bf16[1, 64], v: k[:512]"),
                    {.qLengths = {1, 1}, .kvLengths = {140, 70}, .logits = Logits::Mixed},
                    platform())
                  .matchesReference());
}

TEST_P(CachesTest, TheStepsOfKeysThatNoQuerySeesMayBeNaN) {
  for (const int64_t queries : {1, 40}) {
    Trial trial(attention("dense",
                          "q: bf16[2, 64], k: i8[1, 64], v: i8[1, 64], k_steps: @ f32[1], "
                          "v_steps: @ f32[1]",
                          "keep 0 <= q.pos - k.pos < 20"),
                {.batch = 1, .qLength = queries, .kvLength = 170}, platform());
    for (const char *name : {"k_steps", "v_steps"})
      fill(narrow(trial.inputs.tensor(name), 1, 0, 170 - queries - 19),
           [](const Index &) { return std::nan(""); });
    EXPECT_TRUE(trial.matchesReference());
  }
}

TEST_P(CachesTest, SmallStepsDoNotFlushWeightsInF16) {
  EXPECT_TRUE(Trial(attention("dense",
                              "q: f16[2, 64], k: f16[1, 64], v: e4m3[1, 64], "
                              "v_steps: @ f32[1]",
                              "", "f32"),
                    {.batch = 1, .qLength = 1, .kvLength = 100, .values = {{"v_steps", "1e-9"}}},
                    platform())
                  .matchesReference());
}

TEST_P(CachesTest, ATransformRoundsAndSaturatesToI4) {
  const Trial trial(Source{"transform t(x: ragged f32[1, 12]) -> (y: ragged i4[1, 12]) { y <- x }"},
                    {.batch = 1, .qLength = 1}, platform());
  const std::array values{0.5,  1.5,       -0.5,         -2.5, 7.5, 1e9,
                          -8.5, -HUGE_VAL, std::nan(""), -1.,  3.2, 6.};
  fill(trial.inputs.tensor("x"), [&](const Index &at) { return values[at[2]]; });
  EXPECT_EQ(bitsOf(trial.run().tensor("y")), "\x20\xe0\x77\x88\xf0\x63");
}

TEST_P(CachesTest, ATransformWritesI4BesideARope) {
  const Source source{R"(
    rope turn() { pairs halves(12, offset = 6) frequency 0.5 ** pair }
    transform t(x: ragged bf16[3, 64], slot: ragged index[], cache: paged i4[3, 64]) {
      cache[slot] <- 3 * turn(x, token)
    })"};
  for (const Layout layout : {Layout::Contiguous, Layout::Misaligned})
    EXPECT_TRUE(Trial(source, {.qLength = 9, .layout = layout}, platform()).matchesReference());
}

TREADLE_ON_EACH_TARGET(CachesTest);

} // namespace
} // namespace treadle::test
