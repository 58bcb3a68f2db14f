#include "templates/attention/hopper_backward/SweepPipeline.h"
#include "templates/attention/parts/backward/QueryPiece.h"
#include "templates/attention/parts/backward/WarpGradients.h"

namespace treadle::templates {
namespace {

using Share = WarpGradients::Share;

class SweepConsumer {
public:
  SweepConsumer(const SweepPipeline &pipeline, const Backward &pass, bool takesTurns,
                bool readsAhead, Val warp)
      : p_(pipeline), b_(pipeline.b), pass_(pass), sweep_(pipeline.sweep), readsAhead_(readsAhead),
        turns_(b_,
               takesTurns && !sweep_.addsToQueries && !pairsGroups(p_.tiling) ? p_.consumers() : 1,
               warp / warpsPerGroup),
        firstBarrier_(b_.reserveBarriers(pipeline.consumers())),
        firstOfPassing_(b_.reserveBarriers(4)),
        warp_(pairsGroups(p_.tiling) ? warp % warpsPerGroup : warp), group_(warp / warpsPerGroup),
        tileCursor_(b_), cursor_(b_) {}

  void run() {
    if (pairsGroups(p_.tiling))
      b_.when(
          group_ == 0, [*this]() mutable { takeTiles(Share::Weights, &SweepConsumer::leadStep); },
          [*this]() mutable { takeTiles(Share::Dots, &SweepConsumer::followStep); });
    else
      takeTiles(Share::All,
                sweep_.addsToQueries ? &SweepConsumer::fusedStep : &SweepConsumer::step);
  }

private:
  /// A step takes one block, and gives whether another follows.
  using StepFunction = Val (SweepConsumer::*)(WarpGradients &);

  void takeTiles(Share share, StepFunction takeStep) {
    turns_.begin();
    HeldTile next = p_.tiles.filler();
    b_.loop(
        {next.variables(), tileCursor_.variables(), cursor_.variables()},
        [&] {
          next = p_.tiles[tileCursor_].wait();
          return next.exists();
        },
        [&] {
          WarpGradients gradients(b_, pass_, sweep_, next.tile, warp_ * WarpGradients::rows, share);
          if (sweep_.addsToQueries)
            clearSpoiltKeys(gradients);

          b_.doWhile({gradients.variables(), cursor_.variables()},
                     [&] { return (this->*takeStep)(gradients); });
          gradients.write();
          tileCursor_.advance();
        });
    if (sweep_.addsToQueries)
      b_.addWait();
  }

  /// The exponentials run beside the second product, and
  /// the rest beside the products of the other warpgroups:
  ///
  ///   S = A1 B1^T      dP = A2 B2^T
  ///   P = exp(logit(S) - LSE)      dS = P (dP - delta) logit'(S)
  ///   sum of weights += P B2      sum of dots += dS B1
  Val step(WarpGradients &gradients) {
    const LoadedBlock loaded = p_.blocks[cursor_].wait();
    turns_.take();
    const Val pendingS = b_.mmaAsyncTransposed(A(0), B(0));
    const Val pendingDP = sweep_.needsDP() ? b_.mmaAsyncTransposed(A(1), B(1)) : Val();
    turns_.pass();
    WarpGradients::Step step =
        gradients.weigh(b_.mmaWait(pendingS), loaded.block, columnsOf(loaded));
    const Val dP = sweep_.needsDP() ? b_.mmaWait(pendingDP) : Val();
    releaseTileAfter(loaded);
    gradients.differentiate(step, dP);
    sum(gradients, step);
    return endStep(loaded);
  }

  /// Where dK and dV do not fit in one warpgroup's registers, a pair shares the four products:
  ///
  ///   leader     S = K Q^T      P = exp(logit(S) - LSE)      G = P logit'(S)      dV += P dO
  ///   follower   dP = V dO^T    dS = G (dP - delta)                               dK += dS Q
  Val leadStep(WarpGradients &gradients) {
    const LoadedBlock loaded = p_.blocks[cursor_].wait();
    const Val S = b_.mmaWait(b_.mmaAsyncTransposed(held(0), B(0)));
    releaseTileAfter(loaded);
    WarpGradients::Step step = gradients.weigh(S, loaded.block, columnsOf(loaded));
    gradients.differentiate(step, {});
    const Val pendingDV = b_.mmaAsync(step.weights, B(1), gradients.ofWeights);
    b_.store(step.G, passed());
    b_.barrier(firstOfPassing_ + p_.blocks[cursor_].index(), 2 * tile::warpgroupSize, true);
    gradients.ofWeights = b_.mmaWait(pendingDV);
    return endStep(loaded);
  }

  Val followStep(WarpGradients &gradients) {
    const LoadedBlock loaded = p_.blocks[cursor_].wait();
    const Val pendingDP = b_.mmaAsyncTransposed(held(1), B(1));
    b_.barrier(firstOfPassing_ + p_.blocks[cursor_].index(), 2 * tile::warpgroupSize);
    WarpGradients::Step step =
        gradients.follow(b_.load(passed(), fragment), loaded.block, columnsOf(loaded));
    const Val dP = b_.mmaWait(pendingDP);
    releaseTileAfter(loaded);
    gradients.differentiate(step, dP);
    gradients.ofDots = b_.mmaWait(b_.mmaAsync(step.dS, B(0), gradients.ofDots));
    return endStep(loaded);
  }

