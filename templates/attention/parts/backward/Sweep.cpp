#include "templates/attention/parts/backward/Sweep.h"

#include "dialect/attn/Gradients.h"
#include "templates/regions/Expression.h"

#include "mlir/IR/Matchers.h"

namespace treadle::templates {

BackwardProblem::BackwardProblem(const Job &job)
    : AttentionProblem(job), deterministic(job.deterministic), keysMayOverlap(job.keysMayOverlap) {}

bool BackwardProblem::wants(llvm::StringRef tensor) const {
  return llvm::is_contained(attn::gradientsOf(op), tensor);
}

bool BackwardProblem::outerFactorVariesByQuery() const {
  return attn::variesBy(op.getDScore().front().getTerminator()->getOperand(1), attn::ByQuery);
}

int BackwardProblem::mostColumnsOfScore() const {
  constexpr int mostSteps = 128 * 100;
  const int steps = stepsByKey(op.getDScore()) + stepsByKey(op.getDWeights());
  return std::max(mostSteps / std::max(steps, 1) / 16 * 16, 16);
}

int BackwardProblem::fusedColumns() const {
  if (mostColumnsOfScore() < 2 * pieceOfDQ)
    return 0;
  // With a sink, only a sweep of the queries can tell which of them see no key.
  if (deterministic || !needsDQ() || !needsDK() || !op.getSink().empty() ||
      differentiatesWeights() || q.dim > 2 * pieceOfDQ)
    return 0;
  return q.dim > pieceOfDQ ? pieceOfDQ : 2 * pieceOfDQ;
}

Sweep BackwardSchedule::fuse(const BackwardProblem &problem) {
  fuseDQ = true;
  dkRows = 2 * pieceOfDQ;
  dkColumns = problem.fusedColumns();
  dvColumns = 0;
  // The f32 sums of dQ must stay in L2 too.
  cacheMegabytes = std::min(cacheMegabytes, 4);
  return sweeps(problem).back();
}

bool BackwardSchedule::fusesDQ(const BackwardProblem &problem) const {
  return fuseDQ && dkRows == 2 * pieceOfDQ && dkColumns == problem.fusedColumns();
}

std::vector<std::string> BackwardProblem::notes() const {
  std::vector<std::string> notes;
  if (!aligned)
    notes.emplace_back("Rows are not contiguous, or do not start and end on 16-byte boundaries, so "
                       "the tensors are copied first.");
  if (!op.getOutput().empty())
    notes.emplace_back("The sums before the output clause are computed again.");
  if (keysMayOverlap)
    notes.emplace_back("Requests may share keys, so their gradients are added atomically.");
  return notes;
}

SweepTiling BackwardSchedule::tilingOf(const Sweep &sweep) const {
  if (sweep.side == Side::Queries)
    return {dqRows, dqColumns, dqStages, dqBuffers};
  return {dkRows, dvColumns != 0 && !sweep.needsDP() ? dvColumns : dkColumns, dkStages, dkBuffers};
}

std::vector<Sweep> BackwardSchedule::sweeps(const BackwardProblem &problem) const {
  std::vector<Sweep> sweeps;
  if (!problem.op.getOutput().empty())
    sweeps.push_back({.name = "sums", .side = Side::Queries, .sumsWeights = true});
  const bool fuses = fusesDQ(problem), sumsDQ = problem.needsDQ() && !fuses;
  sweeps.push_back(
      {.name = sumsDQ ? "dq" : "rows", .side = Side::Queries, .sumsDots = sumsDQ, .isRare = fuses});

  Sweep keys{.name = "dk",
             .side = Side::Keys,
             .sumsDots = problem.needsDK(),
             .sumsTables = !problem.op.getDScore().getOps<attn::AccumulateOp>().empty() ||
                           !problem.op.getDWeights().getOps<attn::AccumulateOp>().empty(),
             .addsToQueries = fuses};
  const bool needsDV = problem.needsDV();
  if (needsDV && dvColumns == 0 && keys.needsDP()) {
    keys.name = "dkv";
    keys.sumsWeights = true;
  } else if (needsDV) {
    sweeps.push_back({.name = "dv", .side = Side::Keys, .sumsWeights = true});
  }
  if (keys.needsDP())
    sweeps.push_back(keys);
  return sweeps;
}

void BackwardSchedule::chooseColumns(
    const BackwardProblem &problem, int mostColumns,
    llvm::function_ref<bool(const Sweep &, const SweepTiling &)> fits) {
  // With no mask all tiles are equally long, so there is nothing to gain from mixing heads.
  cacheMegabytes = problem.op.getKeep().empty() ? 0 : 16;
  const auto narrow = [&] {
    for (const Sweep &sweep : sweeps(problem)) {
      int &columns = sweep.side == Side::Queries          ? dqColumns
                     : dvColumns != 0 && !sweep.needsDP() ? dvColumns
                                                          : dkColumns;
      while (columns > 16 && !fits(sweep, tilingOf(sweep)))
        columns -= 16;
    }
  };
  mostColumns = std::min(mostColumns, problem.mostColumnsOfScore());
  dqColumns = dkColumns = mostColumns;
  narrow();
  // Narrow blocks waste more than computing S a third time does.
  if (dkColumns <= mostColumns / 4) {
    dkColumns = dvColumns = mostColumns;
    narrow();
  }
}

bool BackwardSchedule::checkColumns(Rules &rules) const {
  rules.require(cacheMegabytes <= 1024, "cache_mb must be at most 1024");
  const auto isWidth = [](int columns) { return columns % 16 == 0 && columns <= 256; };
  return rules.require(dqColumns > 0 && dkColumns > 0 && isWidth(dqColumns) && isWidth(dkColumns) &&
                           isWidth(dvColumns),
                       "columns must be a multiple of 16, up to 256");
}

int registersOf(const BackwardProblem &problem, const Sweep &sweep, int columns) {
  constexpr int others = 36;
  const int channels = (sweep.sumsDots ? problem.q.paddedDim() : 0) +
                       (sweep.sumsWeights ? problem.v.paddedDim() : 0);
  // In quarters of a register for each column. A tile of f32 takes two.
  int step = sweep.needsDP() ? 4 : 3;
  mlir::Block &derivative = problem.op.getDScore().front();
  if (!matchPattern(derivative.getTerminator()->getOperand(0), mlir::m_OneFloat()))
    step += 2;
  if (sweep.sumsTables)
    step += 2;
  if (problem.differentiatesWeights())
    step += 3;
  const auto readsByKey = [](attn::ReadOp read) { return attn::variesBy(read, attn::ByKey); };
  if (!problem.op.getDropout().empty() ||
      llvm::any_of(problem.op.getScore().getOps<attn::ReadOp>(), readsByKey))
    step += 1;
  return channels / 2 + columns * step / 4 + others;
}

SweepBuffers::SweepBuffers(KernelBuilder &b, const BackwardProblem &problem, const Sweep &sweep,
                           const SweepTiling &tiling) {
  for (const HeadsTensor *tensor : {&problem.q, &problem.v}) {
    const bool isFirst = tensor == &problem.q;
    if (isFirst || sweep.needsDP())
      held.push_back(
          b.alloc(problem.operandType, tiling.rows, tensor->paddedDim(), tiling.buffers));
    if (isFirst || sweep.streamsBoth())
      streamed.push_back(
          b.alloc(problem.operandType, tiling.columns, tensor->paddedDim(), tiling.stages));
  }
}

} // namespace treadle::templates
