// Weights other than a softmax, reductions over keys, and results for each row.
#include "tests/unit/kernels/Harness.h"

namespace treadle::test {
namespace {

using WeightsTest = OnEachTarget;
TREADLE_ON_EACH_TARGET(WeightsTest);

constexpr const char *logit = "let x = dot(q, k) / sqrt(D) keep 0 <= q.pos - k.pos < 1700\n";
constexpr const char *bodies[] = {
    "weights sigmoid(x - 3) result count = key_sum(1)",
    "weights max(x, 0) ** 2 * gains[k.pos] output out / (key_sum(abs(x)) + 1)",
    "let p = softmax(sink = gains[q.head], dropout = 0.25, seed = 3) weights p * gains[k.pos]\n"
    "result top = key_max(x) result mean = key_sum(p * x) result least = -key_max(-x)",
    "let size = softmax() * (1 - exp(-abs(x))) score max(x, 0) weights select(x > 0, size, 0)\n"
    "output out / (key_sum(size) + 1e-6)"};

AttentionText textOf(const char *body) {
  return {.parameters = "gains: f32[_]",
          .body = std::string(logit) + body,
          .qStorage = "ragged",
          .kvStorage = "paged"};
}

TEST_P(WeightsTest, GiveSumsThatAreKnown) {
  for (const int64_t queries : {1, 40}) {
    const Trial trial({.body =
                           "keep 0 < k.pos <= q.pos weights -k.pos / 4 result keys = key_sum(1) "
                           "result last = key_max(k.pos) result head = q.head",
                       .outType = "f32"},
                      {.batch = 1, .qLength = queries, .kvLength = 40}, platform());
    fill(trial.inputs.tensor("v"), [](const Index &) { return 2; });
    const Inputs after = trial.run();
    for (int64_t row = 0; row < queries; ++row) {
      const auto last = static_cast<double>(40 - queries + row);
      EXPECT_EQ(elementAt(after.tensor("out"), {0, row, 1, 5}), -last * (last + 1) / 4);
      EXPECT_EQ(elementAt(after.tensor("keys"), {0, row, 1}), last);
      EXPECT_EQ(elementAt(after.tensor("last"), {0, row, 1}), last == 0 ? -INFINITY : last);
      EXPECT_EQ(elementAt(after.tensor("head"), {0, row, 1}), 1);
    }
  }
}

TEST_P(WeightsTest, ASigmoidKeepsItsPrecisionInBothTails) {
  // Each row has one key, and so gives its own weight, rounded once.
  const AttentionText text{.parameters = "x: f32[_]",
                           .body = "keep k.pos == q.pos weights sigmoid(dot(q, k) + x[q.pos // 4])",
                           .outType = "f32",
                           .qHeads = 1};
  const std::vector<double> logits{-INFINITY, -200, -80, -20.5, -9, -1, 0, 3, 200, INFINITY, NAN};
  const int64_t length = 4 * std::ssize(logits);
  const Trial trial(text, {.batch = 1, .qLength = length, .kvLength = length}, platform());
  fill(trial.inputs.tensor("q"), [](const Index &) { return 0; });
  fill(trial.inputs.tensor("v"), [](const Index &) { return 1; });
  fill(trial.inputs.tensor("x"), [&](const Index &at) { return logits[at[0] % logits.size()]; });
  const Inputs after = trial.run();
  for (int64_t row = 0; row < length; ++row) {
    const double exact = static_cast<float>(1 / (1 + std::exp(-logits[row / 4])));
    const double weight = elementAt(after.tensor("out"), {0, row, 0, 0});
    if (std::isnan(exact))
      EXPECT_TRUE(std::isnan(weight));
    else
      EXPECT_NEAR(weight, exact, exact * 0x1p-8) << "at " << logits[row / 4];
  }
}

TEST_P(WeightsTest, InAMixedBatch) {
  for (const char *body : bodies)
    for (const auto &[type, dim] : {std::pair{"bf16", 64}, {"f16", 128}}) {
      AttentionText text = textOf(body);
      text.qType = type;
      text.dim = dim;
      const Problem problem{
          .qLengths = {140, 1, 30, 3}, .kvLengths = {250, 300, 20, 0}, .logits = Logits::Mixed};
      EXPECT_TRUE(Trial(text, problem, platform()).matchesReference());
    }
}

TEST_P(WeightsTest, WhenDecodeSplitsTheKeys) {
  for (const char *body : bodies)
    for (const int sms : {2, 7})
      EXPECT_TRUE(Trial(textOf(body), {.batch = 1, .qLength = 2, .kvLength = 1900}, platform(sms))
                      .matchesReference());
}

TEST_P(WeightsTest, OnListsOfKeys) {
  EXPECT_TRUE(Trial({.body = std::string("keys q.pos - 3 * n for n < 70 ") + logit + bodies[0]},
                    {.qLength = 3, .kvLength = 150}, platform())
                  .matchesReference());
}

TEST_P(WeightsTest, IgnoreWhatHiddenKeysHold) {
  for (const char *body : bodies)
    for (const int64_t queries : {2, 70}) {
      const AttentionText text{.parameters = "gains: f32[_]",
                               .body =
                                   std::string("let x = dot(q, k) / 8 keep k.pos % 3 > 0 ") + body};
      const Trial trial(text, {.batch = 1, .qLength = queries, .kvLength = 100}, platform());
      for (const char *name : {"k", "v"})
        fill(trial.inputs.tensor(name), [&](const Index &at) {
          return at[1] % 3 == 0 ? NAN : elementAt(trial.inputs.tensor(name), at);
        });
      EXPECT_TRUE(trial.matchesReference());
    }
}

} // namespace
} // namespace treadle::test
