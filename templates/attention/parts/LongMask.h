// A long `keep` would be copied for each of a thread's 64 scores, which takes ptxas seconds and
// spills registers. It is evaluated in a loop instead, to words of bits.
#pragma once

#include "templates/attention/parts/Problem.h"
#include "templates/regions/Expression.h"

namespace treadle::templates {

bool hasLongMask(const AttentionProblem &problem);

/// Whether `keep` is not copied for each score, because it is long or has been surveyed.
bool takesMaskAsBits(const AttentionProblem &problem);

/// Such a `keep` for the `rows` x `columns` of a fragment. `bindings` has the coordinates of its
/// rows, and `firsts` those that count columns, at the first one.
Val maskFromBits(KernelBuilder &b, const AttentionProblem &problem, Bindings bindings,
                 const std::map<attn::Coordinate, Val> &firsts, int rows, int columns);

} // namespace treadle::templates
