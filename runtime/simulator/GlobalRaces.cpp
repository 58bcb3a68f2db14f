#include "runtime/simulator/GlobalRaces.h"

#include <algorithm>

namespace treadle::runtime::sim {

std::optional<GlobalRaces::Conflict> GlobalRaces::access(uint32_t cluster, uint64_t address,
                                                         uint32_t bytes, AccessKind kind,
                                                         Moment moment, const VectorClock &seen) {
  Clock &clock = ofClusters_[cluster];
  const Stamp now{cluster, clock[cluster] + 1, moment};
  const auto isUnordered = [&](Stamp then) {
    return then.time != 0 && then.time > clock[then.cluster] &&
           (then.cluster != cluster || !seen.covers(then.ofWarp));
  };
  Byte *byte = nullptr;
  for (uint64_t at = address; at < address + bytes; ++at) {
    byte = byte && at % pageBytes != 0 ? byte + 1 : &pages_[at / pageBytes][at % pageBytes];
    for (size_t which = 0; which < kinds.size(); ++which) {
      std::array<Stamp, 2> &last = (*byte)[which];
      if (kinds[which] == kind)
        last = {now, last[last[0].cluster == cluster ? 1 : 0]};
      else if (const auto *then = std::ranges::find_if(last, isUnordered); then != last.end())
        return Conflict{kinds[which], then->cluster};
    }
  }
  return std::nullopt;
}

void GlobalRaces::synchronize(uint32_t cluster, uint64_t address) {
  Clock &own = ofClusters_[cluster], &shared = ofAddresses_[address];
  ++own[cluster];
  for (const auto [other, time] : shared)
    own[other] = std::max(own[other], time);
  shared = own;
}

} // namespace treadle::runtime::sim
