// Attention by cp.async and mma.sync: the inner loop of the portable and decode templates.
#pragma once

#include "templates/attention/parts/BlockCopies.h"
#include "templates/attention/parts/Weights.h"

namespace treadle::templates {

class WarpAttention {
public:
  WarpAttention(KernelBuilder &b, const Team &team, const AttentionProblem &problem,
                const WarpTiling &schedule);

  /// This warp's share of the tile's rows, of each block's keys and of V's channels.
  Val firstRow() const { return firstRow_; }
  Val keyWarp() const { return copies_.keyWarp; }
  Val firstChannel() const { return firstChannel_; }
  QueryRows rowsOf(const QueryTile &tile);

  using Upcoming = BlockCopies::Upcoming;
  /// Starts the reads that `attend` first waits for. Work between the two costs no time.
  Upcoming start(const QueryTile &tile, KeyBlockWalk &walk);
  /// That share of the attention over the blocks of `walk`. Afterwards shared memory is free.
  /// `readOnce` is for the copies of K and V.
  Partial attend(const QueryTile &tile, KeyBlockWalk &walk, Upcoming next, Val readOnce = {});

private:
  /// Some channels of this warp's keys in a buffer of K or V.
  Val share(const HeadsTensor &tensor, Val buffer, Val slot, Val first, int channels) const;
  Val dotsOf(Val slot) const;
  /// `values + P V`.
  Val addValues(Val P, Val slot, Val values) const;

  KernelBuilder &b_;
  Team team_;
  const AttentionProblem &problem_;
  const WarpTiling &schedule_;
  int warpRows_;
  Val q_;
  BlockCopies copies_;
  Val firstRow_, firstChannel_;
};

} // namespace treadle::templates
