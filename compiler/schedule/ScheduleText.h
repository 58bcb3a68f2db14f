// A schedule as "key=value" words. The decode template's keys start with "decode.".
#pragma once

#include "templates/attention/Schedule.h"
#include "templates/transform/RowTransform.h"

#include <string>
#include <string_view>

namespace treadle {

/// One line for each launch, which `applyChanges` accepts back.
std::string toText(const AttentionSchedule &schedule);
std::string toText(const TransformSchedule &schedule);

/// Throws an Error for a key that no template has. Keys of a template that this schedule does not
/// use are ignored, so that one string serves all of a kernel's shape classes.
void applyChanges(AttentionSchedule &schedule, std::string_view changes);
void applyChanges(TransformSchedule &schedule, std::string_view changes);

} // namespace treadle
