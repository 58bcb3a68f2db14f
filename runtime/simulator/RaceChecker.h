// Finds accesses to shared memory that no barrier or wait puts in order, whatever order they ran
// in.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace treadle::runtime::sim {

/// Something that acts in sequence: a warp, a warpgroup's wgmma queue, or an mbarrier's phases.
using Agent = uint8_t;
constexpr Agent firstWarpgroupAgent = 32;
constexpr Agent firstMbarrierAgent = 40;
/// The agents of a cluster's second block follow those of its first.
constexpr Agent agentsPerBlock = 128;

struct Moment {
  Agent agent = 0;
  uint32_t time = 0;
};

/// How far each agent is known to have come.
class VectorClock {
public:
  bool covers(Moment moment) const { return moment.time <= at(moment.agent); }
  uint32_t at(Agent agent) const { return agent < times_.size() ? times_[agent] : 0; }
  void advance(Moment moment);
  void join(const VectorClock &other);
  void meet(const VectorClock &other);

private:
  std::vector<uint32_t> times_;
};

/// What happens before some point of the program.
struct History {
  VectorClock seen;
  /// The part that also lies before a proxy fence, and so is visible to TMA and wgmma.
  VectorClock fenced;

  void join(const History &other);
  void meet(const History &other);
};

enum class AccessKind : uint8_t {
  Read,
  MatrixRead,
  Write,
  Atomic,
  CopyWrite,
  TensorWrite,
  TensorRead,
  Mbarrier
};

struct Access {
  AccessKind kind = AccessKind::Read;
  /// For the kinds of copy, `time` is the number that `beginCopy` gave.
  Moment moment;
  uint32_t line = 0;
  /// A write of the bytes that are there already. Warps may race to store one value.
  bool changesNothing = false;
};

struct Conflict {
  std::string message;
  uint32_t earlierLine = 0;
};

class RaceChecker {
public:
  void reset(uint32_t bytes);

  /// A copy is in flight, and conflicts with everything, until it is given a moment to end at.
  uint32_t beginCopy();
  void endCopy(uint32_t copy, Moment end) { copyEnds_[copy] = end; }

  std::optional<Conflict> record(uint32_t address, uint32_t bytes, const Access &access,
                                 const History &history);
  /// Returns an mbarrier's bytes to ordinary use.
  void forget(uint32_t address, uint32_t bytes);

private:
  static constexpr uint32_t cellBytes = 16;

  /// An access that later ones must be ordered after. Each cell has a list of them.
  struct Record {
    uint32_t next;
    uint32_t time;
    uint32_t line;
    uint16_t bytes;
    Agent agent;
    AccessKind kind;
  };

  Moment endOf(const Record &record) const;
  /// Returns the record that the access conflicts with, if there is one.
  const Record *recordInCell(uint32_t cell, uint16_t bytes, const Access &access,
                             const History &history);
  Conflict describe(uint32_t address, const Record &earlier, const Access &access,
                    const History &history) const;

  /// Lists are linked by index into `records_`, whose first element stands for none.
  std::vector<uint32_t> cells_;
  std::vector<Record> records_;
  uint32_t freeRecords_ = 0;
  std::vector<Moment> copyEnds_;
};

} // namespace treadle::runtime::sim
