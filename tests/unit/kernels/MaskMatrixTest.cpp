// Masks that are a table with an entry for each pair of a query and a key.
#include "compiler/Compile.h"
#include "compiler/verify/Random.h"
#include "runtime/Runtime.h"
#include "runtime/cuda/Assembler.h"
#include "tests/unit/kernels/Counting.h"

namespace treadle::test {
namespace {

/// Rectangles that are empty, full, noisy, or one entry short of empty or full.
void paint(const Tensor &mask, Random &random) {
  const int64_t height = random.pick({32, 64, 100, 128});
  const int64_t width = random.pick({64, 128, 150});
  const int64_t truth = random.pick({1, 1, 2, 64});
  std::map<Index, double> densities;
  forEachElement(mask, [&](Index at, std::byte *address) {
    at[mask.rank - 2] /= height;
    at[mask.rank - 1] /= width;
    if (!densities.contains(at))
      densities[at] = random.pick({0.0, 0.0, 1.0, 1.0, 0.5, 0.0003, 0.9997});
    storeElement(mask.dtype == DType::Bool ? DType::U8 : mask.dtype, address,
                 random.chance(densities[at]) ? static_cast<double>(truth) : 0);
  });
}

Tensor &viewOf(Trial &trial) { return std::get<Tensor>(trial.inputs["mask"]); }

class MaskMatrixTest : public OnEachTarget {
protected:
  static double count(const Trial &trial, const std::vector<std::string> &words) {
    return countLines(trial, GetParam(), "test_prefill", words);
  }
  static double products(const Trial &trial) { return count(trial, {"mma_async", "mma.sync"}); }
};

TEST_P(MaskMatrixTest, SkipsTheTilesThatAFormulaSkipsAndReadsNoEntryOfFullOnes) {
  if (onGpu())
    GTEST_SKIP() << "it runs in the simulator";
  const Problem problem{.batch = 1, .qLength = 250, .kvLength = 380, .layout = Layout::Padded};
  const auto trialOf = [&](const char *parameters, const char *keep) {
    return Trial({.parameters = parameters, .body = std::string("keep ") + keep, .dim = 128},
                 problem, platform());
  };
  const double expected = products(trialOf("", "q.row // 128 == k.pos // 128"));
  EXPECT_LT(expected, 0.5 * products(trialOf("", "k.pos >= 0")));

  struct Case {
    const char *parameters, *keep;
    int rowAxis, keyAxis, firstKey = 0;
  };
  for (const Case &each : std::vector<Case>{
           {"mask: bool[batch, HQ, q.len, k.len]", "mask[request, q.head, q.row, k.pos]", 2, 3},
           {"mask: bool[q.len, 500]", "mask[q.row, k.pos + 64]", 0, 1, 64},
           {"mask: bool[k.len, q.len]", "mask[k.pos, q.row]", 1, 0},
           {"mask: u8[q.len, HQ, k.len]", "mask[q.row, q.head, k.pos] > 0", 0, 2}}) {
    SCOPED_TRACE(each.keep);
    const Trial trial = trialOf(each.parameters, each.keep);
    fill(trial.inputs.tensor("mask"), [&](const Index &at) {
      return at[each.rowAxis] / 128 == (at[each.keyAxis] - each.firstKey) / 128;
    });
    EXPECT_EQ(products(trial), expected);
    EXPECT_EQ(count(trial, {"ld.global.nc.u8", "ld.global.nc.s64"}), 0);
    EXPECT_TRUE(trial.matchesReference());
  }
}

TEST_P(MaskMatrixTest, PartialTilesOfAlignedOrMisalignedRowsTakeWideLoads) {
  if (onGpu())
    GTEST_SKIP() << "it runs in the simulator";
  Trial trial({.parameters = "mask: bool[_, _]", .body = "keep mask[q.row + 1, k.pos]"},
              {.batch = 1, .qLength = 96, .kvLength = 256, .layout = Layout::Padded}, platform());
  for (const int64_t width : {256, 259}) {
    fill(trial.inputs.allocate("mask", DType::Bool, {200, width}),
         [](const Index &at) { return (at[0] + at[1]) % 2; });
    EXPECT_GT(count(trial, {"ld.global.nc.s64"}), 0);
    EXPECT_EQ(count(trial, {"ld.global.nc.u8"}), 0);
  }
}

TEST_P(MaskMatrixTest, MatchesTheReferenceForAnyViewAndOffset) {
  struct Case {
    const char *type;
    DType dtype;
    const char *test;
    int dim;
    const char *storage;
  };
  Random random(7);
  for (const Case &each :
       std::vector<Case>{{"bool", DType::Bool, "", 128, "dense"},
                         {"bool", DType::Bool, " or k.pos == q.pos", 64, "ragged"},
                         {"i64", DType::I64, " != 0", 64, "dense"}}) {
    const AttentionText text{
        .parameters = fmt::format("mask: {}[_, _, _, _], down: i32, right: i32", each.type),
        .body = fmt::format("keep mask[request, q.head, q.row + down, k.pos - right]{}", each.test),
        .qStorage = each.storage,
        .kvStorage = each.storage,
        .dim = each.dim};
    for (int round = 0; round < (each.dtype == DType::Bool ? 10 : 3); ++round) {
      SCOPED_TRACE(round);
      const int64_t rows = random.between(70, 200), keys = random.between(130, 420);
      Trial trial(text, {.batch = 2, .qLength = rows, .kvLength = keys}, platform());
      trial.inputs["down"] = random.pick<int64_t>({0, 0, 32, -5, -70});
      trial.inputs["right"] = random.pick<int64_t>({0, 0, -32, 3, -13, 140});
      const std::vector<int64_t> shape{random.pick({2, 2, 1}), random.pick({2, 2, 1}),
                                       rows + random.pick({0, 0, -40, 33}),
                                       keys + random.pick({0, 0, -70, 50})};
      const Layout layout = random.pick({Layout::Contiguous, Layout::Contiguous, Layout::HeadsFirst,
                                         Layout::Misaligned, Layout::Scattered});
      paint(trial.inputs.allocate("mask", each.dtype, shape, layout), random);
      Tensor &mask = viewOf(trial);
      for (int axis = 0; axis < mask.rank; ++axis) {
        if (random.chance(axis < 2 ? 0.4 : 0.1))
          mask.strides[axis] = 0;
        if (random.chance(0.1)) {
          mask.data = narrow(mask, axis, mask.shape[axis] - 1, 1).data;
          mask.strides[axis] *= -1;
        }
      }
      EXPECT_TRUE(trial.matchesReference());
    }
  }
}

TEST_P(MaskMatrixTest, TakesAnyNumberOfKeysInABlock) {
  Random random(3);
  const AttentionText text{.parameters = "mask: bool[q.len, k.len], live: bool[HQ, k.len]",
                           .body = "keep not mask[q.row, k.pos] and live[q.head, k.pos]"};
  for (const char *schedule : GetParam() == "sm_90a"
                                  ? std::vector{"rows=128 keys=176 pack=1", "keys=80 hopeful=0"}
                                  : std::vector{"rows=64 keys=128 pack=1"}) {
    const Trial trial({.text = text.str(), .schedule = schedule},
                      {.batch = 1, .qLength = 140, .kvLength = 403}, platform());
    paint(trial.inputs.tensor("mask"), random);
    fill(trial.inputs.tensor("live"), [](const Index &at) { return at[1] >= 190 * at[0]; });
    EXPECT_TRUE(trial.matchesReference());
  }
}

TEST_P(MaskMatrixTest, MayBeHugeOrEmptyAndHidesWhatUnseenKeysHold) {
  Trial trial({.parameters = "mask: bool[_, _, _, _]",
               .body = "keep mask[request, q.head, q.row, k.pos]",
               .dim = 128},
              {.batch = 1, .qLength = 100, .kvLength = 300}, platform());
  const auto isSeen = [](int64_t key) { return key % 7 != 3 && key < 200; };
  fill(trial.inputs.tensor("v"), [&](const Index &at) { return isSeen(at[1]) ? at[1] % 5 : NAN; });
  // The first repeats one row. The second, whose rows overlap, is too large for a summary.
  constexpr int64_t huge = 1 << 30, large = 1 << 11, period = 511;
  for (const auto &[shape, strides] : std::vector<std::pair<Index, Index>>{
           {{huge, huge, huge, 300}, {0, 0, 0, 1}},
           {{large, large, large, large}, {period, period, period, 1}},
           {{1, 2, 0, 300}, {0, 0, 0, 1}}}) {
    fill(trial.inputs.allocate("mask", DType::Bool, {1, 1, 1, 4 * large * period}),
         [&](const Index &at) { return isSeen(at[3] % period); });
    viewOf(trial).shape = shape;
    viewOf(trial).strides = strides;
    EXPECT_TRUE(trial.matchesReference());
  }
}

TEST_P(MaskMatrixTest, AssemblesWithNoSpillsOrWarnings) {
  const std::unique_ptr<Assembler> assembler =
      findAssembler(Settings::fromEnvironment(), GetParam());
  if (!assembler)
    GTEST_SKIP() << "neither ptxas nor nvJitLink is installed";
  for (const auto [dim, kvHeads] : {std::pair{64, 8}, {128, 2}}) {
    const AttentionText text{.parameters = "mask: bool[batch, HQ, q.len, k.len]",
                             .body = "keep mask[request, q.head, q.row, k.pos]",
                             .qHeads = 8,
                             .kvHeads = kvHeads,
                             .dim = dim};
    Variant variant = compile(*text.parse(), {.target = GetParam()});
    assembler->assemble(variant);
    const AssemblerReport report = parseAssemblerLog(variant.assemblerLog);
    EXPECT_EQ(report.warnings, std::vector<std::string>{});
    EXPECT_EQ(report.entries.size(), GetParam() == "sm_90a" ? 4 : 2);
    for (const EntryUsage &usage : report.entries)
      EXPECT_EQ(usage.spillStoreBytes, 0) << usage.entry << " at dim " << dim;
  }
}

TREADLE_ON_EACH_TARGET(MaskMatrixTest);

} // namespace
} // namespace treadle::test
