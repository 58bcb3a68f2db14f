#include "templates/attention/parts/backward/Backward.h"

#include "dialect/attn/Gradients.h"
#include "templates/attention/parts/backward/RowLaunches.h"
#include "templates/attention/parts/survey/MaskSurvey.h"

namespace treadle::templates {
namespace {

HeadsTensor renamed(HeadsTensor tensor, const std::string &name) {
  tensor.argument = TensorArgument(name);
  return tensor;
}

Formula isAligned(const HeadsTensor &tensor) {
  Formula holds = !(tensor.channelStride() - tensor.elementBytes()) && !(tensor.address() % 16);
  for (const Formula &stride : {tensor.outerStride(), tensor.rowStride(), tensor.headStride()})
    holds = holds && 0 <= stride && !(stride % 16);
  return holds;
}

HeadsTensor either(const Formula &condition, HeadsTensor a, const HeadsTensor &b) {
  std::vector<Formula> strides;
  const size_t rank = a.rowAxis() + 3;
  for (size_t axis = 0; axis < rank; ++axis)
    strides.push_back(select(condition, a.argument.stride(axis), b.argument.stride(axis)));
  a.argument = {select(condition, a.address(), b.address()), a.argument.leadingShape(rank),
                strides};
  return a;
}

/// The tokens that the requests surely cover. With lengths there may be gaps anywhere.
std::pair<Val, Val> coveredTokens(KernelBuilder &b, const AttentionProblem &problem, Side side) {
  const std::string prefix = side == Side::Queries ? "q" : "kv";
  const Table starts = Table::ofIndices(b, prefix + "_starts");
  const Val tokens = b.param32(problem.tensorOf(side).rowCount());
  const Val first = clamp(starts.read(b.i32(0)), 0, tokens);
  const Val end = clamp(starts.read(b.param32(problem.batch())), first, tokens);
  return {first, select(Table::ofIndices(b, prefix + "_lens").given(), 0, end - first)};
}

} // namespace

Backward::Backward(const BackwardProblem &problem, const BackwardSchedule &schedule, Plan &plan)
    : problem(problem), schedule(schedule), plan(plan),
      tables(plan, problem.op, problem.mostPairs()), sums(plan, problem.deterministic),
      givenDOut(renamed(problem.out, "d_out")),
      dOutIsPlain(problem.aligned && problem.op.getOutput().empty() ? isAligned(givenDOut) : 0),
      q(problem.q), k(problem.k), v(problem.v), dOut(givenDOut), weightedSums(problem.out),
      delta(forEachRow("delta")), offset(forEachRow("offset")), excess(forEachRow("excess")) {
  const mlir::Type f32 = problem.lse.element, operand = problem.operandType;
  if (!problem.copiesQuery())
    q = copyOf("q", q, operand);
  if (!problem.copiesKeys()) {
    k = copyOf("k", k, operand);
    v = copyOf("v", v, operand);
  }
  if (problem.out.element == operand)
    dOut = either(dOutIsPlain, givenDOut, copyOf("d_out", givenDOut, operand, !dOutIsPlain));
  else
    dOut = copyOf("d_out", givenDOut, operand);
  if (!problem.op.getOutput().empty())
    weightedSums = copyOf("sums", problem.out, f32);
  for (size_t i = 0; problem.op.outputUsesRowValues() && i < problem.op.keyReductions().size();
       ++i) {
    rowValues.push_back(forEachRow("row value " + std::to_string(i)));
    rowGradients.push_back(forEachRow("row gradient " + std::to_string(i)));
  }
  if (!problem.op.getDQuery().empty())
    dQuery = copyOf("d_query", problem.q, f32);
  if (!problem.op.getDKey().empty())
    dKey = copyOf("d_key", problem.k, f32);
  if (!problem.op.getDValue().empty())
    dValue = copyOf("d_value", problem.v, f32);
  if (schedule.fusesDQ(problem))
    querySums = std::make_unique<QuerySums>(plan, problem);
  declareSums();
}

HeadsTensor Backward::copyOf(const std::string &name, const HeadsTensor &like, mlir::Type element,
                             const Formula &isNeeded) const {
  std::vector<Formula> shape = like.argument.leadingShape(like.rowAxis() + 1);
  shape.insert(shape.end(), {like.heads, roundUp(like.dim, tile::warpSize)});
  return {plan.tensor(name, tile::bytesOf(element), shape, isNeeded), like.storage, element,
          like.heads, like.dim};
}

/// A head's tokens lie together, since a block of them is read at once.
HeadsTensor Backward::forEachRow(const std::string &name) const {
  HeadsTensor rows = problem.lse;
  const TensorArgument stored =
      plan.tensor(name, 4, {problem.q.outerCount(), rows.heads, problem.q.rowCount()});
  std::vector<Formula> strides{stored.stride(2), stored.stride(1)};
  if (!rows.isRagged())
    strides.insert(strides.begin(), stored.stride(0));
  rows.argument = {stored.address(), problem.q.argument.leadingShape(strides.size()), strides};
  return rows;
}

HeadsTensor Backward::gradientOf(const std::string &name) const {
  HeadsTensor like = name == "q" ? problem.q : name == "k" ? problem.k : problem.v;
  if (problem.out.element.isF32())
    like.element = problem.out.element;
  return renamed(like, attn::gradientName(name));
}

void Backward::declareSums() {
  for (const std::string &name : attn::gradientsOf(problem.op)) {
    if (const attn::ParameterAttr table = attn::findParameter(problem.op, name)) {
      sums.declare(attn::gradientName(name),
                   TensorArgument(name).leadingShape(table.getShape().size()), problem.lse.element);
      continue;
    }
    const HeadsTensor gradient = gradientOf(name);
    if (name == "q" ? !problem.op.getQuery().empty()
                    : problem.keysMayOverlap || problem.valuesInKeys() ||
                          !(name == "k" ? problem.op.getKey() : problem.op.getValue()).empty())
      sums.declare(attn::gradientName(name), gradient.argument.leadingShape(gradient.rowAxis() + 3),
                   gradient.element);
  }
}

std::vector<ElementJob> Backward::clearing() const {
  std::vector<ElementJob> jobs = sums.clearing();
  for (const std::string name : {"q", "k", "v"}) {
    const HeadsTensor gradient = gradientOf(name);
    if (!problem.wants(name) || !gradient.isRagged() || sums.has(attn::gradientName(name)))
      continue;
    jobs.push_back(clearingOf(gradient.argument, 3, gradient.element));
    jobs.back().spared = [this, side = name == "q" ? Side::Queries : Side::Keys](KernelBuilder &b) {
      return coveredTokens(b, problem, side);
    };
  }
  return jobs;
}

void Backward::emit(llvm::function_ref<void(const Sweep &)> emitSweep) const {
  emitMaskSurvey(plan, problem, tables);
  emitElementwise(plan, launchName("clear"), clearing());
  if (!problem.copiesQuery())
    emitQueryCopy(*this);
  if (!problem.copiesKeys())
    emitKeyCopies(*this);
  for (const Sweep &sweep : schedule.sweeps(problem)) {
    if (sweep.describesRows())
      emitDelta(*this);
    emitSweep(sweep);
  }
  if (querySums)
    emitQuerySums(*this, *querySums);
  if (dQuery)
    emitClauseGradients(*this, "query", problem.q, problem.op.getDQuery(), *dQuery);
  if (dKey)
    emitClauseGradients(*this, "key", problem.k, problem.op.getDKey(), *dKey);
  if (dValue)
    emitClauseGradients(*this, "value", problem.v, problem.op.getDValue(), *dValue);
  emitElementwise(plan, launchName("finish"), sums.finishing());
}

} // namespace treadle::templates
