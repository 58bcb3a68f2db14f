// With Q = 0 and V[j] = j + 1, an output is the mean of j + 1 over the keys that its row sees.
#include "tests/unit/frontend/Harness.h"

namespace treadle::testing {
namespace {

struct Outputs {
  Numbers out;
  Numbers lse;
};

Outputs onRamp(const std::string &body, int queries, int keys, DType outType = DType::F64) {
  const Array out(outType, {1, queries, 1, 1}, {-7});
  const Array lse(DType::F64, {1, queries, 1}, {-7});
  run("attention a(q: f16[1, 1], k: f16[1, 1], v: f16[1, 1]) -> f32 {" + body + "}",
      {{"q", Array(DType::F16, {1, queries, 1, 1})},
       {"k", Array(DType::F16, {1, keys, 1, 1}, {1})},
       {"v", Array(DType::F16, {1, keys, 1, 1}, ramp(keys + 1))},
       {"out", out},
       {"lse", lse}});
  return {out.values(), lse.values()};
}

TEST(AttentionReference, CausalIsAlignedBottomRight) {
  const Outputs causal = onRamp("keep k.pos <= q.pos", 3, 7);
  expectNear(causal.out, {3, 3.5, 4});
  expectNear(causal.lse, {std::log(5), std::log(6), std::log(7)});
  expectNear(onRamp("keep k.pos <= q.row", 3, 7).out, {1, 1.5, 2});
}

TEST(AttentionReference, AWindowHoldsItsWidthInKeys) {
  expectNear(onRamp("keep 0 <= q.pos - k.pos < 4", 8, 8).out, {1, 1.5, 2, 2.5, 3.5, 4.5, 5.5, 6.5});
}

TEST(AttentionReference, ARowThatSeesNothingIsZero) {
  for (const char *body :
       {"keep q.row == 1 and k.pos == 511", "score select(q.row == 1 and k.pos == 511, 0, -inf)"}) {
    const Outputs outputs = onRamp(body, 2, 512);
    expectNear(outputs.out, {0, 512});
    expectNear(outputs.lse, {-inf, 0});
  }
  expectNear(onRamp("", 1, 0).lse, {-inf});
}

TEST(AttentionReference, HugelyNegativeScoresAreOrdinary) {
  expectNear(onRamp("score -1e30", 1, 4).out, {2.5});
}

TEST(AttentionReference, ScoresWeighTheKeys) {
  expectNear(onRamp("score log(k.pos + 1)", 1, 3).out, {14.0 / 6});
}

TEST(AttentionReference, ASinkTakesWeight) {
  const Outputs outputs = onRamp("keep q.row == 1  weights softmax(sink = log(q.row + 1))", 2, 3);
  expectNear(outputs.out, {0, 6.0 / 5});
  expectNear(outputs.lse, {0, std::log(5)});
}

TEST(AttentionReference, OutputsRoundAndSaturate) {
  expectNear(onRamp("keep k.pos <= q.pos  output out", 4, 4, DType::I8).out, {1, 2, 2, 2});
  expectNear(onRamp("keep k.pos <= q.pos  output trunc(-out)", 4, 4, DType::I8).out,
             {-1, -1, -2, -2});
  expectNear(onRamp("output out * 1000", 1, 1, DType::I8).out, {127});
  expectNear(onRamp("output select(q.row < 2, 272 + 32 * q.row, select(q.row == 2, 465, -1000))", 4,
                    1, DType::E4M3)
                 .out,
             {256, 320, 448, -448});
}

TEST(AttentionReference, GroupsShareKeysAndTheDotIsScaled) {
  const Array out(DType::F64, {1, 1, 4, 1});
  run("attention a(q: f16[4, 4], k: f16[2, 4], v: k[:1]) -> f32 {}",
      {{"q", Array(DType::F16, {1, 1, 4, 4}, {0, 1, 0, 0, 0, -1, 0, 0})},
       {"k", Array(DType::F16, {1, 2, 2, 4}, {0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 0, 0, 5, 4, 0, 0})},
       {"out", out}});
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  expectNear(out.values(), {sigmoid(1), sigmoid(-1), 5 * sigmoid(2), 5 * sigmoid(-2)});
}

TEST(AttentionReference, RopeTurnsTheQuery) {
  const Array lse(DType::F64, {1, 1, 1});
  run("rope r { pairs halves(2, offset = 1) frequency 0.25 }"
      "attention a(q: f16[1, 4], k: f16[1, 4], v: k[:1]) -> f32 { query r(2 * q, 3) score dot(q, "
      "k) }",
      {{"q", Array(DType::F16, {1, 1, 1, 4}, {1, 2, 3, 4})},
       {"k", Array(DType::F16, {1, 1, 1, 4}, {1, 10, 100, 1000})},
       {"out", Array(DType::F64, {1, 1, 1, 1})},
       {"lse", lse}});
  const double c = std::cos(0.75);
  const double s = std::sin(0.75);
  expectNear(lse.values(), {2 * (1 + 10 * (2 * c - 3 * s) + 100 * (3 * c + 2 * s) + 4000)}, 1e-4);
}

TEST(AttentionReference, EmptyRequestsGiveZerosAndStrayTokensStay) {
  const Array out(DType::F64, {4, 1, 1}, {-7});
  run("attention a(q: ragged f16[1, 1], k: ragged f16[1, 1], v: k[:1]) -> f32 {}",
      {{"q", Array(DType::F16, {4, 1, 1})},
       {"k", Array(DType::F16, {4, 1, 1}, ramp(4))},
       {"q_starts", Array(DType::I32, {4}, {0, 2, 2, 3})},
       {"kv_starts", Array(DType::I64, {4}, {0, 0, 4, 4})},
       {"out", out}});
  expectNear(out.values(), {0, 0, 0, -7});
}

TEST(AttentionReference, PagesAreFollowedAndDeadSlotsIgnored) {
  const auto paged = [](const Numbers &table, double length) {
    const Array out(DType::F64, {1, 1, 1, 1});
    run("attention a(q: f16[1, 1], k: paged f16[1, 1], v: k[:1]) -> f32 {}",
        {{"q", Array(DType::F16, {1, 1, 1, 1})},
         {"k", Array(DType::F16, {3, 2, 1, 1}, {9, nan, nan, nan, 1, 2})},
         {"page_table", Array(DType::I64, {1, 3}, table)},
         {"kv_lens", Array(DType::I32, {1}, {length})},
         {"out", out}});
    return out.values();
  };
  expectNear(paged({2, 0, 1e15}, 3), {4});
  expectNear(paged({1e15, -5, 1}, 3), {4});
  expectNear(paged({2, 2, 2}, 1e9), {1.5});
  expectNear(paged({2, 2, 2}, -1), {0});
}

TEST(AttentionReference, AReadOutsideATableIsZero) {
  const Array out(DType::F64, {1, 4, 1, 1});
  run("attention a(q: f16[1, 1], k: f16[1, 1], v: k[:1], t: f32[_]) -> f32 {"
      "  output t[q.row - 1] + size(t, 0) }",
      {{"q", Array(DType::F16, {1, 4, 1, 1})},
       {"k", Array(DType::F16, {1, 1, 1, 1})},
       {"t", Array(DType::F32, {2}, {10, 20})},
       {"out", out}});
  expectNear(out.values(), {2, 12, 22, 2});
}

} // namespace
} // namespace treadle::testing
