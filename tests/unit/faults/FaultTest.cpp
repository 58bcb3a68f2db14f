// Breaks the PTX of real kernels in the ways that a template could be wrong. Each fault must be
// found under every seed tried, with a message that says what it is.
#include "tests/unit/faults/Subject.h"
#include "tests/unit/support/AttentionText.h"
#include "treadle/error.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Regex.h"

#include <gtest/gtest.h>

namespace treadle::test {
namespace {

constexpr uint64_t seeds = 3;

enum class Template : uint8_t { Hopper, Portable, Decode };

/// Long enough to go round every ring, and for the one block to take several tiles.
const Subject &subjectFor(Template kind) {
  const SpecSource source{
      AttentionText{.body = "keep k.pos <= q.pos\n score dot(q, k) / sqrt(D)", .dim = 128}.str()};
  const Problem prefill{.batch = 1, .qLength = 130, .kvLength = 400};
  static const std::array subjects{
      Subject(source, prefill, "sm_90a"), Subject(source, prefill, "sm_80"),
      Subject(source, {.batch = 2, .qLength = 1, .kvLength = 700}, "sm_90a")};
  return subjects.at(static_cast<size_t>(kind));
}

using Lines = std::vector<std::string>;

Subject::Edit editLines(std::function<void(Lines &)> change) {
  return [change = std::move(change)](Variant &variant) {
    const auto split = llvm::split(variant.ptx, '\n');
    Lines lines(split.begin(), split.end());
    change(lines);
    std::string changed = llvm::join(lines, "\n");
    EXPECT_TRUE(changed != variant.ptx) << "the fault has no place in this PTX";
    variant.ptx = std::move(changed);
  };
}

Subject::Edit replace(const char *pattern, const char *replacement) {
  return editLines([=](Lines &lines) {
    const llvm::Regex regex(pattern);
    for (std::string &line : lines)
      line = regex.sub(replacement, line);
  });
}

Subject::Edit drop(const char *pattern) { return replace(pattern, ""); }

/// Moves each line that holds `first` to below the next line that holds `second`.
Subject::Edit delay(const char *first, const char *second) {
  return editLines([=](Lines &lines) {
    auto from = lines.end();
    for (auto line = lines.begin(); line != lines.end(); ++line) {
      if (llvm::StringRef(*line).contains(first)) {
        from = line;
      } else if (from != lines.end() && llvm::StringRef(*line).contains(second)) {
        std::rotate(from, from + 1, line + 1);
        from = lines.end();
      }
    }
  });
}

Launch &mainLaunch(Variant &variant) {
  return *std::ranges::max_element(variant.plan.launches, {}, &Launch::sharedBytes);
}

void shrinkSharedMemory(Variant &variant) { mainLaunch(variant).sharedBytes -= 1024; }

/// A base address that lies before K.
void startKeysEarly(Variant &variant) {
  for (LaunchArgument &argument : mainLaunch(variant).arguments)
    if (argument.tensorMap.address == "k.address")
      argument.tensorMap.address += " - 16";
}

struct Fault {
  const char *name;
  Template kind;
  Subject::Edit edit;
  /// A regular expression for the error, or for the report if the kernel runs to its end.
  const char *message;
};

constexpr const char *wrongResult = "^wrong result";
constexpr const char *overrunStore = R"((st\.global[^[]*\[%rd[0-9]+)[^]]*)";

std::vector<Fault> faults() {
  using enum Template;
  return {
      {"HopperWithoutMbarrierWaits", Hopper,
       replace(R"(mbarrier\.try_wait[^ ]* ([^,]*),[^;]*)", R"(setp.eq.s32 \1, 0, 0)"),
       "shared-memory race|more arrivals than its count|out-of-bounds"},
      {"HopperWithoutWgmmaWaits", Hopper, drop(R"(wgmma\.wait_group[^;]*;)"),
       "a wgmma.wait_group is missing.*after PTX line [0-9]+: wgmma.mma_async"},
      {"HopperWaitsForOneGroupTooFew", Hopper,
       replace(R"((wgmma\.wait_group[^;]*) 1;)", R"(\1 2;)"), "a wgmma.wait_group is missing"},
      {"HopperWithoutWgmmaFences", Hopper, drop(R"(wgmma\.fence[^;]*;)"), "no wgmma.fence"},
      {"HopperWithoutProxyFences", Hopper, drop(R"(fence\.(proxy|mbarrier_init)[^;]*;)"),
       "missing proxy fence.*cp.async.bulk.tensor"},
      {"HopperReleasesSlotsEarly", Hopper, delay("wgmma.wait_group", "mbarrier.arrive"),
       "shared-memory race: this TMA write .* after the wgmma read"},
      {"HopperNeverReleasesSlots", Hopper, drop(R"(@%p[0-9]+ mbarrier\.arrive\.shared[^;]*;)"),
       "deadlock.*wait for a phase of parity [01] of mbarrier"},
      {"HopperFlipsParities", Hopper,
       replace(R"((mbarrier\.try_wait[^;]*), ([^,;]*);)",
               R"({ .reg .b32 flipped; xor.b32 flipped, \2, 1; \1, flipped; })"),
       "deadlock|shared-memory race|possible hang|out-of-bounds"},
      {"HopperExpectsTooManyBytes", Hopper, replace("(expect_tx[^;]*);", R"(\1+16;)"),
       "deadlock.*lacks 0 arrivals and 16 bytes"},
      {"HopperNeverPassesItsTurn", Hopper, drop(R"(bar\.arrive[^;]*;)"),
       "deadlock.*wait for barrier"},
      {"HopperDescribesTheWrongSwizzle", Hopper,
       replace(R"(1073741888(; mov\.b64 a))", R"(0x80000040\1)"), wrongResult},
      {"HopperMapsKeysFromOutside", Hopper, startKeysEarly, "out-of-bounds global read of 1 bytes"},
      {"HopperOverrunsSharedMemory", Hopper, shrinkSharedMemory, "out-of-bounds shared access"},
      {"HopperOverrunsItsOutput", Hopper, replace(overrunStore, R"(\1+64)"),
       "out-of-bounds global write .* of (out|lse)"},

      {"PortableWithoutCopyWaits", Portable, drop(R"(cp\.async\.wait_group[^;]*;)"),
       "shared-memory race.*still in flight.*ldmatrix.*parts/WarpAttention.cpp:[0-9]+"},
      {"PortableWithoutBarriers", Portable, drop(R"(bar\.sync[^;]*;)"), "shared-memory race"},
      {"PortableWaitsAfterItsBarrier", Portable, delay("cp.async.wait_group", "bar.sync"),
       "shared-memory race.*cp.async write"},
      {"PortableReadsTheWrongSwizzle", Portable,
       replace(R"((ldmatrix.*\[)(%r[0-9]+)(.*;))",
               R"({ .reg .b32 wrong; xor.b32 wrong, \2, 16; \1wrong\3 })"),
       wrongResult},
      {"PortableCopiesPastTheEnd", Portable, replace(R"((cp\.async\.cg.*, 16), [^;]*;)", R"(\1;)"),
       "out-of-bounds global read|^wrong result"},
      {"PortableOverrunsSharedMemory", Portable, shrinkSharedMemory, "out-of-bounds shared access"},

      {"DecodeWaitsForOneGroupTooFew", Decode,
       replace(R"((cp\.async\.wait_group[^;]*);)", R"(\1+1;)"), "still in flight"},
      {"DecodeWithoutBarriers", Decode, drop(R"(bar\.sync[^;]*;)"), "shared-memory race"},
      {"DecodeOverrunsItsOutput", Decode, replace(overrunStore, R"(\1+64)"),
       "out-of-bounds global write"},
  };
}

std::string outcomeOf(const Subject &subject, const Subject::Edit &edit, uint64_t seed) {
  try {
    const VerifyReport report = subject.judge(subject.run(edit, seed));
    return (report.passed() ? "right result: " : "wrong result: ") + report.summary();
  } catch (const Error &error) {
    EXPECT_EQ(error.kind(), ErrorKind::Device) << error.message();
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "PTX line", error.message());
    return error.message();
  }
}

TEST(Faults, TheKernelsAreRightAsGenerated) {
  for (const Template kind : {Template::Hopper, Template::Portable, Template::Decode})
    for (uint64_t seed = 0; seed < seeds; ++seed)
      EXPECT_PRED_FORMAT2(testing::IsSubstring, "right result",
                          outcomeOf(subjectFor(kind), {}, seed));
}

class Injected : public testing::TestWithParam<size_t> {};

TEST_P(Injected, IsFound) {
  const Fault fault = faults()[GetParam()];
  for (uint64_t seed = 0; seed < seeds; ++seed) {
    const std::string outcome = outcomeOf(subjectFor(fault.kind), fault.edit, seed);
    EXPECT_TRUE(llvm::Regex(fault.message).match(outcome)) << "seed " << seed << ": " << outcome;
  }
}

INSTANTIATE_TEST_SUITE_P(Faults, Injected, testing::Range(size_t{0}, faults().size()),
                         [](const auto &info) { return faults()[info.param].name; });

} // namespace
} // namespace treadle::test
