// Finds races in global memory within one launch. Between clusters, only an atomic operation that
// acquires and releases gives an order. Between a cluster's warps, their barriers do too.
#pragma once

#include "runtime/simulator/RaceChecker.h"

#include <array>
#include <map>
#include <optional>
#include <unordered_map>

namespace treadle::runtime::sim {

class GlobalRaces {
public:
  struct Conflict {
    AccessKind kind;
    uint32_t cluster;
  };

  /// Notes an access, and gives an earlier one that it races with. Stores do not race with stores,
  /// because two tokens may well be given one slot of a cache. The warp is at `moment`, and has
  /// `seen` the others come so far.
  std::optional<Conflict> access(uint32_t cluster, uint64_t address, uint32_t bytes,
                                 AccessKind kind, Moment moment, const VectorClock &seen);
  void synchronize(uint32_t cluster, uint64_t address);

private:
  static constexpr uint64_t pageBytes = 256;
  static constexpr std::array kinds{AccessKind::Read, AccessKind::Write, AccessKind::Atomic};

  /// A time counts a cluster's releases, from 1.
  struct Stamp {
    uint32_t cluster = 0, time = 0;
    Moment ofWarp;
  };
  /// For each cluster, the latest of its times that is known to have passed.
  using Clock = std::map<uint32_t, uint32_t>;
  /// For each kind, the last access, and the last by another cluster.
  using Byte = std::array<std::array<Stamp, 2>, kinds.size()>;

  std::unordered_map<uint64_t, std::array<Byte, pageBytes>> pages_;
  std::unordered_map<uint32_t, Clock> ofClusters_;
  std::unordered_map<uint64_t, Clock> ofAddresses_;
};

} // namespace treadle::runtime::sim
