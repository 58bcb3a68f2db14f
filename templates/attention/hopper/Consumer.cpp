#include "templates/attention/hopper/HopperPrefill.h"
#include "templates/attention/parts/Weights.h"

namespace treadle::templates {
namespace {

class Consumer {
public:
  Consumer(const Pipeline &pipeline, Val warp)
      : p_(pipeline), b_(pipeline.b), problem_(pipeline.problem), schedule_(pipeline.schedule),
        turns_(b_, schedule_.pingPong ? schedule_.consumers() : 1, warp / warpsPerGroup),
        firstGroupBarrier_(b_.reserveBarriers(schedule_.consumers())), warp_(warp),
        group_(warp / warpsPerGroup), tileCursor_(b_), cursor_(b_), block_{b_.i32(0)},
        weights_(b_, problem_, warpRows, schedule_.slack) {}

  void run() {
    turns_.begin();
    if (schedule_.overlapTiles)
      runOverlapped();
    else
      runSeparately();
  }

private:
  /// One step of attention, on block j. The product with V trails by a block, so that both products
  /// run on the tensor cores while the other warpgroups do their softmax:
  ///
  ///   S = Q K[j]^T      O = O + P V[j - 1]
  ///   m' = max(m, rowmax S)      P = exp(S - m')      l = l exp(m - m') + rowsum P
  ///   O = O exp(m - m')
  ///
  /// ptxas moves the wait for O above the exponentials, to mix them with the conversions. Keeping
  /// it below them measured 2% slower.
  void step(const QueryRows &rows, const Scoring &ofTile) {
    const Val pendingS = startQK();
    const Val pendingO = startPV();
    turns_.pass();
    const Scoring scoring = ofTile.withBits(block_, schedule_.keys);
    const Val S = finishQK(pendingS);
    if (schedule_.speculative) {
      O_ = finishPV(pendingO);
      P_ = weights_.plain().weighSpeculatively(S, firstKey(), block_.masked(), scoring, rows.valid,
                                               P_);
    } else {
      const Val P = weights_.weigh(S, firstKey(), block_.masked(), scoring);
      O_ = finishPV(pendingO);
      P_ = b_.convert(scoring.thin(P, firstKey()), problem_.operandType);
    }
    O_ = weights_.rescale(O_);
    endStep();
  }

  /// A tile's first step, beside the last product and the epilogue of the `finished` tile, if any.
  void firstStep(const QueryTile &tile, const TileMessage *finished) {
    if (!problem_.copiesQuery())
      p_.computeQuery(tile, tileCursor_, warp_, firstGroupBarrier_ + group_);
    const Scoring ofTile = scoringOf(rowsOf(tile));
    const Val pendingS = startQK();
    const Val pendingO = finished ? startPV() : Val();
    turns_.pass();
    const Scoring scoring = ofTile.withBits(block_, schedule_.keys);
    const Weights earlier =
        std::exchange(weights_, Weights(b_, problem_, warpRows, schedule_.slack));
    Val P = finishQK(pendingS);
    // Beside a `weights` region, the branch would spill registers.
    b_.when(
        problem_.op.getWeights().empty() ? hasRows(tile) : b_.boolean(true),
        {P, weights_.variables()},
        [&] { P = weights_.weigh(P, firstKey(), block_.masked(), scoring, true); },
        [&] { p_.matrices.skip(warp_, cursor_); });
    const Val earlierO = finished ? finishPV(pendingO) : Val();
    P_ = b_.convert(scoring.thin(P, firstKey()), problem_.operandType);
    if (finished)
      write(*finished, earlier, earlierO);
    O_ = b_.splat(0.0, warpRows, problem_.v.paddedDim(), fragment);
    endStep();
  }

  /// For a warpgroup that has none of the tile's rows. It only keeps the others going.
  void skipStep() {
    block_ = p_.k.ready[cursor_].wait().block;
    p_.v.ready[cursor_.previous()].wait();
    if (const auto &entries = p_.entries)
      (*entries)[cursor_].wait();
    p_.matrices.skip(warp_, cursor_);
    turns_.take();
    turns_.pass();
    b_.barrier(firstGroupBarrier_ + group_, tile::warpgroupSize);
    releaseKeys();
    p_.v.ready[cursor_.previous()].release(tile::warpgroupSize);
    endStep();
  }

