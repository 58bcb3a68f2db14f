// Specs as people save them, and specs beyond the limits.
#include "compiler/Spec.h"
#include "treadle/error.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <ctime>

namespace treadle {
namespace {

const std::string header = "attention a(q: f16[2, 8], k: f16[1, 8], v: f16[1, 8]) -> f16 {\n";
const std::string clean = header + "  # causal\n  keep k.pos <= q.pos\n}\n";

std::string replaced(std::string text, const std::string &from, const std::string &to) {
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size()))
    text.replace(at, from.size(), to);
  return text;
}

std::string widened(const std::string &text, size_t width, bool bigEndian) {
  std::string wide(text.size() * width, '\0');
  for (size_t i = 0; i < text.size(); ++i)
    wide[i * width + (bigEndian ? width - 1 : 0)] = text[i];
  return wide;
}

std::string repeated(const std::string &text, size_t count) {
  std::string all;
  while (count-- > 0)
    all += text;
  return all;
}

Error errorOf(const SpecSource &source) {
  try {
    Spec::parse(source);
  } catch (const Error &error) {
    EXPECT_EQ(error.kind(), ErrorKind::Spec) << error.message();
    return error;
  }
  return {ErrorKind::Internal, "no error"};
}

void expectError(const SpecSource &source, const std::string &part) {
  const std::string message = errorOf(source).message();
  EXPECT_NE(message.find(part), std::string::npos) << message;
  EXPECT_LT(message.size(), 1000U);
}

TEST(Input, EveryWayOfSavingGivesTheSameKernel) {
  using namespace std::string_literals;
  const std::string windows = replaced(clean, "\n", "\r\n");
  const std::string wanted = Spec::parse({clean})->text();
  for (const std::string &saved :
       {windows, replaced(clean, "\n", "\r"), replaced(clean, "\n", "\u2028"), "\ufeff" + windows,
        "\xff\xfe" + widened(windows, 2, false), "\xfe\xff" + widened(clean, 2, true),
        widened(clean, 2, false), widened(clean, 2, true),
        "\xff\xfe\0\0"s + widened(clean, 4, false), widened(clean, 4, true),
        replaced(clean, " ", "\t"), replaced(clean, " ", "\u00a0"),
        clean.substr(0, clean.size() - 1), clean + "# no line end", "treadle 1\n" + clean,
        replaced(clean, "causal", "因果 причинная سببي 🙂 “x”"),
        replaced(clean, "causal", "caus\xe9 in Latin-1")})
    EXPECT_EQ(Spec::parse({saved, "my spécs/a b.attn"})->text(), wanted);
  expectError({"\xff\xfe" + widened(clean, 2, false) + "x"}, "damaged UTF-16");
}

TEST(Input, AnErrorShowsItsPlace) {
  const Error error = errorOf({header + "\tscore dot(q, k) \u2212 1\r\n}", "é.attn"});
  EXPECT_EQ(error.message(), "é.attn:2:18: error: '\u2212' (U+2212) is a typographic minus sign\n"
                             "   score dot(q, k) \u2212 1\n"
                             "                   ^\n"
                             "hint: write '-'");
  EXPECT_EQ(error.location().file, "é.attn");
  EXPECT_EQ(error.location().line, 2);
  EXPECT_EQ(error.location().column, 18);
  expectError({header + "score \u201cx\u201d }"}, "typographic quote");
  expectError({header + "score 1 \u2013 2 }"}, "typographic dash");
  expectError({header + "score \xe9 }"}, "not UTF-8");
}

TEST(Input, TheLastBitOfAConstantChangesTheText) {
  const std::string text = "rope r<F> { pairs halves(2) frequency F }"
                           "transform t<F>(x: ragged f32[1, 2], p: f64 = F) { x <- r<F>(x, p) }";
  const auto with = [&](const char *value) {
    return Spec::parse({text, "", "", {{"F", value}}})->text();
  };
  EXPECT_NE(with("0.1"), with("0.10000000000000002"));
}

TEST(Input, ADefaultDoesNotChangeTheText) {
  const auto with = [](int value) {
    return Spec::parse(
        {fmt::format("transform t(x: ragged f32[1], s: i32 = {}) {{ x <- s }}", value)});
  };
  EXPECT_EQ(with(1)->text(), with(2)->text());
  EXPECT_EQ(std::get<int64_t>(with(2)->interface().parameters[1].fallback), 2);
}

TEST(Input, TheValueOfAConstantIsOnlyAValue) {
  const std::string text = "transform t<N = 1>(x: ragged f32[1]) { x <- N }";
  expectError({text, "", "", {{"N", "1 } transform u"}}}, "expected the end of the value");
  expectError({text, "", "", {{"N", "x"}}}, "unknown name 'x'");
  expectError({text, "", "", {{"N", ""}}}, "expected an expression");
  expectError({text, "", "", {{"M", "1"}}}, "no constant or scalar argument 'M'");
  expectError({text, "", "u"}, "no kernel 'u'");
}

std::string chainOfLets(int count) {
  std::string text = header + "let x0 = dot(q, k)\n";
  for (int i = 1; i <= count; ++i)
    text += fmt::format("let x{} = x{} * x{}\n", i, i - 1, i - 1);
  return text + fmt::format("score x{} }}", count);
}

std::string towerOfFunctions(int count, const std::string &body) {
  std::string text = "fn f0(x) { return x + 1 }\n";
  for (int i = 1; i <= count; ++i)
    text += fmt::format("fn f{}(x) {{ return {} }}\n", i,
                        replaced(body, "F", fmt::format("f{}", i - 1)));
  return text + header + fmt::format("score f{}(dot(q, k)) }}", count);
}

TEST(Limits, EachIsRefusedByName) {
  expectError({clean + repeated("#", 1 << 20)}, "the limit is 1048576");
  expectError({header + "score " + repeated("(", 500000)}, "nests more than 256");
  expectError({header + "score " + repeated("-", 500000)}, "nests more than 256");
  expectError({header + "score 1" + repeated("+1", 500000)}, "nests more than 256");
  expectError({header + "score 1" + repeated("**1", 300000)}, "nests more than 256");
  expectError({header + "score max(" + repeated("1,", 1000)}, "more than 160 items");
  expectError({header + "score " + repeated("x", 100000)}, "longer than 64");
  expectError({header + "score " + repeated("9", 100000)}, "does not fit in 64 bits");
  expectError({towerOfFunctions(1000, "F(x)")}, "nest more than 512");
  expectError({towerOfFunctions(60, "F(F(x))")}, "more than 200000 steps");
  expectError({chainOfLets(5000)}, "more than 4096 operations");
}

TEST(Limits, TimeIsLinearBelowThem) {
  const auto cost = [](int lets) {
    const SpecSource source{chainOfLets(lets)};
    std::clock_t least = std::numeric_limits<std::clock_t>::max();
    for (int attempt = 0; attempt < 3; ++attempt) {
      const std::clock_t start = std::clock();
      Spec::parse(source);
      least = std::min(least, std::clock() - start);
    }
    return least;
  };
  EXPECT_LT(cost(4000), 20 * cost(400));
}

} // namespace
} // namespace treadle
