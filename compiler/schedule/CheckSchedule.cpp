// Users and tuning records may name any schedule, so each is checked before a template sees it.
#include "compiler/schedule/ChooseSchedule.h"
#include "templates/attention/Templates.h"

#include <fmt/format.h>

namespace treadle {
namespace {

class Checker {
public:
  Checker(const AttentionProblem &problem, const Target &target)
      : problem_(problem), target_(target) {}

  void check(const HopperSchedule &s) {
    require(s.rows == 128 || s.rows == 192, "rows must be 128 or 192");
    require(s.rows == 128 || !problem_.hasNarrowCache(), "rows must be 128 if K or V has 8 bits");
    require(s.queryBuffers == 1 || s.queryBuffers == 2, "q_buffers must be 1 or 2");
    checkOrder(s, s.rows);
    checkTiling(s);
    require(s.cluster == 1 || s.cluster == 2, "cluster must be 1 or 2");
    require(s.cluster == 1 || loadsByTma(problem_),
            "cluster must be 1 unless the page size is a multiple of 8");
    if (!fault.empty())
      return;
    require(!loadsByTma(problem_) || s.keys / boxRows(problem_, s) <= tile::warpSize,
            "a step must take at most 32 pages");
    const int room = s.consumers() == 3 ? 136 : problem_.hasNarrowCache() ? 184 : 208;
    require(tileRegisters(problem_, s) <= room, "the tiles do not fit in registers");
  }

  void check(const PortableSchedule &s) {
    checkOrder(s, s.rows);
    checkWarps(s, 1);
  }

  void check(const DecodeSchedule &s) {
    require(s.headsTogether >= 1 && problem_.k.heads % s.headsTogether == 0,
            "heads_together must divide the KV heads");
    require(s.leastSpan >= 1, "least_span must be positive");
    require(s.teams == 1 || s.teams == 2, "teams must be 1 or 2");
    checkWarps(s, s.teams);
  }

  std::string fault;

private:
  void require(bool holds, const std::string &message) {
    if (!holds && fault.empty())
      fault = message;
  }

  template <typename Schedule>
  void checkTiling(const Schedule &s) {
    require(s.keys >= 16 && s.keys <= 256 && s.keys % 16 == 0,
            "keys must be a multiple of 16, up to 256");
    require(s.stages >= 2 && s.stages <= 8, "stages must be from 2 to 8");
    require(s.slack <= 8, "slack must be at most 8");
    if (!fault.empty())
      return;
    const int bytes = sharedBytes(problem_, s);
    require(bytes <= target_.sharedBytesPerBlock,
            fmt::format("it needs {} bytes of shared memory, and {} has {}", bytes, target_.name,
                        target_.sharedBytesPerBlock));
  }

  void checkOrder(const TileOrder &order, int rows) {
    require(order.pack >= 1 && problem_.groupSize() % order.pack == 0 && rows % order.pack == 0,
            "pack must divide the rows, and the query heads of a KV head");
    require(order.cacheMegabytes <= 1024, "cache_mb must be at most 1024");
  }

  template <typename Schedule>
  void checkWarps(const Schedule &s, int teams) {
    const auto isCount = [](int warps) { return warps <= 8 && llvm::isPowerOf2_32(warps); };
    require(isCount(s.rowWarps) && isCount(s.keyWarps) && isCount(s.valueWarps) &&
                isCount(s.warps()),
            "warps must be powers of two, and at most 8 in all");
    require(s.rows == 16 * s.rowWarps || s.rows == 32 * s.rowWarps,
            "each row warp must have 16 or 32 rows");
    require(s.blocksPerSm >= 1 && s.blocksPerSm <= 4, "blocks_per_sm must be from 1 to 4");
    checkTiling(s);
    if (!fault.empty())
      return;
    require(s.keys % (16 * s.keyWarps) == 0, "each key warp must have a multiple of 16 keys");
    require(s.keys % (4 * s.warps()) == 0, "each warp must copy a multiple of 4 keys");
    const int live =
        s.rows / s.rowWarps * (s.keys / s.keyWarps + channelsPerWarp(problem_, s)) / tile::warpSize;
    require(live + 48 <= std::min(255, 2048 / (s.warps() * teams * s.blocksPerSm)),
            "the tiles do not fit in registers");
  }

  const AttentionProblem &problem_;
  const Target &target_;
};

} // namespace

std::string faultOf(const AttentionSchedule &schedule, const AttentionProblem &problem,
                    const Target &target) {
  Checker checker(problem, target);
  if (schedule.hopper)
    checker.check(*schedule.hopper);
  if (schedule.portable)
    checker.check(*schedule.portable);
  if (schedule.decode)
    checker.check(*schedule.decode);
  return checker.fault;
}

} // namespace treadle