  void laterSteps(const QueryTile &tile) {
    const Val isIdle = !hasRows(tile);
    b_.loop(
        {cursor_.variables(), block_.word}, [&] { return isIdle && !block_.isLast(); },
        [&] { skipStep(); });
    const QueryRows rows = rowsOf(tile);
    const Scoring scoring = scoringOf(rows);
    b_.loop(running(), [&] { return !block_.isLast(); }, [&] { step(rows, scoring); });
  }

  void runSeparately() {
    TileMessage next = p_.queries[tileCursor_].wait();
    b_.loop(
        {next.variables(), tileCursor_.variables(), cursor_.variables()},
        [&] { return next.exists(); },
        [&] {
          firstStep(next.tile, nullptr);
          laterSteps(next.tile);
          write(next, weights_, finishPV(startPV()));
          tileCursor_.advance();
          next = p_.queries[tileCursor_].wait();
        });
  }

  /// The first round finishes a tile with no rows, and the last starts one. Their products are
  /// wasted, but separate code for them would take ptxas half as long again.
  void runOverlapped() {
    TileMessage earlier = p_.queries.filler();
    TileMessage next = earlier;
    P_ = b_.convert(b_.splat(0.0, warpRows, schedule_.keys, fragment), problem_.operandType);
    O_ = b_.splat(0.0, warpRows, problem_.v.paddedDim(), fragment);
    b_.loop(
        {earlier.variables(), next.variables(), tileCursor_.variables(), running()},
        [&] {
          next = p_.queries[tileCursor_].wait();
          firstStep(next.tile, &earlier);
          return next.exists();
        },
        [&] {
          laterSteps(next.tile);
          tileCursor_.advance();
          earlier = next;
        });
  }

  Val startQK() {
    block_ = p_.k.ready[cursor_].wait().block;
    const Val Q =
        b_.viewRows(p_.queries[tileCursor_].tile(), group_ * warpgroupRows, warpgroupRows);
    turns_.take();
    return b_.mmaAsyncTransposed(Q, p_.k.ready[cursor_].tile());
  }

  Val finishQK(Val pending) {
    if (const auto &entries = p_.entries)
      (*entries)[cursor_].wait();
    const Val S = b_.mmaWait(pending);
    releaseKeys();
    return S;
  }

  void releaseKeys() {
    p_.k.ready[cursor_].release(tile::warpgroupSize);
    b_.when(block_.isLast(), [&] { p_.queries[tileCursor_].release(tile::warpgroupSize); });
  }

  Val startPV() {
    const auto V = p_.v.ready[cursor_.previous()];
    V.wait();
    return b_.mmaAsync(P_, V.tile(), O_);
  }

  Val finishPV(Val pending) {
    const Val O = b_.mmaWait(pending);
    p_.v.ready[cursor_.previous()].release(tile::warpgroupSize);
    return O;
  }

  void endStep() {
    if (const auto &entries = p_.entries)
      (*entries)[cursor_].release(tile::warpSize);
    cursor_.advance();
  }

  void write(const TileMessage &message, const Weights &weights, Val O) {
    b_.when(hasRows(message.tile), [&] {
      p_.write(message, warp_, weights.finish(O, Scoring(b_, problem_, rowsOf(message.tile))));
    });
  }

  Val hasRows(const QueryTile &tile) const {
    const Val firstRow = group_ * warpgroupRows;
    return tile.firstToken + (firstRow + (warpgroupRows - 1)) / tile.pack >= 0 &&
           tile.firstToken + firstRow / tile.pack < tile.request.qLen;
  }

  Scoring scoringOf(const QueryRows &rows) { return p_.scoringOf(rows, warp_, cursor_); }
  Val firstKey() const { return block_.index() * schedule_.keys; }
  QueryRows rowsOf(const QueryTile &tile) {
    return tile.rows(problem_, b_.rowIndices(warp_ * warpRows, warpRows, fragment));
  }
  Variables running() { return {cursor_.variables(), block_.word, P_, O_, weights_.variables()}; }

  const Pipeline &p_;
  KernelBuilder &b_;
  const AttentionProblem &problem_;
  const HopperSchedule &schedule_;
  Turns turns_;
  int firstGroupBarrier_;
  Val warp_, group_;
  Cursor tileCursor_, cursor_;
  KeyBlock block_;
  Val P_, O_;
  Weights weights_;
};

} // namespace

void emitConsumer(const Pipeline &pipeline, Val warp) { Consumer(pipeline, warp).run(); }

} // namespace treadle::templates
