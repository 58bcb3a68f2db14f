// Functions in CUDA C++ run as their twins say, wherever a spec may call one.
#include "compiler/Compile.h"
#include "runtime/cuda/Assembler.h"
#include "tests/unit/kernels/Harness.h"

namespace treadle::test {
namespace {

class ExternTest : public OnEachTarget {};
TREADLE_ON_EACH_TARGET(ExternTest);

Source attention(std::string_view functions, std::string_view clauses) {
  return {
      fmt::format("{}\nattention a(q: bf16[4, 128], k: bf16[2, 128], v: bf16[2, 128], n: i32 = 3)"
                  " -> bf16 {{ {} }}",
                  functions, clauses)};
}

Source transform(std::string_view functions, std::string_view value) {
  return {
      fmt::format("{}\ntransform t(x: ragged f32[2, 64]) -> (y: ragged f32[2, 64]) {{ y <- {} }}",
                  functions, value)};
}

const Problem prefill{.batch = 1, .qLength = 70, .kvLength = 200};
constexpr std::string_view branching = R"(
extern fn steps(x: f32, n: i32) -> f32 twin select(x < 0, x / 2, x + (n & 3) * x / 8) {
  if (x < 0)
    return x / 2;
  float total = x;
#pragma unroll 1
  for (int i = 0; i < (n & 3); ++i)
    total += x / 8;
  return total;
})";

TEST_P(ExternTest, WorksInEveryClauseOfPrefillAndDecode) {
  const Source source = attention(branching, R"(
      query   steps(q, 0)
      keep    steps(q.pos - k.pos, k.pos) > -2
      score   steps(dot(q, k) / 16, k.pos + q.row)
      weights softmax(sink = steps(q.head, n))
      output  steps(out, channel))");
  EXPECT_TRUE(Trial(source, prefill, platform()).matchesReference());
  EXPECT_TRUE(Trial(source, {.qLength = 1, .kvLength = 300}, platform()).matchesReference());
}

TEST_P(ExternTest, PassesEveryType) {
  const Source source =
      transform(R"(
      extern fn seven() -> i32 twin 7 { return 7; }
      extern fn odd(n: i32, flip: bool) -> bool twin (n % 2 == 1) != flip { return (n & 1) != flip; }
      extern fn low_bits(x: f64) -> f64 twin (x - 1e9) * 4 { return (x - 1e9) * 4; })",
                "select(odd(channel, flip = x > 0), low_bits(f64(x) + 1e9), seven())");
  EXPECT_TRUE(Trial(source, {.qLength = 5}, platform()).matchesReference());
}

TEST_P(ExternTest, MayUseTablesLocalArraysAndTheMathsLibrary) {
  const Source source = transform(R"(
      extern fn prime(i: i32) -> f32 twin select(i % 4 == 0, 2, 2 * (i % 4) + 1) {
        static const float primes[] = {2, 3, 5, 7};
        int mask;
        asm("bmsk.clamp.b32 %0, 0, 2;" : "=r"(mask));
        return primes[i & mask];
      }
      extern fn multiple(x: f32, i: i32) -> f32 twin x * (i % 8) {
        float multiples[8];
        for (int j = 0; j < 8; ++j) multiples[j] = x * j;
        return multiples[i & 7];
      }
      extern fn sinf(x: f32) -> f32 twin sin(x) { return sinf(x); }
      extern fn cosf(x: f32) -> f32 twin cos(x) { return cosf(x); }
      extern fn pow(x: f64, y: f64) -> f64 twin x ** y { return pow(x, y); })",
                                  "prime(channel) + multiple(x, channel) + sinf(channel * 65536) + "
                                  "cosf(x) + pow(abs(x) + 1, 1.5)");
  EXPECT_TRUE(Trial(source, {.qLength = 3}, platform()).matchesReference());
  if (const auto assembler = findAssembler(Settings::fromEnvironment(), GetParam())) {
    Variant variant = compile(*Spec::parse({source.text}), {.target = GetParam()});
    assembler->assemble(variant);
    EXPECT_FALSE(variant.cubin.empty());
  }
}

TEST_P(ExternTest, GivesARopeItsFrequency) {
  const Source source = transform(R"(
      extern fn falling(pair: i32) -> f64 twin 10 ** (-f64(pair) / 8) { return exp10(-pair * 0.125); }
      rope turn { pairs halves(64) frequency falling(pair) })",
                                  "turn(x, token * 1000)");
  EXPECT_TRUE(Trial(source, {.qLength = 5}, platform()).matchesReference());
}

TEST_P(ExternTest, AMaskFollowsTheCodeAndNotItsTwin) {
  const auto run = [&](std::string_view twin) {
    const std::string function =
        fmt::format("extern fn sees(i: i32, j: i32) -> bool {} {{ return j <= i; }}", twin);
    const Trial trial(attention(function, "keep sees(q.pos, k.pos)"), prefill, platform());
    const Inputs after = trial.run();
    if (!twin.empty())
      EXPECT_EQ(static_cast<bool>(trial.matchesReference(after)), twin == "twin j <= i") << twin;
    return bitsOf(after.tensor("out"));
  };
  const std::string honest = run("twin j <= i");
  for (const std::string_view twin : {"twin true", "twin false", "twin j > i", ""})
    EXPECT_TRUE(run(twin) == honest) << twin;
}

TEST(Extern, LeavesTheWgmmaPipelineAlone) {
  const std::unique_ptr<Assembler> assembler = findAssembler(Settings::fromEnvironment(), "sm_90a");
  if (!assembler)
    GTEST_SKIP() << "ptxas is not installed";
  for (const char *body :
       {"return x / (1 + sqrtf(fabsf(x)));", "float a[4] = {x, 1, 2, -x}; return tanhf(a[n & 3]);",
        "if (x < n) return x; do x -= 1; while (x > n); return x;"}) {
    const Source source =
        attention(fmt::format("extern fn f(x: f32, n: i32) -> f32 {{ {} }}", body),
                  "keep k.pos <= q.pos score f(dot(q, k), n)");
    Variant variant = compile(*Spec::parse({source.text}), {.target = "sm_90a"});
    EXPECT_NE(variant.ptx.find("wgmma"), std::string::npos);
    EXPECT_EQ(variant.ptx.find("\tcall"), std::string::npos) << body;
    assembler->assemble(variant);
    const AssemblerReport report = parseAssemblerLog(variant.assemblerLog);
    EXPECT_EQ(report.warnings, std::vector<std::string>{}) << body;
    ASSERT_FALSE(report.entries.empty());
    EXPECT_EQ(report.entries.front().spillStoreBytes, 0) << body;
    EXPECT_LE(report.entries.front().stackBytes, 16) << "the copies share one array: " << body;
  }
}

} // namespace
} // namespace treadle::test
