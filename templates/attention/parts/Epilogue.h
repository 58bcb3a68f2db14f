#pragma once

#include "templates/attention/parts/Softmax.h"

namespace treadle::templates {

/// Normalises attention over all keys, applies `sink` and `output`, and writes the results. The
/// values may be only the channels from `firstChannel` on. Those from 0 bring the row's own
/// results.
void writeResult(KernelBuilder &b, const AttentionProblem &problem, const QueryTile &tile,
                 const QueryRows &rows, const Partial &whole, int firstChannel = 0);

} // namespace treadle::templates
