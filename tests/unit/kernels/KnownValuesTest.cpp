// The ways in which attention kernels commonly fail, each against a value known in advance.
#include "tests/unit/kernels/Harness.h"

namespace treadle::test {
namespace {

/// Q = 0 and V[j] = j + 1, so that an output is the mean of j + 1 over the keys that it sees.
void makeRamp(Inputs &inputs) {
  const Tensor &v = inputs.tensor("v");
  fill(inputs.tensor("q"), [](const Index &) { return 0; });
  fill(v, [&](const Index &at) { return at[v.rank - 3] + 1; });
}

/// The last channel of the last head, for each token of a dense request or of a ragged batch.
std::vector<double> rowsOf(const Inputs &after, std::string_view name = "out") {
  Tensor result = after.tensor(name);
  if (after.tensor("out").rank == 4)
    result = subtensor(result, 0);
  std::vector<double> rows;
  for (int64_t token = 0; token < result.shape[0]; ++token)
    rows.push_back(elementAt(result, {token, result.shape[1] - 1, result.shape[2] - 1}));
  return rows;
}

using Rows = std::vector<double>;

/// Each test runs through the prefill template and through the decode template.
class KnownValuesTest : public testing::TestWithParam<std::tuple<std::string, bool>> {
protected:
  /// Q is made ragged, so that the hint picks the template.
  Trial make(AttentionText text, Problem problem) const {
    const auto &[target, isDecode] = GetParam();
    text.qStorage = "ragged";
    problem.values["max_q_len"] = isDecode ? "1" : "1000";
    return {text, problem, {target}};
  }

