// The choice and the rules of the keys that belong to no one template of attention.
#pragma once

#include "templates/Template.h"

namespace treadle::templates {

inline constexpr std::string_view commonHeading = "common:";
inline constexpr std::pair<std::string_view, int CommonSchedule::*> commonFields[] = {
    {"survey_mb", &CommonSchedule::surveyMegabytes},
    {"survey_afresh", &CommonSchedule::surveysAfresh},
    {"eight_bits", &CommonSchedule::eightBits}};

/// `job.common` is still all zeros.
CommonSchedule chooseCommonSchedule(const Job &job);
void checkCommonSchedule(const CommonSchedule &s, Rules &rules);
/// For `explain`, a sentence each.
std::vector<std::string> notesOnCommonSchedule(const Job &job);

} // namespace treadle::templates