  /// A block of queries, with the fifth product. Each warpgroup takes a piece of dQ, for which it
  /// needs the other's dS too. dV runs while dS is made, and dK while dQ is sent:
  ///
  ///   dV += P^T dO      dQ += dS K      dK += dS^T Q
  Val fusedStep(WarpGradients &gradients) {
    const LoadedBlock loaded = p_.blocks[cursor_].wait();
    WarpGradients::Columns columns = columnsOf(loaded);
    // Once the products have started, they leave shared memory little time for this.
    if (readsAhead_)
      columns.offsetAhead = columns.offset();
    const Val pendingS = b_.mmaAsyncTransposed(A(0), B(0));
    const Val pendingDP = b_.mmaAsyncTransposed(A(1), B(1));
    WarpGradients::Step step = gradients.weigh(b_.mmaWait(pendingS), loaded.block, columns);
    Val pendingDV;
    const auto startDV = [&] {
      if (pendingDV.isAbsent() && !step.weights.isAbsent())
        pendingDV = b_.mmaAsync(step.weights, B(1), gradients.ofWeights);
    };
    startDV();
    gradients.differentiate(step, b_.mmaWait(pendingDP));
    share(step.dS);
    startDV(); // With dropout or in a wide block, the weights come only now.
    const QueryPiece piece(warp_, p_.tiling.columns);
    const Val pendingDQ = startDQ(piece);
    const Val pendingDK = b_.mmaAsync(step.dS, B(0), gradients.ofDots);
    if (sweep_.sumsWeights)
      gradients.ofWeights = b_.mmaWait(pendingDV);
    const Val dQ = b_.mmaWait(pendingDQ);
    releaseTileAfter(loaded);
    piece.add(b_, *pass_.querySums, loaded.block.tokens(gradients.tile(), p_.tiling.columns), dQ,
              b_.slot(p_.stagedDQ, warp_));
    gradients.ofDots = b_.mmaWait(pendingDK);
    return endStep(loaded);
  }

  void releaseTileAfter(const LoadedBlock &loaded) {
    b_.when(loaded.block.block.isLast(),
            [&] { p_.tiles[tileCursor_].release(tile::warpgroupSize); });
  }

  Val endStep(const LoadedBlock &loaded) {
    p_.blocks[cursor_].release(tile::warpgroupSize);
    cursor_.advance();
    return !loaded.block.block.isLast();
  }

  /// Each slot of dS has a barrier for each warpgroup, at which the other arrives.
  Val barrierOfDS(Val group) { return firstOfPassing_ + 2 * cursor_.parity() + group; }

  void share(Val dS) {
    b_.store(dS, ownRows(b_.slot(p_.dS, cursor_.parity())));
    b_.fence();
    b_.barrier(barrierOfDS(1 - group_), 2 * tile::warpgroupSize, true);
  }

  Val startDQ(const QueryPiece &piece) {
    b_.barrier(barrierOfDS(group_), 2 * tile::warpgroupSize);
    return b_.mmaAsyncOfTransposed(
        b_.viewColumns(b_.slot(p_.dS, cursor_.parity()), piece.groupQuery, pieceOfDQ),
        b_.viewColumns(held(0), piece.channel, pieceOfDQ));
  }

  void clearSpoiltKeys(WarpGradients &gradients) {
    gradients.clearSpoiltKeys(ownRows(held(0)), p_.tiling.rows, [&] {
      b_.fence();
      b_.barrier(firstBarrier_ + group_, tile::warpgroupSize);
    });
  }

  void sum(WarpGradients &gradients, const WarpGradients::Step &step) {
    if (!sweep_.sumsWeights && !sweep_.sumsDots) {
      // With no product to wait for, this tells that the other warps are done with the slot.
      b_.barrier(firstBarrier_ + group_, tile::warpgroupSize);
      return;
    }
    turns_.take();
    const Val ofWeights =
        sweep_.sumsWeights ? b_.mmaAsync(step.weights, B(1), gradients.ofWeights) : Val();
    const Val ofDots = sweep_.sumsDots ? b_.mmaAsync(step.dS, B(0), gradients.ofDots) : Val();
    turns_.pass();
    if (sweep_.sumsWeights)
      gradients.ofWeights = b_.mmaWait(ofWeights);
    if (sweep_.sumsDots)
      gradients.ofDots = b_.mmaWait(ofDots);
  }

  Val held(int index) { return b_.slot(p_.buffers.held[index], p_.tiles[tileCursor_].index()); }
  Val ownRows(Val tile) {
    return b_.viewRows(tile, warp_ * WarpGradients::rows, WarpGradients::rows);
  }
  Val A(int index) { return b_.viewRows(held(index), group_ * warpgroupRows, warpgroupRows); }
  Val B(int index) { return b_.slot(p_.buffers.streamed[index], p_.blocks[cursor_].index()); }
  Val passed() { return ownRows(b_.slot(p_.passed, p_.blocks[cursor_].index())); }
  WarpGradients::Columns columnsOf(const LoadedBlock &loaded) {
    return {loaded.isExtreme != 0, statistic(0), statistic(1)};
  }
  std::function<Val()> statistic(int which) {
    return [this, which] {
      const Val row = p_.statistic(p_.blocks[cursor_].index(), which);
      return b_.load(b_.viewColumns(row, 0, p_.tiling.columns), fragment);
    };
  }

  const SweepPipeline &p_;
  KernelBuilder &b_;
  const Backward &pass_;
  const Sweep &sweep_;
  bool readsAhead_;
  Turns turns_;
  int firstBarrier_, firstOfPassing_;
  Val warp_, group_;
  Cursor tileCursor_, cursor_;
};

} // namespace

void emitConsumer(const SweepPipeline &pipeline, const Backward &pass, bool takesTurns,
                  bool readsAhead, Val warp) {
  SweepConsumer(pipeline, pass, takesTurns, readsAhead, warp).run();
}

} // namespace treadle::templates
