#include "runtime/Fail.h"
#include "runtime/call/BoundCall.h"
#include "tests/unit/runtime/Toys.h"

namespace treadle::test {
namespace {

class Formulas : public testing::Test {
protected:
  Result<int64_t> evaluate(std::string_view formula) {
    return guarded([&] {
      BoundCall bound(signature);
      bound.bind(call.arguments, false);
      Program program(toy.interface, Program::Scope::Arguments);
      const Slot slot = program.add(formula);
      Evaluation values(program);
      values.run(bound.inputs());
      return values[slot];
    });
  }

  Toy toy = scaleToy();
  Signature signature{toy.interface};
  ScaleCall call{3, 5, Tensor::host};
};

TEST_F(Formulas, FollowC) {
  const std::pair<const char *, int64_t> cases[] = {
      {"1 + 2 * 3", 7},
      {"(1 + 2) * 3", 9},
      {"10 - 4 - 3", 3},
      {"100 / 10 / 3 % 2", 1},
      {"-7 / 2", -3},
      {"-7 % 2", -1},
      {"1 < 2 == 1", 1},
      {"(2 > 1) + (2 >= 2) + (1 >= 2) + (2 <= 1) + (1 != 2)", 3},
      {"1 || 0 && 0", 1},
      {"5 && 2", 1},
      {"!5 + !0 + - -3", 4},
      {"0 ? 1 : 0 ? 2 : 3", 3},
      {"1 ? 0 ? 4 : 5 : 6", 5},
      {"min(3, -4) * max(3, -4)", -12},
      {"cdiv(7, 2) * 100 + cdiv(8, 2) * 10 + cdiv(-7, 2)", 437},
      {"4294967296 * 4", int64_t{1} << 34}};
  for (const auto &[formula, value] : cases)
    EXPECT_EQ(evaluate(formula).value(), value) << formula;
}

TEST_F(Formulas, AreTotal) {
  EXPECT_EQ(evaluate("7 / 0 + 7 % 0 + cdiv(7, 0)").value(), 0);
  EXPECT_EQ(evaluate("(9223372036854775807 + 1) / -1").value(), INT64_MIN);
  EXPECT_EQ(evaluate("(9223372036854775807 + 1) % -1").value(), 0);
}

TEST_F(Formulas, ReadArguments) {
  call.arguments[ScaleCall::Bias] = int64_t{-9};
  EXPECT_EQ(evaluate("x.shape[0] * 10 + x.shape[1]").value(), 35);
  EXPECT_EQ(evaluate("x.stride[0] + x.itemsize + bias").value(), 15);
  EXPECT_EQ(evaluate("x.address").value(), reinterpret_cast<int64_t>(call.x.data()));
  EXPECT_EQ(evaluate("given(bias) * 10 + given(factor)").value(), 10);
  EXPECT_EQ(evaluate("given(ids) + ids.address + ids.shape[0] + ids.itemsize").value(), 0);
}

TEST_F(Formulas, IgnoreWhatFrameworksLeaveArbitrary) {
  for (const int64_t rows : {1, 0}) {
    for (const size_t index : {ScaleCall::X, ScaleCall::Out}) {
      call.tensor(index).shape[0] = rows;
      call.tensor(index).strides[0] = INT64_MAX;
    }
    EXPECT_EQ(evaluate("x.stride[0]").value(), 0);
    EXPECT_EQ(evaluate("x.address != 0").value(), rows);
  }
}

TEST_F(Formulas, IllFormedOnesAreRefused) {
  for (const std::string &formula :
       std::vector<std::string>{"", "1 +", "1 2", "(1", "y", "x", "x.size", "x.shape[2]", "factor",
                                "$sms", "$value", "ids[0]", "pow(1, 2)", "99999999999999999999",
                                "1x", std::string(100000, '('), std::string(100000, '-')})
    EXPECT_TRUE(failed(evaluate(formula), ErrorKind::Internal, "invalid launch plan"))
        << formula.substr(0, 30);
}

TEST_F(Formulas, ShareSubexpressions) {
  Program program(toy.interface, Program::Scope::Arguments);
  EXPECT_EQ(program.add("cdiv(x.shape[0], 8) > 2"), program.add("2 < (cdiv(x.shape[0],8))"));
}

TEST_F(Formulas, FollowEveryChangeBetweenCalls) {
  Program program(toy.interface, Program::Scope::Arguments);
  const Slot slot = program.add("bias > 0 ? x.address + bias : x.shape[1] * 2");
  Evaluation values(program);
  BoundCall bound(signature);
  ScaleCall sameShape(3, 5, Tensor::host);
  ScaleCall wider(3, 6, Tensor::host);
  for (const int64_t bias : {0, 4, 4, 0}) {
    for (ScaleCall *next : {&call, &sameShape, &wider}) {
      next->arguments[ScaleCall::Bias] = bias;
      bound.bind(next->arguments, false);
      values.run(bound.inputs());
      EXPECT_EQ(values[slot], bias > 0 ? reinterpret_cast<int64_t>(next->x.data()) + bias
                                       : 2 * next->tensor(ScaleCall::X).shape[1]);
    }
  }
}

} // namespace
} // namespace treadle::test
