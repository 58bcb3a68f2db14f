#include "templates/attention/parts/CommonSchedule.h"

#include "dialect/attn/Precision.h"
#include "templates/attention/parts/survey/MaskSurvey.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"

namespace treadle::templates {
namespace {

int chooseByFma(const AttentionProblem &problem) {
  // With two special functions for each score, they take as long as Hopper's products at dim 128.
  if (!problem.target.isHopper || !AttentionProblem::isFor(problem.op) || !problem.hasPrefill() ||
      problem.q.dim + problem.v.dim > 256)
    return 0;
  if (!problem.op.hasSoftmax())
    return sigmoidsIn(problem.op.getWeights()).empty() ? 0 : 2;
  return problem.op.getScore().getOps<mlir::math::TanhOp>().empty() ? 0 : 1;
}

} // namespace

std::vector<mlir::Operation *> sigmoidsIn(mlir::Region &region) {
  using namespace mlir;
  if (region.empty())
    return {};
  const auto isOnePlusExp = [](Value one, Value other) {
    return matchPattern(one, m_OneFloat()) &&
           isa_and_present<math::ExpOp, math::Exp2Op>(other.getDefiningOp());
  };
  const attn::OpSet afterSums = attn::opsAfterSums(region.front());
  std::vector<Operation *> found;
  for (auto op : region.getOps<arith::DivFOp>())
    if (auto sum = op.getRhs().getDefiningOp<arith::AddFOp>();
        sum && op.getType().isF32() && afterSums.contains(op) &&
        matchPattern(op.getLhs(), m_OneFloat()) &&
        (isOnePlusExp(sum.getLhs(), sum.getRhs()) || isOnePlusExp(sum.getRhs(), sum.getLhs())))
      found.push_back(op);
  return found;
}

CommonSchedule chooseCommonSchedule(const Job &job) {
  constexpr int usualMegabytes = 128;
  const AttentionProblem problem(job);
  return {.surveyMegabytes = isWorthSurveying(problem) ? usualMegabytes : 0,
          .byFma = chooseByFma(problem)};
}

void checkCommonSchedule(const CommonSchedule &s, Rules &rules) {
  rules.require(s.surveyMegabytes <= SurveyLayout::mostMegabytes,
                "survey_mb must be at most " + std::to_string(SurveyLayout::mostMegabytes));
  rules.require(s.surveysAfresh <= 1, "survey_afresh must be 0 or 1");
  rules.require(s.byFma <= 4, "by_fma must be from 0 to 4");
}

std::vector<std::string> notesOnCommonSchedule(const Job &job) {
  if (AttentionProblem(job).surveysMask())
    return {
        "A launch surveys the mask first, and may settle tiles that the drawing shows as masked."};
  if (job.common.surveyMegabytes != 0 || job.common.surveysAfresh != 0)
    return {"The keys survey_mb and survey_afresh have no effect: no launch here surveys a mask."};
  return {};
}

} // namespace treadle::templates
