#include "templates/attention/hopper/HopperPrefill.h"
#include "templates/attention/hopper/QuantizedBlock.h"
#include "templates/attention/hopper/ValueProduct.h"
#include "templates/attention/parts/Weights.h"

namespace treadle::templates {
namespace {

class Consumer {
public:
  Consumer(const Pipeline &pipeline, Val warp, int registers)
      : p_(pipeline), b_(pipeline.b), problem_(pipeline.problem), schedule_(pipeline.schedule),
        turns_(b_, schedule_.pingPong ? schedule_.consumers() : 1, warp / warpsPerGroup),
        firstGroupBarrier_(b_.reserveBarriers(schedule_.consumers())), warp_(warp),
        group_(warp / warpsPerGroup), tileCursor_(b_), cursor_(b_), block_{b_.i32(0)},
        weights_(b_, problem_, warpRows, schedule_.slack), values_(pipeline, cursor_, registers) {}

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
    const auto [pendingS, pendingO] = startProducts(true);
    const Scoring scoring = ofTile.withBits(block_, schedule_.keys);
    const Val dots = finishQK(pendingS, scoring, false);
    const auto finishAny = [&] { finishStep(rows, scoring, takeDots(dots, scoring), pendingO); };
    if (values_.isSliced() && hasPlainPairs(problem_))
      finishUsualStep(scoring, dots, finishAny);
    else
      finishAny();
    endStep();
  }

  void finishStep(const QueryRows &rows, const Scoring &scoring, Val S, Val pendingO) {
    if (schedule_.speculative) {
      values_.O = values_.finish(pendingO);
      values_.P = weights_.plain().weighSpeculatively(S, firstKey(), block_.masked(), scoring,
                                                      rows.valid, values_.P);
    } else {
      const ScaledWeights weights = weigh(S, scoring, false);
      values_.O = values_.finish(pendingO);
      keep(weights, scoring);
    }
    values_.O = weights_.rescale(values_.O);
  }

  /// Most blocks have no mask and no steps to apply, and raise no maximum. Their 8-bit weights get
  /// code of their own, which jumps over nothing, and converts integers beside the exponentials.
  /// The first test also keeps ptxas from moving the end of the turn below the maximum.
  void finishUsualStep(const Scoring &scoring, Val dots, llvm::function_ref<void()> otherwise) {
    Softmax &softmax = weights_.plain();
    Val isUsual = scoring.isPlain(block_.masked());
    if (quantized_)
      isUsual = isUsual && !quantized_->appliesSteps();
    Val blockMax = b_.splat(0.0, warpRows, 1, fragment);
    b_.when(isUsual, {isUsual, blockMax}, [&] {
      const BlockMax top = softmax.maxOf(dots, keptStep());
      blockMax = top.ofRow;
      isUsual = !top.raises;
    });
    b_.when(
        isUsual, {values_.variables(), weights_.variables()},
        [&] {
          releaseKeys();
          keep(softmax.weighBelow(blockMax, toF32InBranch(dots), keptStep(), scoring), scoring);
        },
        otherwise);
  }

  /// A tile's first step, beside the last product and the epilogue of the `finished` tile, if any.
  void firstStep(const QueryTile &tile, const TileMessage *finished) {
    if (!p_.copiesQuery())
      p_.computeQuery(tile, tileCursor_, warp_, firstGroupBarrier_ + group_);
    const Scoring ofTile = scoringOf(tile, rowsOf(tile));
    const auto [pendingS, pendingO] = startProducts(finished != nullptr);
    const Scoring scoring = ofTile.withBits(block_, schedule_.keys);
    const Weights earlier =
        std::exchange(weights_, Weights(b_, problem_, warpRows, schedule_.slack));
    ScaledWeights weights{takeDots(finishQK(pendingS, scoring, true), scoring)};
    if (weighsBytes())
      weights.gain = b_.splat(0.0, warpRows, 1, fragment);
    // Beside a `weights` region, the branch would spill registers.
    b_.when(
        problem_.op.getWeights().empty() ? hasRows(tile) : b_.boolean(true),
        {weights.P, weighsBytes() ? weights.gain : Variables(), weights_.variables()},
        [&] { weights = weigh(weights.P, scoring, true); },
        [&] { p_.matrices.skip(warp_, cursor_); });
    const Val earlierO = finished ? values_.finish(pendingO) : Val();
    keep(weights, scoring);
    if (finished)
      write(*finished, earlier, earlierO);
    values_.clearSum();
    endStep();
  }

  /// For a warpgroup that has none of the tile's rows. It only keeps the others going.
  void skipStep() {
    block_ = p_.k.ready[cursor_].wait().block;
    values_.waitForValues();
    if (const auto &entries = p_.entries)
      (*entries)[cursor_].wait();
    p_.matrices.skip(warp_, cursor_);
    turns_.take();
    turns_.pass();
    b_.barrier(firstGroupBarrier_ + group_, tile::warpgroupSize);
    releaseKeys();
    values_.releaseValues();
    endStep();
  }

