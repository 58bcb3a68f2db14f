// The keys that one token visits for one KV head, from the spec's `keys` region. A template walks
// the entries of such a list where it would otherwise walk the positions of a request.
#pragma once

#include "templates/attention/parts/QueryTile.h"

namespace treadle::templates {

/// The entries in each list of a request.
Val listLength(KernelBuilder &b, const AttentionProblem &problem, const Bindings &request);

/// The positions that `entries` of the tile's list name, and -1 for those that are skipped. With no
/// lists, entries are positions already.
Val positionsOf(KernelBuilder &b, const AttentionProblem &problem, const QueryTile &tile,
                Val entries);
/// Those of `count` entries from `first`, as a row of a fragment. Each is read once in the warp.
Val positionsOfColumns(KernelBuilder &b, const AttentionProblem &problem, const QueryTile &tile,
                       Val first, int count);

} // namespace treadle::templates
