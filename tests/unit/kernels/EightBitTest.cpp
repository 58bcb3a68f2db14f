// Products on the 8-bit tensor cores, which only Hopper has.
#include "compiler/Compile.h"
#include "tests/unit/kernels/Harness.h"

#include "llvm/ADT/STLFunctionalExtras.h"

#include <cmath>
#include <random>

namespace treadle::test {
namespace {

constexpr const char *always = "eight_bits=2";
constexpr const char *causal = "keep k.pos <= q.pos";

AttentionText eightBit(const std::string &type, const std::string &clauses = "",
                       const std::string &parameters = "") {
  return {.parameters = parameters,
          .body = clauses + "\n  precision \"8bit\"",
          .qType = type,
          .outType = "f32",
          .qHeads = 1,
          .dim = 128};
}

Trial trialOf(const AttentionText &text, const Problem &problem, std::string schedule = always,
              int sms = 3) {
  return {Source{.text = text.str(), .schedule = std::move(schedule)}, problem, {"sm_90a", sms}};
}

std::string ptxOf(const AttentionText &text) {
  return compile(*text.parse(), {.target = "sm_90a"}).ptx;
}

/// Of the whole output, by Euclidean norm, against plain softmax attention in f64.
double relativeError(const Inputs &after) {
  const Tensor &q = after.tensor("q"), &k = after.tensor("k"), &v = after.tensor("v");
  const int64_t dim = q.shape[3];
  double error = 0, size = 0;
  for (int64_t row = 0; row < q.shape[1]; row += 5) {
    std::vector<double> logits(k.shape[1]), sums(dim);
    for (int64_t key = 0; key < k.shape[1]; ++key)
      for (int64_t c = 0; c < dim; ++c)
        logits[key] += elementAt(q, {0, row, 0, c}) * elementAt(k, {0, key, 0, c}) / std::sqrt(dim);
    const double top = std::ranges::max(logits);
    double total = 0;
    for (int64_t key = 0; key < k.shape[1]; ++key) {
      const double weight = std::exp(logits[key] - top);
      total += weight;
      for (int64_t c = 0; c < dim; ++c)
        sums[c] += weight * elementAt(v, {0, key, 0, c});
    }
    for (int64_t c = 0; c < dim; ++c) {
      error += std::pow(elementAt(after.tensor("out"), {0, row, 0, c}) - sums[c] / total, 2);
      size += std::pow(sums[c] / total, 2);
    }
  }
  return std::sqrt(error / size);
}

/// Normal values, to which `mean` is added.
void fillAround(Trial &trial, const char *name, llvm::function_ref<double(const Index &)> mean) {
  std::mt19937 engine(name[0]);
  std::normal_distribution<double> normal;
  fill(trial.inputs.tensor(name), [&](const Index &at) { return mean(at) + normal(engine); });
}

/// Key n gets this logit from every query, through the first channel alone.
void setLogits(Trial &trial, llvm::function_ref<double(int64_t)> logit) {
  fill(trial.inputs.tensor("q"), [](const Index &at) { return at[3] == 0 ? 11 : 0; });
  fill(trial.inputs.tensor("k"), [&](const Index &at) { return at[3] == 0 ? logit(at[1]) : 0; });
}

Problem oneRequest(int64_t keys) { return {.batch = 1, .qLength = 40, .kvLength = keys}; }

class EightBitTest : public testing::Test {
protected:
  void SetUp() override {
    if (targets().front() != "sm_90a")
      GTEST_SKIP() << "this GPU has no 8-bit wgmma";
  }
};

TEST_F(EightBitTest, OnlyIntegersTakeThemUnasked) {
  EXPECT_NE(ptxOf({.qType = "i8"}).find("k32.s32.s8.s8"), std::string::npos);
  EXPECT_EQ(ptxOf({.qType = "e4m3"}).find("k32."), std::string::npos);
  EXPECT_NE(ptxOf(eightBit("e5m2")).find("k32.f32.e4m3.e5m2"), std::string::npos);
}

TEST_F(EightBitTest, StoredValuesKeepTheirErrorSmall) {
  EXPECT_LT(relativeError(trialOf(eightBit("e4m3"), oneRequest(500)).run()), 0.028);
}

TEST_F(EightBitTest, ALongSumLosesNothing) {
  for (const char *type : {"e4m3", "bf16"}) {
    Trial trial = trialOf(eightBit(type), oneRequest(onGpu() ? 131072 : 8192),
                          std::string(always) + " split_blocks=0");
    fill(trial.inputs.tensor("q"), [](const Index &) { return 0; });
    fillAround(trial, "v", [](const Index &) { return 1; });
    EXPECT_LT(relativeError(trial.run()), 0.002) << type;
  }
}

/// Each of the others weighs 2^-23 of the one, and only they have a V.
TEST_F(EightBitTest, SmallWeightsCountBesideALargeOne) {
  for (const int64_t large : {0, 2047}) {
    Trial trial = trialOf(eightBit("e4m3"), oneRequest(2048));
    setLogits(trial, [&](int64_t key) { return key == large ? 16 : 0; });
    fill(trial.inputs.tensor("v"), [&](const Index &at) { return at[1] / 128 != large / 128; });
    EXPECT_LT(relativeError(trial.run()), 0.001) << large;
  }
}

TEST_F(EightBitTest, ALateMaximumDoesNotSaturate) {
  for (const double rise : {1, -1, 8, -8}) {
    Trial trial = trialOf(eightBit("e4m3"), oneRequest(600));
    setLogits(trial,
              [&](int64_t key) { return rise * std::floor(static_cast<double>(key) / 128); });
    EXPECT_LT(relativeError(trial.run()), 0.004) << rise;
  }
}

/// Blocks that raise the maximum or have uneven keys lie between usual ones, whose logits have both
/// signs or are all negative. A surveyed mask sends them all through the general code.
TEST_F(EightBitTest, UsualBlocksGetTheBitsOfTheGeneralCode) {
  constexpr double levels[] = {-20, -19, 0, -2, 0, -20, 0, -19, -20};
  for (const auto &[q, k] :
       {std::pair{"e4m3", "e4m3"}, {"bf16", "e4m3"}, {"bf16", "bf16"}, {"i8", "i8"}})
    for (const int dim : {128, 256}) {
      SCOPED_TRACE(fmt::format("{} on {}, dim {}", q, k, dim));
      const auto bitsWith = [&](const std::string &mask) {
        AttentionText text = eightBit(q, mask);
        text.kType = k;
        text.vType = text.kType == "i8" ? "e4m3" : k;
        text.dim = dim;
        // Whole warps, since a row's roundings depend on whether its neighbours raise theirs.
        Trial trial = trialOf(text, {.batch = 1, .qLength = 32, .kvLength = 1152},
                              std::string(always) + " split_blocks=0");
        fillAround(trial, "q", [](const Index &at) { return at[3] == 0 ? 16 : 0; });
        fillAround(trial, "k", [&](const Index &at) {
          return at[3] == 0 ? levels[at[1] / 128] : at[1] == 600 && at[3] == 1 ? 60 : 0;
        });
        const Inputs after = trial.run();
        EXPECT_TRUE(trial.matchesReference(after));
        return bitsOf(after.tensor("out"));
      };
      EXPECT_TRUE(bitsWith("") == bitsWith("keep (k.pos ^ q.pos) != -1"));
    }
}

TEST_F(EightBitTest, ACommonPartOfTheKeysCostsNothing) {
  const auto errorWith = [](double common, double outlier) {
    Trial trial = trialOf(eightBit("f16"), oneRequest(320));
    // The fifth key is among those that the mean is taken from.
    fillAround(trial, "k", [&](const Index &at) {
      return (at[3] % 3 == 0 ? common : -common) + (at[1] == 5 && at[3] == 0 ? outlier : 0);
    });
    const Inputs after = trial.run();
    EXPECT_TRUE(trial.matchesReference(after));
    return relativeError(after);
  };
  const double plain = errorWith(0, 0);
  EXPECT_LT(plain, 0.042);
  EXPECT_LT(errorWith(100, 0), 1.1 * plain);
  EXPECT_LT(errorWith(0, 10000), 1.1 * plain);
}

TEST_F(EightBitTest, HiddenKeysMayHoldNaN) {
  for (const char *type : {"e4m3", "bf16"}) {
    Trial trial = trialOf(eightBit(type, "keep k.pos % 3 != 0"), oneRequest(200));
    for (const char *name : {"k", "v"})
      fillAround(trial, name, [](const Index &at) {
        return at[1] % 3 != 0 ? 0 : at[1] % 2 == 0 ? NAN : INFINITY;
      });
    EXPECT_TRUE(trial.matchesReference()) << type;
  }
}

TEST_F(EightBitTest, NaNThatIsSeenShows) {
  for (const char *name : {"q", "k", "v"}) {
    Trial trial = trialOf(eightBit("bf16"), oneRequest(70));
    fillAround(trial, name, [](const Index &at) { return at[1] == 7 && at[3] == 9 ? NAN : 0; });
    EXPECT_TRUE(std::isnan(elementAt(trial.run().tensor("out"), {0, 7, 0, 9}))) << name;
  }
}

TEST_F(EightBitTest, CopiesAreMadeOnlyWhereTheyPay) {
  const auto isExact = [](const std::string &mask, int64_t keys, const char *invariant = "false") {
    AttentionText text = eightBit("bf16", mask);
    text.kType = "e4m3";
    text.qHeads = onGpu() ? 512 : 2;
    Problem problem = oneRequest(keys);
    problem.qLength = 64;
    problem.values["batch_invariant"] = invariant;
    return bitsOf(trialOf(text, problem, "split_blocks=0", 1).run().tensor("out")) ==
           bitsOf(trialOf(text, problem, "split_blocks=0 eight_bits=0", 1).run().tensor("out"));
  };
  EXPECT_FALSE(isExact(causal, 2000));
  EXPECT_TRUE(isExact(causal, 200));
  EXPECT_TRUE(isExact("keep 0 <= q.pos - k.pos < 100", 2000));
  EXPECT_TRUE(isExact(causal, 2000, "true"));
}

TEST_F(EightBitTest, EachKindOfScheduleMatchesTheReference) {
  for (const char *type : {"e4m3", "bf16"})
    for (const char *schedule :
         {"rows=128 slice=0 keys=64 ping_pong=1", "rows=192 slice=32",
          "rows=128 keys=192 slice=32 overlap_tiles=0", "slice=128 ping_pong=0 stages=3"})
      EXPECT_TRUE(trialOf(eightBit(type, causal),
                          {.batch = 1, .qLength = 200, .kvLength = 270, .logits = Logits::Mixed},
                          fmt::format("{} {}", always, schedule), 1)
                      .matchesReference());
}

} // namespace
} // namespace treadle::test
