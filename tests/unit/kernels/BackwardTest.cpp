#include "compiler/Compile.h"
#include "compiler/verify/BackwardInputs.h"
#include "runtime/cuda/Assembler.h"
#include "tests/unit/kernels/Harness.h"
#include "tests/unit/support/Differentiable.h"

namespace treadle::test {
namespace {

using BackwardTest = OnEachTarget;
TREADLE_ON_EACH_TARGET(BackwardTest);

Source backwardOf(const AttentionText &text, std::vector<std::string> gradients = {"q", "k", "v"},
                  std::string schedule = "") {
  return {.text = text.str(), .schedule = std::move(schedule), .gradients = std::move(gradients)};
}

constexpr const char *causal = "keep k.pos <= q.pos";

TEST_P(BackwardTest, EveryFunctionAndClause) {
  for (const Source &source : differentiableAttentions(32))
    EXPECT_TRUE(
        Trial(source, {.batch = 2, .qLength = 70, .kvLength = 140}, platform()).matchesReference());
}

TEST_P(BackwardTest, Transforms) {
  for (const Source &source : differentiableTransforms())
    for (const char *isDeterministic : {"false", "true"}) {
      const Problem problem{
          .batch = 2, .qLength = 9, .values = {{"deterministic", isDeterministic}}};
      EXPECT_TRUE(Trial(source, problem, platform()).matchesReference());
    }
}

TEST_P(BackwardTest, AnF32OutputGivesF32Gradients) {
  for (const auto &[storage, layout] :
       {std::pair{"dense", Layout::Contiguous}, {"ragged", Layout::Misaligned}}) {
    const AttentionText text{
        .body = causal, .qStorage = storage, .kvStorage = storage, .outType = "f32", .dim = 72};
    const Trial trial(backwardOf(text), {.qLength = 70, .kvLength = 90, .layout = layout},
                      platform());
    EXPECT_EQ(trial.inputs.tensor("d_k").dtype, DType::F32);
    EXPECT_TRUE(trial.matchesReference());
  }
}

TEST(Backward, BothPassesCanLeaveSmsFree) {
  for (const std::vector<std::string> &gradients : {std::vector<std::string>{}, {"q", "k", "v"}})
    for (const char *schedule : {"free_sms=1", "free_sms=500"}) {
      const Source source = backwardOf({.body = causal}, gradients, schedule);
      const Variant variant = compile(*Spec::parse({.text = source.text, .gradients = gradients}),
                                      {.target = "sm_90a", .schedule = schedule});
      EXPECT_TRUE(std::ranges::any_of(variant.plan.launches, [](const auto &launch) {
        return launch.blocks.find("$sms - ") != std::string::npos;
      }));
      EXPECT_TRUE(
          Trial(source, {.qLength = 200, .kvLength = 200}, {targets().front()}).matchesReference());
    }
}

TEST_P(BackwardTest, HeadDims) {
  for (const auto [dim, vDim] :
       {std::pair{1, 1}, {72, 72}, {128, 128}, {192, 128}, {192, 192}, {256, 256}}) {
    const AttentionText text{.body = causal, .qHeads = 1, .dim = dim, .vDim = vDim};
    EXPECT_TRUE(Trial(backwardOf(text), {.batch = 1, .qLength = 150, .kvLength = 270}, platform())
                    .matchesReference());
  }
}

TEST_P(BackwardTest, ScoresThatNeedMoreRegistersWithAndWithoutFusing) {
  for (const char *body :
       {"score softcap(dot(q, k) / 11, 5)", "weights softmax(dropout = 0.2, seed = 3)"})
    for (const char *schedule : {"", "fuse_dq=0"}) {
      const Source source =
          backwardOf({.body = body, .qHeads = 1, .dim = 128}, {"q", "k", "v"}, schedule);
      EXPECT_TRUE(Trial(source, {.batch = 1, .qLength = 70, .kvLength = 140}, platform())
                      .matchesReference());
    }
}

TEST_P(BackwardTest, APairOfWarpgroupsSharesEachKindOfScore) {
  if (GetParam() != "sm_90a")
    GTEST_SKIP() << "only Hopper pairs them";
  constexpr const char *paired = "dk.rows=64 dk.columns=64 dk.stages=3";
  for (const char *body :
       {"keep 0 <= q.pos - k.pos < 90", "score softcap(dot(q, k) / 11, 5) * (1 + q.row / 99)",
        "weights softmax(dropout = 0.2, seed = 3)"}) {
    const AttentionText text{.body = body, .qStorage = "ragged", .kvStorage = "ragged"};
    EXPECT_TRUE(Trial(backwardOf(text, {"q", "k", "v"}, paired),
                      {.qLengths = {130, 0, 17}, .kvLengths = {150, 20, 70}, .gaps = true},
                      platform())
                    .matchesReference());
  }
  EXPECT_THROW(Trial(backwardOf({}, {"q", "k"}, paired), {}, platform()).run(), Error);
}

TEST_P(BackwardTest, CommonKernelsAssembleWithNoSpills) {
  std::unique_ptr<Assembler> assembler = findAssembler(Settings::fromEnvironment(), GetParam());
  if (!assembler)
    GTEST_SKIP() << "neither ptxas nor nvJitLink is installed";
  for (const int dim : {64, 128, 256}) {
    const AttentionText text{.body = causal, .dim = dim};
    Variant variant = compile(*Spec::parse({.text = text.str(), .gradients = {"q", "k", "v"}}),
                              {.target = GetParam()});
    assembler->assemble(variant);
    const AssemblerReport report = parseAssemblerLog(variant.assemblerLog);
    EXPECT_EQ(report.warnings, std::vector<std::string>{});
    EXPECT_FALSE(report.entries.empty());
    for (const EntryUsage &usage : report.entries)
      EXPECT_EQ(usage.spillStoreBytes, 0) << usage.entry << " at dim " << dim;
  }
}

TEST_P(BackwardTest, OtherSchedules) {
  const bool isHopper = GetParam() == "sm_90a";
  for (const char *schedule :
       {isHopper ? "dq.rows=192 dq.columns=96 dk.rows=192 dk.columns=64 dk.stages=4"
                 : "dq.rows=128 dk.rows=128",
        "dk.columns=48 dv.columns=80 dq.columns=16 cache_mb=0", "fuse_dq=0", "ping_pong=0",
        "ping_pong=1"}) {
    const Source source = backwardOf({.body = causal}, {"q", "k", "v"}, schedule);
    EXPECT_TRUE(Trial(source, {.batch = 2, .qLength = 210, .kvLength = 210}, platform())
                    .matchesReference());
  }
}

// Inputs hold NaN wherever a request has no token, and in the gradient of a row that sees no key.
TEST_P(BackwardTest, PaddingAndEmptyRequestsGetZeros) {
  for (const char *storage : {"dense", "ragged"})
    for (const bool gaps : {false, true}) {
      const AttentionText text{.body = causal, .qStorage = "ragged", .kvStorage = storage};
      const Problem problem{
          .qLengths = {0, 90, 5, 140}, .kvLengths = {30, 40, 0, 150}, .gaps = gaps};
      EXPECT_TRUE(Trial(backwardOf(text), problem, platform()).matchesReference());
    }
}

TEST_P(BackwardTest, RaggedRequestsWithWideHeadsMayEndAnywhere) {
  const AttentionText text{.body = causal, .qStorage = "ragged", .kvStorage = "ragged", .dim = 96};
  const Problem problem{.qLengths = {17, 1, 64, 79}, .kvLengths = {17, 130, 64, 128}, .gaps = true};
  EXPECT_TRUE(Trial(backwardOf(text), problem, platform()).matchesReference());
}

TEST_P(BackwardTest, AKeyWithNanSpoilsTheQueriesThatSeeIt) {
  Trial trial(backwardOf({.body = "keep 0 <= q.pos - k.pos < 20"}),
              {.batch = 1, .qLength = 40, .kvLength = 40}, platform());
  fill(narrow(trial.inputs.tensor("k"), 1, 30, 1), [](const Index &) { return NAN; });
  EXPECT_TRUE(std::isnan(elementAt(trial.run().tensor("d_q"), {0, 35, 0, 0})));
}

TEST_P(BackwardTest, ARowWithAHugeLseAndNoTable) {
  const AttentionText text{.body = "score dot(q, k) / 8 + select(q.row == 6, -1e30, 0)"};
  Trial trial(backwardOf(text), {.batch = 1, .qLength = 40, .kvLength = 160}, platform());
  fill(trial.inputs.tensor("d_out"),
       [](const Index &at) { return at[1] == 6 && at[2] == 0 ? 160 : 0; });
  const Inputs after = trial.run();
  forEachElement(after.tensor("d_v"), [&](const Index &at, void *) {
    ASSERT_NEAR(elementAt(after.tensor("d_v"), at), 1, 0.01);
  });
}

TEST_P(BackwardTest, KeysThatNoQuerySeesMayHoldAnything) {
  const AttentionText text{.body = "keep 0 <= q.pos - k.pos < 20 output 2 * out"};
  Trial trial(backwardOf(text), {.batch = 1, .qLength = 40, .kvLength = 200}, platform());
  for (const char *name : {"k", "v"})
    fill(narrow(trial.inputs.tensor(name), 1, 0, 141), [](const Index &) { return NAN; });
  EXPECT_TRUE(trial.matchesReference());
}

TEST_P(BackwardTest, RequestsMayShareKeys) {
  const AttentionText text{.qStorage = "ragged", .kvStorage = "ragged"};
  Trial trial(backwardOf(text), {.qLengths = {20, 30}, .kvLengths = {70, 50}, .gaps = true},
              platform());
  const Tensor &starts = trial.inputs.tensor("kv_starts");
  fill(starts, [&](const Index &at) { return at[0] == 0 ? 3 : 10; });
  runForward(*trial.spec, trial.inputs, 0);
  EXPECT_TRUE(trial.matchesReference());
}

TEST_P(BackwardTest, ARowThatABiasSwampsIsWeighedEvenly) {
  const AttentionText text{.parameters = "bias: f32[q.len, k.len]",
                           .body = "score dot(q, k) / 8 + bias[q.row, k.pos]"};
  Trial trial(backwardOf(text, {"q", "k", "v", "bias"}),
              {.batch = 1, .qLength = 40, .kvLength = 160}, platform());
  fill(narrow(trial.inputs.tensor("bias"), 0, 5, 3), [](const Index &) { return -3.4e38; });
  runForward(*trial.spec, trial.inputs, 0);
  fill(trial.inputs.tensor("d_out"),
       [](const Index &at) { return at[1] == 6 && at[2] == 0 ? 160 : 0; });
  const Inputs after = trial.run();
  forEachElement(after.tensor("d_v"), [&](const Index &at, void *) {
    ASSERT_NEAR(elementAt(after.tensor("d_v"), at), 1, 0.01);
  });
}

TEST_P(BackwardTest, ScalesThatAreNotPositive) {
  const AttentionText text{.parameters = "scale: f32[]", .body = "score dot(q, k) * scale"};
  for (const char *scale : {"0", "-0.1"}) {
    const Problem problem{.batch = 1, .qLength = 40, .kvLength = 140, .values = {{"scale", scale}}};
    EXPECT_TRUE(
        Trial(backwardOf(text, {"q", "k", "v", "scale"}), problem, platform()).matchesReference());
  }
}

TEST_P(BackwardTest, TheGradientOfTheOutputMayHaveAnyStrides) {
  Trial trial(backwardOf({.body = causal}), {.batch = 2, .qLength = 50, .kvLength = 50},
              platform());
  for (const int axis : {1, 3}) {
    std::get<Tensor>(trial.inputs["d_out"]).strides[axis] = 0;
    EXPECT_TRUE(trial.matchesReference());
  }
}

TEST_P(BackwardTest, ATablesGradientIsSummedAlongItsAxesOfSizeOne) {
  const AttentionText text{.parameters = "bias: f32[batch, HQ, q.len, k.len]",
                           .body = "score dot(q, k) / 8 + bias[request, q.head, q.row, k.pos]"};
  for (const char *isDeterministic : {"false", "true"}) {
    const Problem problem{
        .batch = 3, .qLength = 20, .kvLength = 30, .values = {{"deterministic", isDeterministic}}};
    Trial trial(backwardOf(text, {"bias"}), problem, platform());
    trial.inputs.allocate("d_bias", DType::F32, {1, 2, 1, 30});
    EXPECT_TRUE(trial.matchesReference());
  }
}

TEST_P(BackwardTest, TablesThatTheDistanceIndexesAndSomeThatItDoesNot) {
  for (const char *index : {"q.pos - k.pos + 70", "clamp((k.pos - q.row) // 3, -9, 9) + 9",
                            "i64(q.row) - k.pos", "(q.pos + k.pos) // 2", "abs(q.pos) - k.pos"}) {
    const AttentionText text{.parameters = "w: f32[HQ, 200]",
                             .body = std::string("score dot(q, k) / 8 + w[q.head, ") + index + "]"};
    EXPECT_TRUE(
        Trial(backwardOf(text, {"w"}), {.batch = 1, .qLength = 150, .kvLength = 100}, platform())
            .matchesReference())
        << index;
  }
}

TEST_P(BackwardTest, DeterministicSumsDoNotDependOnTheOrderOfBlocks) {
  const Source source = differentiableAttentions(16)[2];
  const Problem problem{
      .batch = 2, .qLength = 140, .kvLength = 140, .values = {{"deterministic", "true"}}};
  const Trial trial(source, problem, {GetParam(), 1, 1});
  const Inputs first = trial.run(), second = Trial(source, problem, {GetParam(), 7, 2}).run();
  EXPECT_TRUE(trial.matchesReference(first));
  for (const std::string &name : source.gradients)
    EXPECT_TRUE(bitsOf(first.tensor("d_" + name)) == bitsOf(second.tensor("d_" + name))) << name;
}

TEST_P(BackwardTest, RepeatableQueryGradientsDoNotDependOnTheOrderOfBlocks) {
  for (const char *flag : {"deterministic", "batch_invariant"}) {
    const Problem problem{.batch = 1, .qLength = 70, .kvLength = 700, .values = {{flag, "true"}}};
    const Inputs first = Trial(backwardOf({}), problem, {GetParam(), 1, 1}).run();
    const Inputs second = Trial(backwardOf({}), problem, {GetParam(), 7, 2}).run();
    EXPECT_TRUE(bitsOf(first.tensor("d_q")) == bitsOf(second.tensor("d_q"))) << flag;
  }
}

TEST_P(BackwardTest, ASaturatedSigmoidHasAFiniteGradient) {
  const AttentionText text{.parameters = "gate: f32[HQ]",
                           .body = "output out * sigmoid(gate[q.head])"};
  const Problem problem{.batch = 1, .qLength = 9, .kvLength = 9, .values = {{"gate", "-200"}}};
  const Inputs after = Trial(backwardOf(text, {"gate"}), problem, platform()).run();
  EXPECT_EQ(elementAt(after.tensor("d_gate"), {}), 0);
}

TEST_P(BackwardTest, RoundingPassesAGradientAndDetachDoesNot) {
  const AttentionText text{.parameters = "w: f32[k.len]",
                           .body = "score dot(q, k) / 8 + bf16(w[k.pos]) + f16(w[k.pos] * 1e-6) * "
                                   "1e6 + detach(w[k.pos]) * 5"};
  const Problem problem{.batch = 1, .qLength = 9, .kvLength = 9, .values = {{"w", "0"}}};
  const Trial trial(backwardOf(text, {"w"}), problem, platform());
  AttentionText plain = text;
  plain.body = "score dot(q, k) / 8 + 2 * w[k.pos]";
  const Inputs after = trial.run();
  EXPECT_TRUE(trial.matchesReference(after));
  EXPECT_TRUE(Trial(backwardOf(plain, {"w"}), problem, platform()).matchesReference(after));
}

TEST_P(BackwardTest, VerifyingFailsAGradientThatIsSlightlyWrong) {
  const Trial trial(backwardOf({.body = causal}), {.batch = 1, .qLength = 150, .kvLength = 150},
                    platform());
  for (const char *name : {"d_q", "d_k", "d_v"}) {
    const Inputs after = trial.run();
    fill(after.tensor(name),
         [&](const Index &at) { return 1.03 * elementAt(after.tensor(name), at); });
    EXPECT_FALSE(trial.matchesReference(after)) << name;
  }
}

TEST_P(BackwardTest, DropoutInTheForwardPass) {
  const AttentionText text{
      .parameters = "dropout: f32, seed: i64[]",
      .body = "keep k.pos <= q.pos weights softmax(dropout = dropout, seed = seed)"};
  for (const int queries : {1, 16, 200})
    EXPECT_TRUE(Trial(text, {.batch = 2, .qLength = queries, .kvLength = 300}, platform())
                    .matchesReference());
}

} // namespace
} // namespace treadle::test