  void laterSteps(const QueryTile &tile) {
    const Val isIdle = !hasRows(tile);
    b_.loop(
        {cursor_.variables(), block_.word}, [&] { return isIdle && !block_.isLast(); },
        [&] { skipStep(); });
    const QueryRows rows = rowsOf(tile);
    const Scoring scoring = scoringOf(tile, rows);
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
          write(next, weights_, values_.finishAlone());
          tileCursor_.advance();
          next = p_.queries[tileCursor_].wait();
        });
  }

  /// The first round finishes a tile with no rows, and the last starts one. Their products are
  /// wasted, but separate code for them would take ptxas half as long again.
  void runOverlapped() {
    TileMessage earlier = p_.queries.filler();
    TileMessage next = earlier;
    values_.clearWeights();
    values_.clearSum();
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

  /// In this warpgroup's turn. If V is taken in slices, O is complete when this returns, and the
  /// turn lasts until S is.
  std::pair<Val, Val> startProducts(bool withValues) {
    const auto waitForKeys = [&] { block_ = p_.k.ready[cursor_].wait().block; };
    const auto rowsOfQ = [&] {
      return b_.viewRows(p_.queries[tileCursor_].tile(), group_ * warpgroupRows, warpgroupRows);
    };
    const auto startQK = [&](Val Q) {
      return b_.mmaAsyncTransposed(Q, p_.k.ready[cursor_].tile());
    };
    if (!withValues || !values_.isSliced()) {
      waitForKeys();
      const Val Q = rowsOfQ();
      turns_.take();
      const Val pendingS = startQK(Q);
      const Val pendingO = withValues ? values_.start() : Val();
      if (!values_.isSliced())
        turns_.pass();
      return {pendingS, pendingO};
    }
    const Val V = values_.waitForValues();
    turns_.take();
    SlicedProduct product = values_.startSlices(V);
    waitForKeys();
    product.startRest();
    product.makeRoom(schedule_.keys / 2);
    const Val pendingS = startQK(rowsOfQ());
    values_.finishSlices(product);
    return {pendingS, {}};
  }

  Val finishQK(Val pending, const Scoring &scoring, bool isFirst) {
    if (const auto &entries = p_.entries)
      (*entries)[cursor_].wait();
    if (p_.operands.quantizesKeysAndValues)
      quantized_.emplace(p_, cursor_, scoring, !isFirst);
    const Val dots = b_.mmaWait(pending);
    if (values_.isSliced())
      turns_.pass();
    return dots;
  }

  /// Gives them in f32, with their steps. K's slot is then free.
  Val takeDots(Val dots, const Scoring &scoring) {
    Val S = toF32(dots);
    if (quantized_)
      S = quantized_->applyKeySteps(S);
    releaseKeys();
    return scoring.restore(p_.steps.empty() ? S : p_.steps.scaleDots(S, slotOfEntries()));
  }

  ScaledWeights weigh(Val S, const Scoring &scoring, bool isFirst) {
    if (weighsBytes())
      return weights_.weighScaled(S, keptStep(), firstKey(), block_.masked(), scoring, isFirst);
    return {weights_.weigh(S, firstKey(), block_.masked(), scoring, isFirst)};
  }

  /// For the next step's product with V.
  void keep(const ScaledWeights &weights, const Scoring &scoring) {
    const Val P = scoring.thin(weights.P, firstKey());
    values_.setWeights(p_.steps.empty() ? P : p_.steps.scaleWeights(P, slotOfEntries()),
                       quantized_ ? weights.gain * quantized_->valueStep() : weights.gain);
  }

  void releaseKeys() {
    p_.k.ready[cursor_].release(p_.operands.quantizesKeysAndValues ? tile::warpSize
                                                                   : tile::warpgroupSize);
    b_.when(block_.isLast(), [&] { p_.queries[tileCursor_].release(tile::warpgroupSize); });
  }

  void endStep() {
    if (const auto &entries = p_.entries)
      (*entries)[cursor_].release(tile::warpSize);
    cursor_.advance();
  }

  void write(const TileMessage &message, const Weights &weights, Val O) {
    b_.when(hasRows(message.tile), [&] {
      const QueryRows rows = rowsOf(message.tile);
      p_.write(message, warp_,
               weights.finish(O, withSteps({b_, problem_, rows}, message.tile, rows)));
    });
  }

  Val hasRows(const QueryTile &tile) const {
    const Val firstRow = group_ * warpgroupRows;
    return tile.firstToken + (firstRow + (warpgroupRows - 1)) / tile.pack >= 0 &&
           tile.firstToken + firstRow / tile.pack < tile.request.qLen;
  }

  Scoring withSteps(Scoring scoring, const QueryTile &tile, const QueryRows &rows) {
    if (p_.operands.quantizesQueries)
      scoring.setSteps(p_.copies->rowSteps(b_, tile, rows));
    return scoring;
  }
  Scoring scoringOf(const QueryTile &tile, const QueryRows &rows) {
    return withSteps(p_.scoringOf(rows, warp_, cursor_), tile, rows);
  }
  std::optional<Val> keptStep() const { return quantized_ ? quantized_->keptStep() : std::nullopt; }
  Val slotOfEntries() const { return p_.entries.value()[cursor_].index(); }
  bool weighsBytes() const { return p_.operands.weighsBytes(); }
  Val firstKey() const { return block_.index() * schedule_.keys; }
  QueryRows rowsOf(const QueryTile &tile) {
    return tile.rows(problem_, b_.rowIndices(warp_ * warpRows, warpRows, fragment));
  }
  Variables running() {
    return {cursor_.variables(), block_.word, values_.variables(), weights_.variables()};
  }

  const Pipeline &p_;
  KernelBuilder &b_;
  const AttentionProblem &problem_;
  const HopperSchedule &schedule_;
  Turns turns_;
  int firstGroupBarrier_;
  Val warp_, group_;
  Cursor tileCursor_, cursor_;
  KeyBlock block_;
  Weights weights_;
  ValueProduct values_;
  /// Of the step at hand, if the kernel reads quantized copies.
  std::optional<QuantizedBlock> quantized_;
};

} // namespace

void emitConsumer(const Pipeline &pipeline, Val warp, int registers) {
  Consumer(pipeline, warp, registers).run();
}

} // namespace treadle::templates
