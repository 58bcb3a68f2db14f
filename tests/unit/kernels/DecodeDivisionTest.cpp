// The ways in which decode divides its keys between blocks and teams, and merges their parts.
#include "tests/unit/kernels/Harness.h"

#include <fmt/format.h>

namespace treadle::test {
namespace {

constexpr int64_t keysPerStep = 64;

class DecodeDivisionTest : public OnEachTarget {
protected:
  void check(const AttentionText &text, const std::vector<int64_t> &kvLengths, int sms,
             const std::string &schedule) const {
    const Problem problem{.qLengths = std::vector<int64_t>(kvLengths.size(), 1),
                          .kvLengths = kvLengths};
    EXPECT_TRUE(Trial(Source{.text = text.str(), .schedule = schedule}, problem, platform(sms))
                    .matchesReference())
        << schedule;
  }
};

TEST_P(DecodeDivisionTest, GroupsOfEverySizeAreMerged) {
  // A request of n - 1 steps is split in n, or in n - 1 from 32 steps on. At this width a round
  // merges 17 splits and a group has 34, so 35 leave a group of one.
  const AttentionText text{.kvStorage = "paged", .qHeads = 5, .dim = 64};
  for (const int64_t steps : {1, 2, 3, 16, 17, 34, 35, 37})
    check(text, {steps * keysPerStep - 3}, 40, "decode.least_span=1");
}

TEST_P(DecodeDivisionTest, TeamsShareASpanOrTakeTheirOwn) {
  // Three blocks have one span for two heads if their teams share, and else three.
  for (const char *body : {"", "keep k.pos <= q.pos and k.pos % 256 < 100"}) {
    const AttentionText text{.body = body, .kvStorage = "paged", .qHeads = 8, .kvHeads = 2};
    for (const int sms : {1, 3, 6})
      for (const auto &lengths : {std::vector<int64_t>{700}, {0, 65, 450}, {300, 1, 0, 200, 640}})
        check(text, lengths, sms, "decode.teams=2");
  }
}

TEST_P(DecodeDivisionTest, EqualRequestsTakeWholeTiles) {
  const AttentionText text{.kvStorage = "paged", .qHeads = 2};
  for (const int teams : {1, 2})
    for (const size_t batch : {3, 6, 11})
      check(text, std::vector<int64_t>(batch, 4 * keysPerStep), 3,
            fmt::format("decode.teams={}", teams));
}

TEST_P(DecodeDivisionTest, TilesHaveWorkersOfTheirOwnUnlessOneIsFarLonger) {
  for (const int heads : {2, 24}) {
    const AttentionText text{.kvStorage = "paged", .qHeads = heads, .kvHeads = 2};
    for (const int64_t longest : {600, 3000})
      for (const int sms : {4, 13, 30})
        check(text, {130, 0, longest}, sms, "decode.heads_together=1 decode.least_span=2");
  }
}

TEST_P(DecodeDivisionTest, AWrongHintOfTheLongestQueryLosesNoTile) {
  const AttentionText text{
      .body = "keep k.pos <= q.pos", .qStorage = "ragged", .kvStorage = "paged", .qHeads = 8};
  for (const char *hint : {"-1", "1", "3", "7", "17"}) {
    const Problem problem{
        .qLengths = {7, 0, 1}, .kvLengths = {1100, 50, 70}, .values = {{"max_q_len", hint}}};
    EXPECT_TRUE(Trial(Source{.text = text.str()}, problem, platform(30)).matchesReference())
        << hint;
  }
}

TEST_P(DecodeDivisionTest, WorkersStartAnywhereInALargeBatch) {
  // Each lane adds up two requests, or three, and the last lanes have none.
  for (const int64_t batch : {33, 70}) {
    std::vector<int64_t> lengths(batch);
    for (int64_t request = 0; request < batch; ++request)
      lengths[request] = request % 9 == 4 ? 200 : request % 7;
    check({.kvStorage = "paged"}, lengths, 5, "");
  }
}

TREADLE_ON_EACH_TARGET(DecodeDivisionTest);

} // namespace
} // namespace treadle::test
