#include "compiler/verify/Mask.h"
#include "tests/unit/support/AttentionText.h"
#include "tests/unit/support/RandomExpressions.h"

#include <gtest/gtest.h>

#include <cstring>
#include <regex>

namespace treadle::test {
namespace {

constexpr int64_t maxLength = (int64_t{1} << 31) - 1025;

TileKind bruteForce(Mask &mask, const Box &box) {
  bool some = false, all = true;
  for (int64_t head = box.heads.first; head <= box.heads.second; ++head)
    for (int64_t row = box.rows.first; row <= box.rows.second; ++row)
      for (int64_t key = box.keys.first; key <= box.keys.second; ++key) {
        bool kept = mask.keeps(head, row, key);
        some |= kept;
        all &= kept;
      }
  return all ? TileKind::Full : some ? TileKind::Partial : TileKind::Skipped;
}

class BoundsTest : public testing::Test {
protected:
  void load(const std::string &body) {
    spec = AttentionText{.parameters = std::string(RandomExpressions::parameters) +
                                       ", wide: i64, times: i64[_]",
                         .body = body,
                         .qStorage = "ragged",
                         .kvStorage = "ragged",
                         .qHeads = 4,
                         .kvHeads = 2,
                         .dim = 1}
               .parse();
    inputs.emplace(*spec, Problem{.qLength = 60, .kvLength = 90, .seed = ++seed});
  }

  /// Makes a mask with these arguments, for a request of ordinary or of extreme lengths.
  void choose(int64_t a, int64_t b, bool isExtreme) {
    (*inputs)["a"] = a;
    (*inputs)["b"] = b;
    (*inputs)["on"] = random.chance(0.5);
    const auto far = [&] {
      return random.pick<int64_t>({0, 1, -3, INT32_MAX, int64_t{1} << 32, 1'700'000'000'000,
                                   int64_t{1} << 62, INT64_MAX - 40, INT64_MIN});
    };
    (*inputs)["wide"] = far();
    const uint64_t first = far();
    const uint64_t step = random.chance(0.7) ? 1 : far();
    forEachElement(inputs->tensor("times"), [&](const Index &at, std::byte *address) {
      const uint64_t time = first + step * at[0];
      std::memcpy(address, &time, sizeof time);
    });
    auto length = [&] {
      return isExtreme && random.chance(0.6) ? maxLength : random.between(1, 120);
    };
    request = {.qLength = length(), .kvLength = length()};
    request.qStart = random.pick<int64_t>({0, maxLength - request.qLength});
    request.kvStart = random.pick<int64_t>({0, maxLength - request.kvLength});
    mask.emplace(*spec, *inputs);
    mask->choose(1, request);
    arguments =
        fmt::format("a {}, b {}, lengths {} and {}", a, b, request.qLength, request.kvLength);
  }

  /// Near either end of the axis.
  Box::Range rangeIn(int64_t length) {
    int64_t first = random.between(0, std::min<int64_t>(length - 1, 130));
    first = random.chance(0.5) ? first : length - 1 - first;
    return {first, std::min(first + random.pick({0, 1, 3, 11}), length - 1)};
  }

  Box randomBox() {
    return {random.pick<Box::Range>({{0, 0}, {2, 3}}), rangeIn(request.qLength),
            rangeIn(request.kvLength)};
  }

  std::string describe(const Box &box) const {
    return fmt::format("{}; heads {}..{}, rows {}..{}, keys {}..{}", arguments, box.heads.first,
                       box.heads.second, box.rows.first, box.rows.second, box.keys.first,
                       box.keys.second);
  }

