#include "templates/attention/parts/CommonSchedule.h"

#include "templates/attention/parts/survey/MaskSurvey.h"

namespace treadle::templates {

CommonSchedule chooseCommonSchedule(const Job &job) {
  constexpr int usualMegabytes = 128;
  const AttentionProblem problem(job);
  return {.surveyMegabytes = isWorthSurveying(problem) ? usualMegabytes : 0};
}

void checkCommonSchedule(const CommonSchedule &s, Rules &rules) {
  rules.require(s.surveyMegabytes <= SurveyLayout::mostMegabytes,
                "survey_mb must be at most " + std::to_string(SurveyLayout::mostMegabytes));
  rules.require(s.surveysAfresh <= 1, "survey_afresh must be 0 or 1");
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
