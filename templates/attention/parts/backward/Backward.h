// The launches of a backward pass around its sweeps, and the tensors that they hand on.
#pragma once

#include "templates/attention/parts/backward/QuerySums.h"
#include "templates/attention/parts/backward/Sweep.h"
#include "templates/kit/Sums.h"
#include "templates/regions/TableRanges.h"

namespace treadle::templates {

class Backward {
public:
  Backward(const BackwardProblem &problem, const BackwardSchedule &schedule, Plan &plan);

  /// `emitSweep` is what a template adds.
  void emit(llvm::function_ref<void(const Sweep &)> emitSweep) const;

  std::string launchName(const std::string &what) const {
    return problem.op.getName().str() + "_backward_" + what;
  }
  /// A side's two tensors: Q and dO, or K and V.
  std::array<const HeadsTensor *, 2> operandsOf(Side side) const {
    return side == Side::Queries ? std::array{&q, &dOut} : std::array{&k, &v};
  }
  /// The result for the gradient of Q, K or V.
  HeadsTensor gradientOf(const std::string &name) const;

  const BackwardProblem &problem;
  const BackwardSchedule &schedule;
  Plan &plan;
  TableRanges tables;
  /// The gradients that are added to, and not stored.
  Sums sums;

  /// The argument `d_out`, and whether it is aligned and passes through no clause.
  HeadsTensor givenDOut;
  Formula dOutIsPlain;
  /// As the tensor cores take them: of the operand type, aligned, and after their clauses. Each is
  /// the argument itself if that will do, and else a copy in the workspace.
  HeadsTensor q, k, v, dOut;
  /// The weighted sums. With an `output` clause a sweep computes them again.
  HeadsTensor weightedSums;
  /// With a `query`, `key` or `value` clause, the gradient of its result.
  std::optional<HeadsTensor> dQuery, dKey, dValue;
  /// If the sweep of the keys adds to dQ.
  std::unique_ptr<QuerySums> querySums;

  /// An f32 for each row. `delta` is dO . O - dLSE. `offset` is -LSE in base 2; or -inf for a row
  /// that sees no key; or +inf for one whose LSE is so large that it has lost the logarithm of the
  /// sum. `excess` is that lost logarithm, in base 2, and else 0.
  HeadsTensor delta, offset, excess;
  /// If the `output` clause uses any: each row value, and its gradient.
  std::vector<HeadsTensor> rowValues, rowGradients;

private:
  HeadsTensor copyOf(const std::string &name, const HeadsTensor &like, mlir::Type element,
                     const Formula &isNeeded = 1) const;
  HeadsTensor forEachRow(const std::string &name) const;
  void declareSums();
  std::vector<ElementJob> clearing() const;
};

} // namespace treadle::templates