  /// Returns how many boxes got a verdict other than "partial".
  int checkSoundness(const std::string &body) {
    load(body);
    int decided = 0;
    for (int round = 0; round < 4; ++round) {
      auto argument = [&] {
        return random.pick<int64_t>({0, 1, -1, 5, 16, 33, 70, -20, INT32_MAX, INT32_MIN, 1 << 30});
      };
      int64_t a = argument();
      choose(a, argument(), round % 2 == 1);
      for (int trial = 0; trial < 25; ++trial) {
        Box box = randomBox();
        // A box that holds this one, as a bisection would ask about, with its end past the keys.
        Box wide = box;
        wide.keys = {random.between(0, box.keys.first),
                     random.between(box.keys.second, std::min(request.kvLength + 1022, maxLength))};
        for (const Box &asked : {box, wide}) {
          TileKind verdict = mask->judge(asked);
          if (verdict == TileKind::Partial)
            continue;
          ++decided;
          if (verdict != bruteForce(*mask, box)) {
            ADD_FAILURE() << body << "\n" << describe(asked);
            return decided;
          }
        }
      }
    }
    return decided;
  }

  uint64_t seed = 0;
  Random random{1};
  std::shared_ptr<const Spec> spec;
  std::optional<Inputs> inputs;
  std::optional<Mask> mask;
  RequestSpan request;
  std::string arguments;
};

TEST_F(BoundsTest, AreSoundOnRandomPredicates) {
  constexpr int predicates = 600;
  int decided = 0;
  for (int i = 0; i < predicates && !HasFailure(); ++i)
    decided += checkSoundness("keep " + RandomExpressions(random).predicate(1 + i % 3));
  // Answering "partial" every time would be sound too.
  EXPECT_GT(decided, predicates * 200 / 3);
}

TEST_F(BoundsTest, AreSoundOnI64) {
  constexpr int predicates = 400;
  const std::regex key(R"(k\.pos)"), query(R"(q\.pos)"), scalar(R"(\bb\b)");
  int decided = 0;
  for (int i = 0; i < predicates && !HasFailure(); ++i) {
    const auto widened = [&] {
      return random.pick({"i64($&)", "($& + wide)", "($& * wide)", "times[$&]", "i32(times[$&])"});
    };
    std::string keep = RandomExpressions(random).predicate(1 + i % 2);
    keep = std::regex_replace(keep, key, widened());
    keep = std::regex_replace(keep, query, widened());
    decided +=
        checkSoundness("keep " + std::regex_replace(keep, scalar, random.pick({"b", "wide"})));
  }
  EXPECT_GT(decided, predicates * 200 / 3);
}

TEST_F(BoundsTest, SortedTimesAreExact) {
  for (const char *keep : {"times[k.pos] <= times[q.row]", "times[q.row] - times[k.pos] < 20000",
                           "times[q.row] // 30000 == times[k.pos] // 30000",
                           "times[k.pos] < i64(q.row) * 500 + 1700000000000"}) {
    load(std::string("keep ") + keep);
    choose(0, 0, false);
    fill(inputs->tensor("times"),
         [](const Index &at) { return 1.7e12 + 1000.0 * static_cast<double>(at[0]); });
    mask.emplace(*spec, *inputs);
    mask->choose(1, request = {.qLength = 60, .kvLength = 60});
    for (int trial = 0; trial < 300; ++trial) {
      Box box = randomBox();
      ASSERT_EQ(mask->judge(box), bruteForce(*mask, box)) << keep << "; " << describe(box);
    }
  }
}

TEST_F(BoundsTest, AreSoundOnFloats) {
  for (const char *real : {"f32(a)", "1 / f32(a)", "-1 / f32(b)", "f32(a) / f32(b)", "f64(a) * x"})
    for (const char *keep :
         {"k.pos < r * (q.pos - 30)", "not (r * (k.pos - 30) <= inf)", "(q.pos - k.pos) / r >= 2",
          "k.pos + r == q.pos", "r - k.pos != q.row", "i32(r * k.pos) < q.pos",
          "gains[k.pos] * r > 0", "max(r, k.pos) > 20"})
      for (int repeat = 0; repeat < 3; ++repeat)
        checkSoundness(fmt::format("let r = {} keep {}", real, keep));
}

TEST_F(BoundsTest, AreSoundOnFunctionsOfReals) {
  const auto step = [&](const std::string &x) {
    return fmt::format(fmt::runtime(random.pick({"sqrt({})",
                                                 "rsqrt({})",
                                                 "log2({})",
                                                 "log({})",
                                                 "exp({} / 50)",
                                                 "exp2(-{})",
                                                 "abs({})",
                                                 "floor({} / 7)",
                                                 "ceil({} * 0.3)",
                                                 "trunc({} / r)",
                                                 "round({} / 2)",
                                                 "({} ** 2)",
                                                 "({} ** 3)",
                                                 "({} ** 0.7)",
                                                 "({} ** -1.5)",
                                                 "({} ** r)",
                                                 "(40 / {})",
                                                 "((q.row - 20) / {})",
                                                 "min({}, r)",
                                                 "maximum({}, r)",
                                                 "max({}, q.row)",
                                                 "f64({})",
                                                 "f32({})",
                                                 "f32(i32({}))",
                                                 "f32(i64({} * 1e9))",
                                                 "({} * r)",
                                                 "({} - 3)",
                                                 "({} % 5.5)",
                                                 "select(k.pos < b, {}, r)",
                                                 "select(on, q.row, {})",
                                                 "tanh({})",
                                                 "f16({})"})),
                       x);
  };
  constexpr int predicates = 500;
  int decided = 0;
  for (int i = 0; i < predicates && !HasFailure(); ++i) {
    std::string x = random.pick({"f32(q.pos - k.pos)", "f32(k.pos)", "gains[k.pos // 16]"});
    for (int depth = 0; depth <= i % 3; ++depth)
      x = step(x);
    const char *real = random.pick({"f32(a)", "1 / f32(a)", "f32(a) / f32(b)", "2.0"});
    const char *test = random.pick({"< 3", ">= r", "== 2", "!= q.row", "<= 0", "> -inf"});
    decided += checkSoundness(fmt::format("let r = {} keep {} {}", real, x, test));
  }
  EXPECT_GT(decided, predicates * 200 / 3);
}

TEST_F(BoundsTest, AnExclusiveOrIsExactOnAlignedTiles) {
  load("keep (q.row ^ k.pos) < 32");
  choose(0, 0, false);
  mask->choose(0, {.qLength = 128, .kvLength = 128});
  for (int64_t row = 0; row < 128; row += 16)
    for (int64_t key = 0; key < 128; key += 8) {
      const Box box{{0, 1}, {row, row + 15}, {key, key + 7}};
      EXPECT_EQ(mask->judge(box), bruteForce(*mask, box)) << describe(box);
    }
}

TEST_F(BoundsTest, AMortonCodeIsExactOnAlignedTiles) {
  load("let u = k.pos & 0x55 let w = (u | u >> 1) & 0x33 keep ((w | w >> 2) & 0xf) < 6");
  choose(0, 0, false);
  mask->choose(0, {.qLength = 1, .kvLength = 256});
  for (int64_t key = 0; key < 256; key += 16) {
    const Box box{{0, 1}, {0, 0}, {key, key + 15}};
    EXPECT_EQ(mask->judge(box), bruteForce(*mask, box)) << describe(box);
  }
}

TEST_F(BoundsTest, AreSoundOnChainsOfBitOperations) {
  constexpr int chains = 80;
  int decided = 0;
  for (int i = 0; i < chains && !HasFailure(); ++i) {
    const auto term = [&] {
      return random.pick(
          {"k.pos", "(q.pos - k.pos)", "q.row", "a", "0x55", "-8", "(k.pos + wide)"});
    };
    std::string chain = "k.pos";
    for (int step = 0; step < 3; ++step) {
      const char *shift = random.pick({">> 0", ">> 2", "<< 3", "<< 29", ">> 31", ">> 40", ">> b"});
      const char *op = random.pick({"&", "|", "^"});
      chain = fmt::format("(({} {}) {} {})", chain, shift, op, term());
    }
    decided += checkSoundness(fmt::format("keep {} < {}", chain, term()));
  }
  EXPECT_GT(decided, chains * 200 / 4);
}

class ExactBoundsTest : public BoundsTest, public testing::WithParamInterface<const char *> {};

TEST_P(ExactBoundsTest, AgreeWithBruteForce) {
  load(std::string("keep ") + GetParam());
  for (int round = 0; round < 12; ++round) {
    choose(random.between(1, 40), random.between(1, 90), false);
    for (int trial = 0; trial < 150; ++trial) {
      Box box = randomBox();
      ASSERT_EQ(mask->judge(box), bruteForce(*mask, box)) << describe(box);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Masks, ExactBoundsTest,
    testing::Values("k.pos <= q.pos", "k.pos <= q.row", "not (q.pos - k.pos < 0)",
                    "k.pos <= q.pos and q.pos - k.pos < a", "k.pos <= q.pos < k.pos + a",
                    "abs(q.pos - k.pos) < a", "k.pos <= q.pos or k.pos < b",
                    "k.pos <= q.pos or k.pos < limits[request]", "q.pos // 16 == k.pos // 16",
                    "k.pos <= q.pos and q.pos // a == k.pos // a",
                    "k.pos <= q.pos and q.pos // 24 * 24 <= k.pos", "k.pos % 24 < 8",
                    "k.pos % 16 == 0", "k.pos // 8 % 4 == 0", "k.pos < 0.5 * q.pos",
                    "3 * k.pos - q.pos < 2 * k.pos + q.row - a + 5 * q.head",
                    "k.pos + q.row < q.pos", "flags[q.row // 8, k.pos // 8]",
                    "select(on, k.pos <= q.pos, true)",
                    "(q.row - 30) ** 2 + (k.pos - 40) ** 2 < a * a",
                    "(q.pos - k.pos) * (q.pos - k.pos) < b", "sqrt(k.pos) <= q.row / 4",
                    "floor(q.row / 10) >= floor(k.pos / 10)", "i32(0.3 * k.pos) < a",
                    "abs(f32(q.pos - k.pos)) ** 1.5 < b", "log2(k.pos + 1) < 5.5",
                    "k.pos / (q.row + 1) < 0.7"));

TEST_F(BoundsTest, AWindowOfAnySizeIsExact) {
  load("keep k.pos <= q.pos and q.pos - k.pos < a");
  choose(INT32_MAX, 0, false);
  mask->choose(0, {.qLength = 128, .kvLength = maxLength});
  EXPECT_EQ(mask->judge({{0, 1}, {0, 127}, {0, maxLength - 128}}), TileKind::Full);
  choose(-1, 0, false);
  mask->choose(0, {.qLength = 128, .kvLength = maxLength});
  EXPECT_EQ(mask->judge({{0, 1}, {0, 127}, {0, maxLength - 128}}), TileKind::Skipped);
}

TEST_F(BoundsTest, AHugeOperandDoesNotHideTheOther) {
  std::string body = "let x0 = q.pos - k.pos\n";
  for (int i = 0; i < 300; ++i)
    body += fmt::format("let x{} = (x{} * a + k.pos) % 1001\n", i + 1, i);
  load(body + "keep x300 < b and k.pos <= q.pos");
  choose(3, 500, false);
  mask->choose(0, {.qLength = 100, .kvLength = 100});
  EXPECT_EQ(mask->judge({{0, 1}, {0, 9}, {10, 99}}), TileKind::Skipped);
  EXPECT_EQ(mask->judge({{0, 1}, {10, 19}, {0, 9}}), TileKind::Partial);
}

TEST_F(BoundsTest, SortedDocumentsAreExact) {
  load("keep ids[request, q.row] == ids[request, k.pos]");
  fill(inputs->tensor("ids"), [](const Index &at) { return at[1] / 20; });
  choose(0, 0, false);
  mask->choose(1, request = {.qLength = 60, .kvLength = 90});
  for (int trial = 0; trial < 500; ++trial) {
    Box box = randomBox();
    ASSERT_EQ(mask->judge(box), bruteForce(*mask, box)) << describe(box);
  }
}

} // namespace
} // namespace treadle::test
