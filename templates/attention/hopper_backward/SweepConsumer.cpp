#include "templates/attention/hopper_backward/SweepPipeline.h"
#include "templates/attention/parts/backward/QueryPiece.h"
#include "templates/attention/parts/backward/WarpGradients.h"

namespace treadle::templates {
namespace {

class SweepConsumer {
public:
  SweepConsumer(const SweepPipeline &pipeline, const Backward &pass, bool takesTurns, Val warp)
      : p_(pipeline), b_(pipeline.b), pass_(pass), sweep_(pipeline.sweep),
        turns_(b_, takesTurns && !sweep_.addsToQueries ? pipeline.consumers() : 1,
               warp / warpsPerGroup),
        firstBarrier_(b_.reserveBarriers(pipeline.consumers())), firstOfDS_(b_.reserveBarriers(4)),
        warp_(warp), group_(warp / warpsPerGroup), tileCursor_(b_), cursor_(b_) {}

  void run() {
    turns_.begin();
    HeldTile next = p_.tiles.filler();
    b_.loop(
        {next.variables(), tileCursor_.variables(), cursor_.variables()},
        [&] {
          next = p_.tiles[tileCursor_].wait();
          return next.exists();
        },
        [&] {
          WarpGradients gradients(b_, pass_, sweep_, next.tile, warp_ * WarpGradients::rows);
          if (sweep_.addsToQueries)
            clearSpoiltKeys(gradients);
          b_.doWhile({gradients.variables(), cursor_.variables()}, [&] {
            return sweep_.addsToQueries ? fusedStep(gradients, next.tile) : step(gradients);
          });
          gradients.write();
          tileCursor_.advance();
        });
    if (sweep_.addsToQueries)
      b_.addWait();
  }

private:
  /// One block, and whether another follows. The exponentials run beside the second product, and
  /// the rest beside the products of the other warpgroups:
  ///
  ///   S = A1 B1^T      dP = A2 B2^T
  ///   P = exp(logit(S) - LSE)      dS = P (dP - delta) logit'(S)
  ///   sum of weights += P B2      sum of dots += dS B1
  Val step(WarpGradients &gradients) {
    const auto slot = p_.blocks[cursor_];
    const LoadedBlock loaded = slot.wait();
    turns_.take();
    const Val pendingS = b_.mmaAsyncTransposed(A(0), B(0));
    const Val pendingDP = sweep_.needsDP() ? b_.mmaAsyncTransposed(A(1), B(1)) : Val();
    turns_.pass();
    WarpGradients::Step step = gradients.weigh(b_.mmaWait(pendingS), loaded.block,
                                               {loaded.isExtreme != 0, statistic(0), statistic(1)});
    const Val dP = sweep_.needsDP() ? b_.mmaWait(pendingDP) : Val();
    const Val isLast = loaded.block.block.isLast();
    b_.when(isLast, [&] { p_.tiles[tileCursor_].release(tile::warpgroupSize); });
    gradients.differentiate(step, dP);
    sum(gradients, step);
    slot.release(tile::warpgroupSize);
    cursor_.advance();
    return !isLast;
  }

  /// A block of queries, with the fifth product. Each warpgroup takes a piece of dQ, for which it
  /// needs the other's dS too. dV runs while dS is made, and dK while dQ is sent:
  ///
  ///   dV += P^T dO      dQ += dS K      dK += dS^T Q
  Val fusedStep(WarpGradients &gradients, const SweepTile &tile) {
    const auto slot = p_.blocks[cursor_];
    const LoadedBlock loaded = slot.wait();
    const Val pendingS = b_.mmaAsyncTransposed(A(0), B(0));
    const Val pendingDP = b_.mmaAsyncTransposed(A(1), B(1));
    WarpGradients::Step step = gradients.weigh(b_.mmaWait(pendingS), loaded.block,
                                               {loaded.isExtreme != 0, statistic(0), statistic(1)});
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
    const Val isLast = loaded.block.block.isLast();
    b_.when(isLast, [&] { p_.tiles[tileCursor_].release(tile::warpgroupSize); });
    piece.add(b_, *pass_.querySums, loaded.block.tokens(tile, p_.tiling.columns), dQ,
              b_.slot(p_.stagedDQ, warp_));
    gradients.ofDots = b_.mmaWait(pendingDK);
    slot.release(tile::warpgroupSize);
    cursor_.advance();
    return !isLast;
  }

  /// Each slot of dS has a barrier for each warpgroup, at which the other arrives.
  Val barrierOfDS(Val group) { return firstOfDS_ + 2 * cursor_.parity() + group; }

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
  Turns turns_;
  int firstBarrier_, firstOfDS_;
  Val warp_, group_;
  Cursor tileCursor_, cursor_;
};

} // namespace

void emitConsumer(const SweepPipeline &pipeline, const Backward &pass, bool takesTurns, Val warp) {
  SweepConsumer(pipeline, pass, takesTurns, warp).run();
}

} // namespace treadle::templates
