// dtype x head dim x group ratio x mask x edges x target. A GPU runs all of it; the simulator runs
// a sample in which every two choices meet.
#include "compiler/verify/Random.h"
#include "tests/unit/kernels/Harness.h"

#include <set>

namespace treadle::test {
namespace {

constexpr const char *dtypes[] = {"f16", "bf16"};
constexpr int dims[] = {64, 128, 256};
constexpr int groups[] = {1, 2, 5};
constexpr std::pair<const char *, const char *> masks[] = {
    {"full", ""},
    {"causal", "keep k.pos <= q.pos"},
    {"window", "keep k.pos <= q.pos and q.pos - k.pos < width"},
    {"prefix", "keep k.pos <= q.pos or k.pos < width"},
    {"chunked", "keep k.pos <= q.pos and q.pos // width == k.pos // width"}};
/// Queries and keys: one of each, around the edge of a tile, whole tiles, and several of both.
constexpr std::pair<int, int> edges[] = {{1, 1}, {127, 129}, {129, 127}, {128, 256}, {200, 420}};

enum Axis : uint8_t { Type, Dim, Group, MaskMode, Edge, Target, Sms };
using Choice = std::array<size_t, Sms + 1>;

std::vector<Choice> choices() {
  Choice sizes{std::size(dtypes), std::size(dims),  std::size(groups), std::size(masks),
               std::size(edges),  targets().size(), onGpu() ? 1U : 2U};
  std::vector<Choice> all{{}};
  for (size_t axis = 0; axis < sizes.size(); ++axis)
    for (Choice choice : std::exchange(all, {}))
      for (choice[axis] = 0; choice[axis] < sizes[axis]; ++choice[axis])
        all.push_back(choice);
  if (onGpu())
    return all;

  std::vector<Choice> sample;
  std::set<std::array<size_t, 4>> met;
  for (int64_t index : Random(0).permutation(std::ssize(all))) {
    const Choice &choice = all[index];
    size_t known = met.size();
    for (size_t a = 0; a < choice.size(); ++a)
      for (size_t b = 0; b < a; ++b)
        met.insert({a, choice[a], b, choice[b]});
    if (met.size() > known)
      sample.push_back(choice);
  }
  return sample;
}

int smsOf(const Choice &choice) { return choice[Sms] == 0 ? 3 : 1; }

std::string nameOf(const testing::TestParamInfo<Choice> &info) {
  const Choice &at = info.param;
  return fmt::format("{}_{}_d{}_g{}_{}_{}x{}{}", targets()[at[Target]], dtypes[at[Type]],
                     dims[at[Dim]], groups[at[Group]], masks[at[MaskMode]].first,
                     edges[at[Edge]].first, edges[at[Edge]].second,
                     onGpu() ? "" : fmt::format("_{}sms", smsOf(at)));
}

class DenseTest : public testing::TestWithParam<Choice> {};

TEST_P(DenseTest, MatchesTheReference) {
  const Choice &at = GetParam();
  int group = groups[at[Group]];
  int kvHeads = group == 1 || onGpu() ? 2 : 1;
  Trial trial({.parameters = "width: i32 = 150",
               .body = masks[at[MaskMode]].second,
               .qType = dtypes[at[Type]],
               .qHeads = group * kvHeads,
               .kvHeads = kvHeads,
               .dim = dims[at[Dim]]},
              {.batch = 1, .qLength = edges[at[Edge]].first, .kvLength = edges[at[Edge]].second},
              {targets()[at[Target]], smsOf(at), at[Edge] + at[MaskMode]});
  EXPECT_TRUE(trial.matchesReference());
}

INSTANTIATE_TEST_SUITE_P(Sweep, DenseTest, testing::ValuesIn(choices()), nameOf);

} // namespace
} // namespace treadle::test
