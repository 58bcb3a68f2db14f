// The leader computes the weights, and passes them to the follower through shared memory:
//
//   leader     S = Q K^T      P = exp(S - m')      O1 = O1 exp(m - m') + P V1
//   follower                                       O2 = O2 exp(m - m') + P V2
//
// Shared memory holds only two blocks of keys, so one is used up while the other is loaded.
#include "templates/attention/hopper_wide/HopperWide.h"
#include "templates/attention/parts/KeyList.h"
#include "templates/attention/parts/Weights.h"

namespace treadle::templates {
namespace {

constexpr int bothGroups = 2 * tile::warpgroupSize;

/// The named barriers: the leader has passed something on; the follower is done with it; both have
/// stored a segment; the leader has computed Q.
enum Barrier : uint8_t { Passed, Used, Stored, Computed, BarrierCount };

class WideConsumer {
public:
  WideConsumer(const Pipeline &pipeline, int firstBarrier, Val warp, bool leads)
      : p_(pipeline), b_(pipeline.b), problem_(pipeline.problem), firstBarrier_(firstBarrier),
        leads_(leads), warp_(warp), tileCursor_(b_), cursor_(b_) {
    const int all = problem_.v.paddedDim(), ofLeader = roundUp(all / 2, panelColumns);
    firstChannel_ = leads ? 0 : ofLeader;
    channels_ = leads ? ofLeader : all - ofLeader;
  }

  void run() {
    if (!leads_)
      arrive(Used);
    TileMessage next = p_.queries.filler();
    b_.loop(
        {next.variables(), tileCursor_.variables(), cursor_.variables()},
        [&] {
          next = p_.queries[tileCursor_].wait();
          return next.exists();
        },
        [&] {
          O_ = b_.splat(0.0, warpRows, channels_, fragment);
          p_.write(next, warp_, leads_ ? lead(next.tile) : follow(), firstChannel_,
                   firstBarrier_ + Stored);
          tileCursor_.advance();
        });
  }

private:
  Partial lead(const QueryTile &tile) {
    if (!problem_.copiesQuery())
      p_.computeQuery(tile, tileCursor_, warp_, firstBarrier_ + Computed);
    const Scoring scoring(b_, problem_,
                          tile.rows(problem_, b_.rowIndices(warp_ * warpRows, warpRows, fragment)));
    Weights weights(b_, problem_, warpRows, p_.schedule.slack);
    b_.doWhile({cursor_.variables(), O_, weights.variables()},
               [&] { return leadStep(tile, scoring, weights); });
    const Partial whole = weights.finish(O_, scoring);
    for (const Val &number : {whole.top, whole.sum}) {
      await(Used);
      b_.store(number, ownFactors());
      arrive(Passed);
    }
    return whole;
  }

  /// Gives whether another block follows.
  Val leadStep(const QueryTile &tile, const Scoring &ofTile, Weights &weights) {
    const int keys = p_.schedule.keys;
    const KeyBlock block = p_.k.ready[cursor_].wait().block;
    const Val pendingS =
        b_.mmaAsyncTransposed(p_.queries[tileCursor_].tile(), p_.k.ready[cursor_].tile());
    const Val firstKey = block.index() * keys;
    const Scoring scoring = problem_.listsKeys()
                                ? ofTile.at(positionsOfColumns(b_, problem_, tile, firstKey, keys))
                                : ofTile.withBits(block, keys);
    await(Used);
    const Val S = b_.mmaWait(pendingS);
    releaseQueryAfter(block);
    if (!p_.holdsValuesInKeys())
      p_.k.ready[cursor_].release(tile::warpgroupSize);
    const Val P =
        b_.convert(scoring.thin(weights.weigh(S, firstKey, block.masked(), scoring), firstKey),
                   problem_.operandType);
    O_ = weights.rescale(O_);
    b_.store(P, b_.viewRows(p_.weights, warp_ * warpRows, warpRows));
    if (problem_.op.hasSoftmax())
      b_.store(weights.factor(), ownFactors());
    if (!p_.holdsValuesInKeys())
      p_.v.ready[cursor_].wait();
    const Val pendingO = b_.mmaAsync(P, ownValues(), O_);
    b_.fence();
    arrive(Passed);
    endStep(pendingO);
    return !block.isLast();
  }

  Partial follow() {
    b_.doWhile({cursor_.variables(), O_}, [&] { return followStep(); });
    Partial whole{O_};
    for (Val *number : {&whole.top, &whole.sum}) {
      await(Passed);
      *number = b_.load(ownFactors(), fragment);
      arrive(Used);
    }
    return whole;
  }

  Val followStep() {
    const KeyBlock block = p_.v.ready[cursor_].wait().block;
    await(Passed);
    releaseQueryAfter(block);
    if (problem_.op.hasSoftmax()) {
      const Val factor = b_.load(ownFactors(), fragment);
      b_.when(b_.any(factor != 1), O_, [&] { O_ = O_ * factor; });
    }
    endStep(b_.mmaAsync(p_.weights, ownValues(), O_));
    arrive(Used);
    return !block.isLast();
  }

  void endStep(Val pendingO) {
    O_ = b_.mmaWait(pendingO);
    p_.v.ready[cursor_].release(tile::warpgroupSize);
    cursor_.advance();
  }

  void releaseQueryAfter(KeyBlock block) {
    b_.when(block.isLast(), [&] { p_.queries[tileCursor_].release(tile::warpgroupSize); });
  }
  Val ownValues() { return b_.viewColumns(p_.v.ready[cursor_].tile(), firstChannel_, channels_); }
  /// The warps' columns lie side by side, since a tile of 64 rows would not fit.
  Val ownFactors() {
    constexpr int apart = 8;
    return b_.viewColumns(b_.viewColumns(p_.factors, warp_ * apart, apart), 0, 1);
  }
  void await(Barrier barrier) { b_.barrier(firstBarrier_ + barrier, bothGroups); }
  void arrive(Barrier barrier) { b_.barrier(firstBarrier_ + barrier, bothGroups, true); }

  const Pipeline &p_;
  KernelBuilder &b_;
  const AttentionProblem &problem_;
  int firstBarrier_, firstChannel_, channels_;
  bool leads_;
  Val warp_, O_;
  Cursor tileCursor_, cursor_;
};

} // namespace

void addWideConsumers(const Pipeline &pipeline, std::vector<Role> &roles) {
  const int firstBarrier = pipeline.b.reserveBarriers(BarrierCount);
  for (const bool leads : {false, true})
    roles[roles.size() - (leads ? 1 : 2)].body = [&pipeline, firstBarrier, leads](Val warp) {
      WideConsumer(pipeline, firstBarrier, warp, leads).run();
    };
}

} // namespace treadle::templates