  Inputs runRamp(AttentionText text, const Problem &problem) const {
    text.qType = "f16";
    Trial trial = make(text, problem);
    makeRamp(trial.inputs);
    return trial.run();
  }
};

TEST_P(KnownValuesTest, ARowThatSeesNothingIsZero) {
  Inputs after = runRamp({.body = "keep q.row == 1 and k.pos == 511 or q.row == 2 and k.pos == 0"},
                         {.batch = 1, .qLength = 3, .kvLength = 512});
  EXPECT_EQ(rowsOf(after), (Rows{0, 512, 1}));
  EXPECT_EQ(rowsOf(after, "lse"), (Rows{-INFINITY, 0, 0}));
}

TEST_P(KnownValuesTest, AScoreOfMinusInfinityHidesItsKey) {
  Inputs after = runRamp({.body = "score select(k.pos == 511 * q.row - 511, dot(q, k), -inf)"},
                         {.batch = 1, .qLength = 3, .kvLength = 512});
  EXPECT_EQ(rowsOf(after), (Rows{0, 1, 512}));
  EXPECT_EQ(rowsOf(after, "lse"), (Rows{-INFINITY, 0, 0}));
}

TEST_P(KnownValuesTest, HugelyNegativeScoresGiveAnOrdinarySoftmax) {
  for (const char *shift : {"-1e5", "-1.2345e12", "-1e30", "-3.4028234e38"}) {
    Inputs after =
        runRamp({.parameters = "shift: f32", .body = "score dot(q, k) / 8 + shift"},
                {.batch = 1, .qLength = 2, .kvLength = 301, .values = {{"shift", shift}}});
    EXPECT_EQ(rowsOf(after), (Rows{151, 151})) << shift;
    EXPECT_NEAR(rowsOf(after, "lse")[0] / (std::stod(shift) + std::log(301)), 1, 1e-6) << shift;
  }
}

TEST_P(KnownValuesTest, CausalIsAlignedBottomRight) {
  AttentionText causal{.body = "keep k.pos <= q.pos"};
  EXPECT_EQ(rowsOf(runRamp(causal, {.batch = 1, .qLength = 3, .kvLength = 7})), (Rows{3, 3.5, 4}));
  EXPECT_EQ(rowsOf(runRamp(causal, {.batch = 1, .qLength = 3, .kvLength = 2})), (Rows{0, 1, 1.5}));
}

TEST_P(KnownValuesTest, AWindowCountsTheQueryItself) {
  auto lastRow = [&](const char *window) {
    return rowsOf(
               runRamp({.parameters = "window: i32",
                        .body = "keep k.pos <= q.pos and q.pos - k.pos < window"},
                       {.batch = 1, .qLength = 8, .kvLength = 8, .values = {{"window", window}}}))
        .back();
  };
  EXPECT_EQ(lastRow("4"), 6.5);
  EXPECT_EQ(lastRow("2147483647"), 4.5);
  EXPECT_EQ(lastRow("0"), 0);
}

TEST_P(KnownValuesTest, EmptyRequestsGiveZeros) {
  for (const char *storage : {"ragged", "paged"}) {
    AttentionText text{.kvStorage = storage};
    Inputs after = make(text, {.qLengths = {2, 0, 1}, .kvLengths = {0, 4, 0}}).run();
    EXPECT_EQ(rowsOf(after), (Rows{0, 0, 0}));
    EXPECT_EQ(rowsOf(after, "lse"), Rows(3, -INFINITY));
    EXPECT_TRUE(make(text, {.batch = 0}).matchesReference());
    EXPECT_TRUE(make(text, {.qLength = 0}).matchesReference());
    EXPECT_TRUE(make(text, {.qLength = 2, .kvLength = 0}).matchesReference());
  }
}

TEST_P(KnownValuesTest, DeadSlotsDoNotChangeABit) {
  for (const char *storage : {"dense", "ragged", "paged"}) {
    Trial trial = make({.kvStorage = storage},
                       {.qLengths = {1, 1, 2, 1}, .kvLengths = {1, 15, 17, 130}, .gaps = true});
    Inputs withNan = trial.run();
    for (const char *name : {"k", "v"}) {
      const Tensor &cache = trial.inputs.tensor(name);
      fill(cache, [&](const Index &at) {
        return std::isnan(elementAt(cache, at)) ? 0 : elementAt(cache, at);
      });
    }
    Inputs withZeros = trial.run();
    EXPECT_TRUE(trial.matchesReference(withZeros));
    EXPECT_TRUE(bitsOf(withNan.tensor("out")) == bitsOf(withZeros.tensor("out"))) << storage;
  }
}

TEST_P(KnownValuesTest, EightBitOutputsRoundToEvenAndSaturate) {
  auto stored = [&](const char *type, const Rows &values) {
    Trial trial = make({.body = "keep k.pos == q.pos", .qType = "f16", .outType = type},
                       {.batch = 1, .qLength = std::ssize(values), .kvLength = std::ssize(values)});
    makeRamp(trial.inputs);
    fill(trial.inputs.tensor("v"), [&](const Index &at) { return values[at[1]]; });
    return rowsOf(trial.run());
  };
  EXPECT_EQ(stored("e4m3", {272, 304, 465, -1000}), (Rows{256, 320, 448, -448}));
  EXPECT_EQ(stored("e5m2", {9, 11, 65504, -65504}), (Rows{8, 12, 57344, -57344}));
  EXPECT_EQ(stored("i8", {2.5, -3.5, 127.5, -1000}), (Rows{2, -4, 127, -128}));
}

TEST_P(KnownValuesTest, ASinkTakesItsShare) {
  Inputs after = runRamp({.body = "keep k.pos < 3 * q.row weights softmax(sink = 0)"},
                         {.batch = 1, .qLength = 2, .kvLength = 600});
  EXPECT_EQ(rowsOf(after), (Rows{0, 1.5}));
  EXPECT_EQ(rowsOf(after, "lse")[0], 0);
}

TEST_P(KnownValuesTest, AlibiIsExactAtPositionsBeyondF32) {
  // One key, repeated by a stride of 0.
  constexpr int64_t keys = (int64_t{1} << 25) + 3;
  Trial trial = make({.body = "keep 0 <= q.pos - k.pos < 40 "
                              "score dot(q, k) / 8 - abs(q.pos - k.pos) * 0.6931471805599453"},
                     {.batch = 1, .qLength = 3, .kvLength = 1});
  makeRamp(trial.inputs);
  for (const char *name : {"k", "v"}) {
    auto &cache = std::get<Tensor>(trial.inputs[name]);
    cache.shape[1] = keys;
    cache.strides[1] = 0;
  }
  // The weights are 1, 1/2, 1/4, ...
  for (double lse : rowsOf(trial.run(), "lse"))
    EXPECT_NEAR(lse, std::log(2), 1e-5);
}

INSTANTIATE_TEST_SUITE_P(On, KnownValuesTest,
                         testing::Combine(testing::ValuesIn(targets()), testing::Bool()),
                         [](const auto &info) {
                           return std::get<0>(info.param) +
                                  (std::get<1>(info.param) ? "_decode" : "_prefill");
                         });

} // namespace
} // namespace treadle::test
