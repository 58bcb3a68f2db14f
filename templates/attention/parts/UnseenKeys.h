// A key that no query of its request sees may hold anything, as engines free the pages behind a
// window. The mask hides NaN in K, but in V a weight of 0 times NaN is NaN. So such rows of V are
// cleared in shared memory. Each function here is the work of one warp.
#pragma once

#include "templates/attention/parts/QueryTile.h"

namespace treadle::templates {

/// False if a request's last query plainly sees every key.
bool mayHaveUnseenKeys(const AttentionProblem &problem);
/// False also if V has no NaN among its values.
bool mayMeetUnseenKeys(const AttentionProblem &problem);
/// The weights times V's steps, of which an unseen key's may be NaN.
Val timesSteps(KernelBuilder &b, const AttentionProblem &problem, Val weights, Val steps);

/// Whether the query of `head` that is nearest to `key` sees it, with queries aligned bottom-right
/// or top-left.
Val isSeenByNearest(KernelBuilder &b, const AttentionProblem &problem, const Request &request,
                    Val head, Val key);

/// A quick proof that `count` keys need no clearing: that holds for each.
Val nearestQueriesSee(KernelBuilder &b, const AttentionProblem &problem, const QueryTile &tile,
                      Val firstKey, int count);

/// Looks through the shared tile `values` of `tensor` for what is not finite. Where it finds that,
/// it clears the keys that none of the `tileRows` rows of `tile` sees.
void clearUnseenKeys(KernelBuilder &b, const AttentionProblem &problem, const QueryTile &tile,
                     int tileRows, Val firstKey, const HeadsTensor &tensor, Val values);

} // namespace treadle::templates
