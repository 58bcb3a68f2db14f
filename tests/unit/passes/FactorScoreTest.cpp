#include "compiler/Registration.h"
#include "compiler/passes/Passes.h"
#include "compiler/reference/ScalarProgram.h"
#include "compiler/verify/Inputs.h"
#include "tests/unit/support/AttentionText.h"
#include "tests/unit/support/RandomExpressions.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"

#include <gtest/gtest.h>

namespace treadle::test {
namespace {

using attn::Coordinate;

class FactorScoreTest : public testing::Test {
protected:
  FactorScoreTest() {
    mlir::DialectRegistry registry;
    registerDialects(registry);
    context.appendDialectRegistry(registry);
  }

  static double evaluate(mlir::Region &region, const NamedArguments &arguments, int64_t row,
                         int64_t key, double dot) {
    if (region.empty())
      return 1;
    ScalarProgram program(region, arguments);
    std::pair<Coordinate, int64_t> coordinates[] = {
        {Coordinate::QLen, 30},  {Coordinate::KvLen, 50},      {Coordinate::QHead, 1},
        {Coordinate::QRow, row}, {Coordinate::QPos, 20 + row}, {Coordinate::KPos, key}};
    for (auto [which, value] : coordinates)
      program.set(which, value);
    program.setProducts({&dot, 1});
    program.run();
    return region.front().back().getOperand(0).getType().isF32()
               ? program.real()
               : static_cast<double>(program.integer());
  }

  void expectSameLogits(const std::string &body, const char *x = "0.8") {
    std::shared_ptr<const Spec> spec =
        AttentionText{.parameters = RandomExpressions::parameters, .body = body, .dim = 16}.parse();
    auto factored = mlir::parseSourceString<mlir::ModuleOp>(spec->text(), &context);
    mlir::PassManager passes(&context);
    passes.addPass(createFactorScorePass());
    ASSERT_TRUE(mlir::succeeded(passes.run(*factored))) << body;

    auto before = *spec->module().getOps<attn::AttentionOp>().begin();
    auto after = *factored->getOps<attn::AttentionOp>().begin();
    Inputs inputs(*spec, {.batch = 1, .qLength = 30, .kvLength = 50, .values = {{"x", x}}});
    NamedArguments arguments = inputs.byName();
    for (int trial = 0; trial < 20; ++trial) {
      int64_t row = random.between(0, 29), key = random.between(0, 49);
      double dot = random.uniform(-20, 20);
      auto of = [&](mlir::Region &region) { return evaluate(region, arguments, row, key, dot); };
      if (of(before.getKeep()) == 0)
        continue;
      double expected = of(before.getScore());
      double actual = of(after.getScore()) * of(after.getScale());
      // Evaluation is in f64, but constants are combined in f32.
      if (actual != expected)
        ASSERT_NEAR(actual, expected, 1e-5 + 1e-6 * std::abs(expected)) << body << ", x " << x;
      ASSERT_EQ(std::isinf(static_cast<float>(of(after.getScore()))), std::isinf(expected)) << body;
    }
  }

  mlir::MLIRContext context{mlir::MLIRContext::Threading::DISABLED};
  Random random{1};
};

TEST_F(FactorScoreTest, KeepsTheMeaningOfRandomScores) {
  RandomExpressions expressions(random);
  for (int i = 0; i < 500 && !HasFailure(); ++i) {
    std::string keep = expressions.predicate(i % 3 == 0 ? 1 : 0);
    expectSameLogits("keep " + keep + " score " + expressions.score(i % 5));
  }
}

TEST_F(FactorScoreTest, KeepsTheMeaningOfFactorsOfAnySign) {
  for (const char *x : {"0", "-0.5", "1e-30", "3"})
    for (const char *score :
         {"dot(q, k) * x - slopes[q.head] * abs(q.pos - k.pos)", "clamp(dot(q, k) * x, -1, 2)",
          "select(k.pos % 2 == 0, dot(q, k) * x, -inf)",
          "select(k.pos % 2 == 0, dot(q, k) / -8, -inf)",
          "select(k.pos % 2 == 0, dot(q, k) / 8, -3e38)", "dot(q, k) * 0 + 0.5 * (k.pos - q.pos)",
          "dot(q, k) / 8 + select(k.pos % 2 == 0, 0, -3e38) * slopes[q.head]", "x", "x * k.pos",
          "dot(q, k) * x + select(k.pos < q.row, 0, -inf)"})
      expectSameLogits(std::string("score ") + score, x);
}

TEST_F(FactorScoreTest, DropsOnlyAnAbsWhoseSignIsImplied) {
  for (const char *keep :
       {"k.pos <= q.pos", "k.pos <= q.pos + 1", "k.pos > q.pos", "k.pos <= q.row",
        "k.pos <= q.pos or on", "k.pos + 2147483647 <= q.pos + 2147483647"})
    for (const char *distance : {"q.pos - k.pos", "k.pos - q.pos", "q.row - k.pos - 1",
                                 "f32(k.pos - q.row - k.len + q.len)"})
      expectSameLogits(fmt::format("keep {} score dot(q, k) / 4 - abs({})", keep, distance));
}

} // namespace
} // namespace treadle::test
