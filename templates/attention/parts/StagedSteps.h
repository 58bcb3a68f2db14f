// The step of each key of K and of V, read by one warp for the whole block. As in SharedSteps.h,
// K's multiply the dot products and V's the weights.
#pragma once

#include "templates/attention/parts/Requests.h"

namespace treadle::templates {

/// It has the slots of StagedTables. Wide heads, and steps for groups of channels, are not its job.
class StagedSteps {
public:
  StagedSteps(KernelBuilder &b, const AttentionProblem &problem, int keys);

  bool empty() const { return ofKeys_.isAbsent() && ofValues_.isAbsent(); }
  /// Done by one warp. Keys past the request's end get 0.
  void fill(const Request &request, Val head, Val firstKey, Val slot) const;
  /// Each takes a fragment, and gives it back if that tensor has no steps.
  Val scaleDots(Val dots, Val slot) const;
  Val scaleWeights(Val weights, Val slot) const;

private:
  Val load(Val buffer, Val slot) const;

  KernelBuilder &b_;
  const AttentionProblem &problem_;
  int keys_;
  Val ofKeys_, ofValues_;
};

} // namespace treadle::templates
