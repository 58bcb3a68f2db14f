// The steps of K and V, which go to shared memory with each block of keys. K's multiply the dot
// products and V's the weights, so that no element is touched.
#pragma once

#include "templates/attention/parts/QueryTile.h"
#include "templates/attention/parts/Tiling.h"
#include "templates/kit/Team.h"

namespace treadle::templates {

/// Holds those of the tensors that are multiplied as they are stored. Each key warp has its own.
class SharedSteps {
public:
  SharedSteps(KernelBuilder &b, const Team &team, const AttentionProblem &problem,
              const WarpTiling &schedule);

  bool ofKeys() const { return keyGroups_ > 0; }
  bool ofValues() const { return problem_.valuesInKeys() ? ofKeys() : valueGroups_ > 0; }
  bool empty() const { return !ofKeys() && !ofValues(); }

  /// Starts the copies. The other arguments have a column for each lane, and are of the keys of
  /// `keyWarp`. The step of a key that is not `valid` becomes 0.
  void copy(Val outer, Val row, Val head, Val valid, Val slot, Val keyWarp) const;
  /// As a row of a fragment.
  Val ofKeys(Val group, Val slot, Val keyWarp) const;
  Val ofValues(Val group, Val slot, Val keyWarp) const;

private:
  /// V's groups follow K's.
  Val rowOf(Val group, Val slot, Val keyWarp) const;

  KernelBuilder &b_;
  const AttentionProblem &problem_;
  int keyGroups_, valueGroups_, keyWarps_;
  Val buffer_;
};

} // namespace treadle::templates
