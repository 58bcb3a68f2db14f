#include "templates/attention/parts/StagedSteps.h"

#include "templates/attention/parts/StagedTables.h"
#include "templates/attention/parts/UnseenKeys.h"

namespace treadle::templates {

StagedSteps::StagedSteps(KernelBuilder &b, const AttentionProblem &problem, int keys)
    : b_(b), problem_(problem), keys_(keys) {
  const auto alloc = [&](const CacheTensors &cache) {
    return cache.steps && !problem.isWide()
               ? b.alloc(b.f32Type(), StagedTables::slots, roundUp(keys, tile::warpSize))
               : Val();
  };
  ofKeys_ = alloc(problem.kCache);
  ofValues_ = alloc(problem.vCache);
}

void StagedSteps::fill(const Request &request, Val head, Val firstKey, Val slot) const {
  if (empty())
    return;
  const Val key = b_.columnIndices(firstKey, roundUp(keys_, tile::warpSize), columnPerLane);
  const Val outer = PageLookup(b_, problem_, request.index, key).outer();
  const Val row = rowOfKey(problem_, request.kvStart, key);
  // All reads come before the first store, so that their latencies overlap.
  std::vector<std::pair<Val, Val>> stores;
  for (const auto &[cache, buffer] :
       {std::pair{&problem_.kCache, ofKeys_}, {&problem_.vCache, ofValues_}})
    if (!buffer.isAbsent())
      stores.emplace_back(b_.read(cache->stepAddress(b_, outer, row, head, b_.i32(0)),
                                  key < request.kvLen, b_.f32Type(), b_.f32Type()),
                          buffer);
  for (const auto &[steps, buffer] : stores)
    b_.store(steps, b_.viewRows(buffer, slot, 1));
}

Val StagedSteps::load(Val buffer, Val slot) const {
  return b_.load(b_.viewColumns(b_.viewRows(buffer, slot, 1), 0, keys_), fragment);
}

Val StagedSteps::scaleDots(Val dots, Val slot) const {
  return ofKeys_.isAbsent() ? dots : dots * load(ofKeys_, slot);
}

Val StagedSteps::scaleWeights(Val weights, Val slot) const {
  return ofValues_.isAbsent() ? weights : timesSteps(b_, problem_, weights, load(ofValues_, slot));
}

} // namespace treadle::templates
