#include "runtime/device/Targets.h"

#include "runtime/Fail.h"
#include "runtime/support/Text.h"

#include <array>
#include <limits>

namespace treadle {
namespace {

struct Reach {
  std::string_view target;
  int namedFor;
  int oldest;
  int newest = std::numeric_limits<int>::max();
};

// Oldest first. The Blackwell targets are sm_89 PTX, with tiles sized for those GPUs.
constexpr std::array<Reach, 6> reaches{{{"sm_80", 80, 80},
                                        {"sm_86", 86, 86},
                                        {"sm_89", 89, 89},
                                        {"sm_90a", 90, 90, 90},
                                        {"sm_100", 100, 89},
                                        {"sm_120", 120, 89}}};

const Reach &reachOf(std::string_view target) {
  for (const Reach &reach : reaches)
    if (reach.target == target)
      return reach;
  std::vector<std::string_view> names;
  for (const Reach &reach : reaches)
    names.push_back(reach.target);
  fail(ErrorKind::Unsupported, "unknown target '{}'; the targets are {}", target,
       joined(names, ", "));
}

} // namespace

int capabilityOf(std::string_view target) { return reachOf(target).namedFor; }

bool runsOn(std::string_view target, int capability) {
  const Reach &reach = reachOf(target);
  return reach.oldest <= capability && capability <= reach.newest;
}

std::vector<std::string> targetsFor(int capability) {
  std::vector<std::string> targets;
  for (const Reach &reach : reaches)
    if (runsOn(reach.target, capability))
      targets.emplace(reach.namedFor <= capability ? targets.begin() : targets.end(), reach.target);
  return targets;
}

} // namespace treadle
