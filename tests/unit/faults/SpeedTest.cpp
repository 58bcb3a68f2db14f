#include "tests/unit/faults/Subject.h"
#include "tests/unit/support/AttentionText.h"

#include <gtest/gtest.h>

#include <ctime>

namespace treadle::test {
namespace {

/// The time includes reading the PTX, and every check. It is the processor's, so that a busy
/// machine does not fail the test.
TEST(Speed, TwoHeadsOf256By256By128) {
  constexpr double limitSeconds = 2;
  constexpr int runs = 5;
  const AttentionText text{
      .body = "score dot(q, k) / sqrt(D)", .qHeads = 2, .kvHeads = 2, .dim = 128};
  for (const char *target : {"sm_90a", "sm_80"}) {
    const Subject subject({text.str()}, {.batch = 1, .qLength = 256, .kvLength = 256}, target);
    const VerifyReport report = subject.judge(subject.run());
    ASSERT_TRUE(report.passed()) << report.summary();

    const std::clock_t start = std::clock();
    for (int seed = 0; seed < runs; ++seed)
      subject.run({}, seed);
    const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC / runs;
    fmt::print("{}: {:.0f} ms a call\n", target, 1000 * seconds);
    EXPECT_LE(seconds, limitSeconds) << target;
  }
}

} // namespace
} // namespace treadle::test
