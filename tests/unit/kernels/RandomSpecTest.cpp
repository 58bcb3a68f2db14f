// Random masks, scores, types, shapes and storage together. A seed gives one whole case.
#include "tests/unit/kernels/Harness.h"
#include "tests/unit/support/RandomExpressions.h"

#include "llvm/ADT/STLExtras.h"

namespace treadle::test {
namespace {

std::string randomBody(Random &random) {
  RandomExpressions expressions(random);
  std::string body;
  if (random.chance(0.85)) {
    body += random.chance(0.3) ? "keep k.pos <= q.pos and " : "keep ";
    body += expressions.predicate(random.pick({0, 1, 1, 2}));
  }
  if (random.chance(0.7))
    body += "\n  score " + expressions.score(random.pick({0, 1, 2, 3}));
  if (random.chance(0.15))
    body += "\n  query q * x + 0.5 * q[D - 1 - channel]";
  if (random.chance(0.2))
    body += "\n  weights softmax(sink = gains[q.head])";
  if (random.chance(0.2))
    body += "\n  output out * x + gains[channel]";
  return body;
}

AttentionText randomText(Random &random) {
  const char *wide = random.pick({"f16", "bf16"});
  auto type = [&](double narrow) {
    return random.chance(narrow) ? random.pick({"e4m3", "e5m2", "i8"}) : wide;
  };
  auto dim = [&] {
    return random.chance(0.25) ? static_cast<int>(random.between(1, 256))
                               : random.pick({32, 64, 64, 80, 96, 128, 128, 192, 256});
  };
  AttentionText text{.parameters = RandomExpressions::parameters,
                     .body = randomBody(random),
                     .qStorage = random.pick({"dense", "ragged"}),
                     .kvStorage = random.pick({"dense", "ragged", "paged"}),
                     .qType = type(0.1),
                     .kType = type(0.25),
                     .outType = random.chance(0.15) ? "f32" : type(0.1),
                     .qHeads = random.pick({1, 1, 2, 3, 4, 8}),
                     .kvHeads = random.pick({1, 1, 2}),
                     .dim = dim()};
  text.qHeads *= text.kvHeads;
  if (random.chance(0.1))
    text.vType = type(0.5);
  if (random.chance(0.2)) {
    text.vDim = dim();
    text.valuesInKeys = text.vDim <= text.dim && random.chance(0.5);
  }
  return text;
}

/// Functions of rows, other weights, sums over keys, positions and lists of keys.
AttentionText withOtherClauses(AttentionText text, Random &random, bool trains) {
  const auto ofRow = [&](const char *row) {
    return fmt::format(fmt::runtime(random.pick(
                           {"rmsnorm({0}, gains[channel])", "{0} - row_mean({0} * gains[channel])",
                            "{0} / row_max(abs({0}) + 1)", "{0} * x + gains[channel]"})),
                       row);
  };
  RandomExpressions expressions(random);
  text.body.clear();
  const auto add = [&](double chance, const std::string &clause) {
    if (random.chance(chance))
      text.body += clause + "\n  ";
  };
  add(0.15, "let q.pos = q.pos + 40");
  add(0.15, "let k.pos = 2 * k.pos");
  add(0.4, "query " + ofRow("q"));
  add(text.valuesInKeys ? 0 : 0.3, "key " + ofRow("k"));
  add(text.valuesInKeys ? 0 : 0.3, "value " + ofRow("v"));
  add(trains ? 0 : 0.2, random.pick({"keys q.row + 3 * n - 9 for n < 70",
                                     "keys n * 37 % (k.len + 5) - k.head for n < k.len // 2"}));
  add(0.4, "keep " + (random.chance(0.5) ? "k.pos <= q.pos" : expressions.predicate(1)));
  add(1, "let s = dot(q, k) / sqrt(D)");
  const bool hasSoftmax = random.chance(0.6);
  if (hasSoftmax) {
    add(1, random.pick({"let p = softmax()", "let p = softmax(sink = gains[q.head])"}));
    add(0.4, "score " + expressions.score(1));
    add(1, random.pick({"weights p", "weights p", "weights p * sigmoid(s + gains[k.pos])"}));
    add(0.2, "result mean = key_sum(p * s)");
  } else {
    add(1, random.pick({"weights sigmoid(s - 3)", "weights s * s / k.len"}));
  }
  add(0.2, "result top = key_max(s)");
  add(0.4, "output " + (random.chance(0.7) ? ofRow("out") : "out / (1 + key_sum(s * s))"));
  return text;
}

Problem randomProblem(Random &random, const AttentionText &text) {
  Problem problem{.pageSize = random.pick({1, 2, 7, 16, 16, 48, 64, 256}),
                  .layout = random.pick({Layout::Contiguous, Layout::Contiguous, Layout::Padded,
                                         Layout::HeadsFirst, Layout::Contiguous, Layout::Padded,
                                         Layout::Misaligned, Layout::Scattered}),
                  .wideIndices = random.chance(0.3),
                  .gaps = random.chance(0.3),
                  .withLse = random.chance(0.7)};
  int64_t longest = random.pick({1, 4, 16, 400 / text.qHeads, 400 / text.qHeads});
  int64_t shared = random.between(longest / 2 + 1, longest);
  for (int64_t left = random.between(1, longest > 16 ? 2 : 4); left > 0; --left) {
    problem.qLengths.push_back(text.qStorage == "dense" ? shared : random.between(0, longest));
    problem.kvLengths.push_back(
        random.between(0, random.pick({20, 300, longest > 16 ? 400 : 1200})));
  }
  if (random.chance(0.2))
    problem.values["a"] = random.pick({"0", "-1", "2147483647", "-2147483648"});
  if (random.chance(0.1))
    problem.values["batch_invariant"] = "true";
  return problem;
}

class RandomSpecTest : public testing::TestWithParam<int> {};

testing::AssertionResult matchesReference(const AttentionText &text, Random &random,
                                          uint64_t seed) {
  Problem problem = randomProblem(random, text);
  problem.seed = seed;
  Trial trial(text, problem, {targets()[seed % targets().size()], random.pick({1, 3, 20}), seed});
  return trial.matchesReference();
}

TEST_P(RandomSpecTest, MatchesTheReference) {
  Random random(GetParam());
  EXPECT_TRUE(matchesReference(randomText(random), random, GetParam()));
}

TEST_P(RandomSpecTest, OtherClausesMatchTheReference) {
  Random random(GetParam() + (uint64_t{1} << 32));
  const AttentionText text = withOtherClauses(randomText(random), random, false);
  EXPECT_TRUE(matchesReference(text, random, GetParam()));
}

/// Short blocks and pieces make Hopper split these keys. One spec in three has wide heads.
TEST_P(RandomSpecTest, SplitKeysMatchTheReference) {
  Random random(GetParam() + (uint64_t{3} << 32));
  AttentionText text = randomText(random);
  if (random.chance(0.33)) {
    text.kType = text.vType = text.qType = "bf16";
    text.outType = "";
    text.qHeads = text.kvHeads * random.pick({2, 5, 24, 32});
    text.dim = 8 * static_cast<int>(random.between(33, 72));
    text.vDim = 8 * static_cast<int>(random.between(9, std::min(text.dim / 8, 64)));
    text.valuesInKeys = random.chance(0.6);
  }
  if (random.chance(0.3))
    text = withOtherClauses(text, random, false);
  Problem problem = randomProblem(random, text);
  problem.layout = Layout::Contiguous;
  for (auto [queries, keys] : llvm::zip_equal(problem.qLengths, problem.kvLengths)) {
    queries = std::max<int64_t>(queries, text.dim > 256 ? 2 : 17);
    keys += random.pick({0, 500});
  }
  problem.values["batch_invariant"] = random.chance(0.3) ? "true" : "false";
  const Source source{.text = text.str(), .schedule = "keys=32 wide.keys=32 split_blocks=1"};
  EXPECT_TRUE(
      Trial(source, problem, {targets().front(), random.pick({2, 7, 20})}).matchesReference());
}

class RandomEightBitSpecTest : public RandomSpecTest {};

TEST_P(RandomEightBitSpecTest, MatchesTheReference) {
  Random random(GetParam() + (uint64_t{4} << 32));
  AttentionText text = randomText(random);
  for (int *dim : {&text.dim, &text.vDim})
    *dim = (*dim + 15) / 16 * 16;
  if (random.chance(0.3))
    text.kType = text.qType = random.pick({"e4m3", "e5m2", "i8"});
  if (random.chance(0.2))
    text = withOtherClauses(text, random, false);
  else if (text.body.find("weights") == std::string::npos && random.chance(0.15))
    text.body += "\n  weights softmax(dropout = 0.3, seed = a)";
  text.body += "\n  precision \"8bit\"";
  Problem problem = randomProblem(random, text);
  problem.layout = random.pick({Layout::Contiguous, Layout::Padded, Layout::HeadsFirst});
  problem.logits = random.pick({Logits::Normal, Logits::Mild, Logits::Mixed});
  // Such weights of large logits would overflow f16.
  if (text.body.find("weights s") != std::string::npos &&
      text.body.find("softmax") == std::string::npos)
    problem.logits = Logits::Normal;
  problem.qLengths.front() = std::max<int64_t>(problem.qLengths.front(), 17);
  if (text.qStorage == "dense")
    llvm::fill(problem.qLengths, problem.qLengths.front());
  const Source source{.text = text.str(), .schedule = "eight_bits=2"};
  EXPECT_TRUE(
      Trial(source, problem, {targets().front(), random.pick({1, 3, 20})}).matchesReference());
}

/// What has a backward pass, with dropout at times.
AttentionText trainable(AttentionText text, Random &random) {
  text.kvStorage = text.kvStorage == "paged" ? text.qStorage : text.kvStorage;
  text.qType = random.pick({"f16", "bf16"});
  text.kType = text.vType = "";
  text.outType = text.outType == "f32" ? "f32" : "";
  if (text.body.find("weights") == std::string::npos && random.chance(0.2))
    text.body += "\n  weights softmax(dropout = 0.3, seed = a)";
  return text;
}

testing::AssertionResult gradientsMatchReference(const AttentionText &text, Random &random,
                                                 uint64_t seed) {
  Problem problem = randomProblem(random, text);
  problem.seed = seed;
  // Gaps take `kv_lens`, with which these clauses have no gradient.
  for (const char *clause : {"key ", "value "})
    problem.gaps &= text.body.find(clause) == std::string::npos;
  problem.values["deterministic"] = random.chance(0.25) ? "true" : "false";
  Source source{text.str()};
  while (source.gradients.empty())
    for (const std::string name : {"q", "k", "v", "slopes", "bias", "gains"})
      if (random.chance(name.size() == 1 ? 0.85 : 0.4) && (name != "v" || !text.valuesInKeys))
        source.gradients.push_back(name);
  Trial trial(source, problem, {targets()[seed % targets().size()], random.pick({1, 3, 20}), seed});
  return trial.matchesReference();
}

TEST_P(RandomSpecTest, GradientsMatchTheReference) {
  const uint64_t seed = GetParam();
  Random random(~seed);
  EXPECT_TRUE(gradientsMatchReference(trainable(randomText(random), random), random, seed));
}

TEST_P(RandomSpecTest, GradientsOfOtherClausesMatchTheReference) {
  Random random(GetParam() + (uint64_t{2} << 32));
  const AttentionText text = withOtherClauses(trainable(randomText(random), random), random, true);
  EXPECT_TRUE(gradientsMatchReference(text, random, GetParam()));
}

auto seeds(int usual) {
  int first = fromEnvironment("TREADLE_TEST_SEED", 0);
  return testing::Range(first, first + fromEnvironment("TREADLE_TEST_SPECS", usual));
}

INSTANTIATE_TEST_SUITE_P(Seed, RandomSpecTest, seeds(60), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Seed, RandomEightBitSpecTest, seeds(30),
                         testing::PrintToStringParamName());

} // namespace
} // namespace treadle::test
