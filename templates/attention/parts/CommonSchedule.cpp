#include "templates/attention/parts/CommonSchedule.h"

#include "dialect/attn/Precision.h"
#include "templates/attention/parts/Operands.h"
#include "templates/attention/parts/Scoring.h"
#include "templates/attention/parts/survey/MaskSurvey.h"

#include <fmt/format.h>

namespace treadle::templates {
namespace {

EightBits chooseEightBits(const AttentionProblem &problem) {
  if (!problem.op.getEightBit() || !obstacleToEightBits(problem).empty())
    return Never;
  if (!attn::EightBitProducts(problem.op).roundsKeysAndValues)
    return WhereFaster;
  // The 8-bit kernel beats one that widens nothing only where its tiles are at their best.
  const auto hasDims = [&](int dim) { return problem.q.dim == dim && problem.v.dim == dim; };
  const bool gains = hasDims(256) ? hasLinearScore(problem) && problem.op.getWeights().empty()
                                  : hasDims(128) && hasPlainPairs(problem);
  return gains ? WhereFaster : Never;
}

std::optional<std::string> noteOnEightBits(const AttentionProblem &problem) {
  if (!problem.op.getEightBit()) {
    if (problem.common.eightBits == Never)
      return std::nullopt;
    return R"(The key eight_bits has no effect: the spec does not say precision "8bit".)";
  }
  std::string_view reason = obstacleToEightBits(problem);
  if (reason.empty() && problem.common.eightBits == Never)
    reason = chooseEightBits(problem) == Never
                 ? "with these head dims and clauses it is faster than quantizing"
                 : "the schedule says eight_bits=0";
  if (reason.empty())
    return std::nullopt;
  return fmt::format(R"(The exact kernel runs in spite of precision "8bit": {}.)", reason);
}

std::optional<std::string> noteOnSurvey(const AttentionProblem &problem) {
  if (problem.surveysMask())
    return "A launch surveys the mask first, and may settle tiles that the drawing shows as "
           "masked.";
  if (problem.common.surveyMegabytes != 0 || problem.common.surveysAfresh != 0)
    return "The keys survey_mb and survey_afresh have no effect: no launch here surveys a mask.";
  return std::nullopt;
}

} // namespace

CommonSchedule chooseCommonSchedule(const Job &job) {
  constexpr int usualMegabytes = 128;
  AttentionProblem problem(job);
  problem.common.surveyMegabytes = isWorthSurveying(problem) ? usualMegabytes : 0;
  problem.common.eightBits = chooseEightBits(problem);
  return problem.common;
}

void checkCommonSchedule(const CommonSchedule &s, Rules &rules) {
  rules.require(s.surveyMegabytes <= SurveyLayout::mostMegabytes,
                "survey_mb must be at most " + std::to_string(SurveyLayout::mostMegabytes));
  rules.require(s.surveysAfresh <= 1, "survey_afresh must be 0 or 1");
  rules.require(s.eightBits <= Always, "eight_bits must be 0, 1 or 2");
}

std::vector<std::string> notesOnCommonSchedule(const Job &job) {
  const AttentionProblem problem(job);
  std::vector<std::string> notes;
  for (const auto &note : {noteOnSurvey(problem), noteOnEightBits(problem)})
    if (note)
      notes.push_back(*note);
  return notes;
}

} // namespace treadle::templates
