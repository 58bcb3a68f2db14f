// What the templates that are built on Pipeline have in common.
#include "templates/attention/parts/pipeline/Pipeline.h"
#include "templates/attention/parts/survey/MaskSurvey.h"

namespace treadle::templates {

bool checkPipeline(const AttentionProblem &problem, const HopperSchedule &s, Rules &rules) {
  if (!s.checkTiling(rules, mostSlack(problem)))
    return false;
  rules.require(s.splitBlocks <= 1024, "split_blocks must be at most 1024");
  rules.requireSharedBytes(Pipeline::sharedBytes(problem, s), problem.target);
  return rules.require(!loadsByTma(problem) || s.keys / boxRows(problem, s) <= tile::warpSize,
                       "a step must take at most 32 pages");
}

Description describePipeline(const AttentionProblem &problem, const HopperSchedule &s) {
  Description description{TileGrid(problem, s.rows, s).tokens, s.keys};
  if (!loadsByTma(problem) && !problem.listsKeys() && !widensAsItLoads(problem))
    description.notes.emplace_back(
        "K and V are loaded row by row, because the page size is not a multiple of 8.");
  return description;
}

TableRanges emitMaskLaunches(const AttentionProblem &problem, Plan &plan) {
  TableRanges tables(plan, problem.op, problem.mostPairs());
  emitMaskSurvey(plan, problem, tables);
  return tables;
}

void emitPipeline(const AttentionProblem &problem, const HopperSchedule &s, Plan &plan,
                  const TableRanges &tables, std::vector<Role> roles,
                  llvm::function_ref<void(const Pipeline &, std::vector<Role> &)> addConsumers,
                  const QuantizedCopies *copies) {
  const Formula workers = Formula::smsLess(s.freeSms);
  Formula blocks = min(workers, PrefillTiles::mostTiles(problem, s.rows, s));
  std::optional<KeySplits> splits;
  if (s.splitBlocks != 0) {
    splits.emplace(plan, problem, s, s, workers, s.splitBlocks);
    blocks = select(splits->isPlanned, workers, blocks);
    if (copies)
      splits->standsDown = [&](KernelBuilder &b) { return copies->areMade(b); };
    emitPlan(*splits);
  }
  KernelBuilder b(plan,
                  problem.op.getName().str() +
                      (Operands(problem).quantizesQueries ? "_prefill_quantized" : "_prefill"),
                  threadsOf(roles), 1, blocks);
  // The next launch would start early too, on the SMs that are to stay free.
  b.kernel().setStartsEarly(s.freeSms == 0);
  const Pipeline pipeline(b, problem, s, {splits ? &*splits : nullptr, copies});
  b.syncBlock();

  roles.front().body = [&](Val warp) {
    std::vector<std::function<void()>> producers{[&] { emitScheduler(pipeline, tables); }};
    if (widensAsItLoads(problem))
      return runOnePerWarp(b, warp, producers);
    if (pipeline.holdsValuesInKeys() && !loadsByTma(problem)) {
      // Two warps share the rows.
      return b.when(
          inRange(warp - 1, 2), [&] { emitLoader(pipeline, pipeline.k, {warp - 1, 2}); },
          [&] { runOnePerWarp(b, warp, producers); });
    }
    const bool transposes = pipeline.operands.weighsBytes();
    if (transposes)
      producers.emplace_back([&] { emitLoaderOfBoth(pipeline); });
    else
      producers.emplace_back([&] { emitLoader(pipeline, pipeline.k); });
    if (!transposes && !pipeline.holdsValuesInKeys())
      producers.emplace_back([&] { emitLoader(pipeline, pipeline.v); });
    if (pipeline.hasTableWarp())
      producers.emplace_back([&] { emitTableLoader(pipeline); });
    const auto others = static_cast<int>(producers.size());
    b.when(
        transposes ? warp >= others : b.boolean(false),
        [&] { emitConverter(pipeline, pipeline.v, warp - others); },
        [&] { runOnePerWarp(b, warp, producers); });
  };
  addConsumers(pipeline, roles);
  runRoles(b, roles);
  if (splits)
    emitMerge(*splits);
}

} // namespace treadle::templates
