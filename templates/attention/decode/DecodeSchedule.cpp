#include "templates/attention/decode/Decode.h"

#include <fmt/format.h>

namespace treadle::templates {
namespace {

int sharedBytes(const AttentionProblem &problem, const DecodeSchedule &s) {
  return s.teams * teamSharedBytes(problem, s);
}

} // namespace

bool Decode::applies(const Problem &problem) {
  return !problem.hasPrefill() || problem.leavesDecodes() || problem.leavesSmallCalls();
}

DecodeSchedule Decode::choose(const Problem &problem) {
  constexpr int shortTokens = 16;
  const bool hasFewRows =
      problem.hasOneTileOfQueries || problem.hasPrefill() || problem.listsKeys();
  const int tokens = hasFewRows ? problem.tokensInOneTile() : shortTokens;
  DecodeSchedule s;
  const int rows = tokens * problem.groupSize();
  s.rowWarps = rows <= 16 ? 1 : rows <= 32 ? 2 : 4;
  s.valueWarps = problem.v.dim > Problem::widestPrefillHead ? 2 : 1;
  // Every key warp reads all of Q and has a share to merge. Hopper's wide heads are faster with
  // fewer.
  s.keyWarps = 4 / std::max(s.rowWarps, problem.target.isHopper ? s.valueWarps : 1);
  s.keys = 64;
  // With few bytes in a key, and steps to fetch for it, the fixed costs of a block would show.
  constexpr int fewBytes = 264;
  if (!problem.hasPlainCache() && !problem.computesK && !problem.computesV &&
      problem.bytesPerKey() <= fewBytes && s.keyWarps == 4) {
    s.keys = 128;
    s.leastSpan = 2;
  }
  // The sums of a wide V leave no registers for the steps of more than 16 keys.
  if (s.valueWarps > 1 && problem.kCache.steps) {
    s.keyWarps = std::min(s.keyWarps, 2);
    s.keys = 32;
  }
  // More than 32 KiB in flight from each of an SM's two teams makes DRAM slower.
  constexpr int bytesInFlight = 32 << 10;
  s.stages = s.keys * problem.bytesPerKey() < bytesInFlight ? 3 : 2;
  for (s.headsTogether = 8; problem.k.heads % s.headsTogether != 0;)
    --s.headsTogether;

  const auto fits = [&] {
    s.rows = 16 * s.rowWarps;
    return sharedBytes(problem, s) <= problem.target.sharedBytesPerBlock;
  };
  if (!fits())
    s.stages = 2;
  while (!fits()) {
    if (s.keys > 32 || s.rowWarps == 1)
      s.keys /= 2;
    else
      s.rowWarps /= 2;
    s.keyWarps = std::min(s.keyWarps, s.keys / 16);
  }
  s.teams = 2;
  if (s.warps() > 4 || !fits())
    s.teams = 1;
  // Half of the teams keep up with DRAM if they have no conversions to make.
  if (s.teams == 2 && s.rowWarps == 1 && problem.k.elementBytes() == 2 && s.stages == 2)
    s.leastBusy = 45;
  return s;
}

void Decode::check(const Problem &problem, const Schedule &s, Rules &rules) {
  rules.require(s.headsTogether >= 1 && problem.k.heads % s.headsTogether == 0,
                "heads_together must divide the KV heads");
  rules.require(s.leastSpan >= 1, "least_span must be positive");
  rules.require(s.teams == 1 || s.teams == 2, "teams must be 1 or 2");
  if (s.checkWarps(problem, s.teams, rules))
    rules.requireSharedBytes(sharedBytes(problem, s), problem.target);
}

Axes Decode::candidates(const Problem & /*problem*/, const Schedule & /*s*/) {
  return {{"decode.keys=64", "decode.keys=128"},
          {"decode.stages=2", "decode.stages=3", "decode.stages=4"},
          {"decode.teams=1", "decode.teams=2", "decode.teams=1 decode.blocks_per_sm=3"},
          {"decode.least_span=2", "decode.least_span=8"}};
}

Description Decode::describe(const Problem &problem, const Schedule &s) {
  Description description{ceilDiv(s.rows, s.rowsOfToken(problem)), s.keys, problem.notes()};
  if (problem.listsKeys())
    description.notes.push_back(
        fmt::format("Each token visits its own list of keys, so it fills {} of a tile's {} rows.",
                    std::min(problem.groupSize(), s.rows), s.rows));
  if (problem.hasLongQueries && problem.isWide() && !problem.hasPrefill())
    description.notes.push_back(
        fmt::format("Long queries take the decode template. There is a quicker one for head dims "
                    "above {}, but {}.",
                    Problem::widestPrefillHead, problem.obstacleToWideTemplate()));
  return description;
}

} // namespace treadle::templates
