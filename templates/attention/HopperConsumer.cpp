#include "templates/attention/Epilogue.h"
#include "templates/attention/HopperPipeline.h"
#include "templates/attention/LoadQuery.h"

namespace treadle {
namespace {

constexpr int warpRows = 16;

/// The product with V trails the product with K by one block, so that both run on the tensor cores
/// while other warpgroups do their softmax. ptxas moves the wait for V's product above the
/// exponentials, to mix them with the conversions; keeping it below them measured 2% slower.
class Consumer {
public:
  Consumer(const HopperPipeline &pipeline, Val warp)
      : p_(pipeline), b_(pipeline.b), problem_(pipeline.problem), schedule_(pipeline.schedule),
        warp_(warp), group_(warp / warpsPerGroup), tileStep_(b_.i32(0)), step_(b_.i32(0)),
        block_{b_.i32(0)}, softmax_(b_, warpRows, schedule_.slack) {}

  void run() {
    if (schedule_.pingPong)
      b_.when(group_ == schedule_.consumers() - 1, [&] { passTurn(); });
    if (schedule_.overlapTiles)
      runOverlapped();
    else
      runSeparately();
  }

private:
  void runSeparately() {
    std::vector<Val> message = b_.wait(p_.queries, tileStep_);
    b_.loop(
        {message, tileStep_, step_}, [&] { return message[0] >= 0; },
        [&] {
          const QueryTile tile = p_.tileOf(message);
          startTile(tile, nullptr);
          remainingBlocks(tile);
          finishTile(tile);
          tileStep_ = tileStep_ + 1;
          message = b_.wait(p_.queries, tileStep_);
        });
  }

  /// The first round finishes a tile with no rows, and the last starts one. Their products are
  /// wasted, but separate code for them would take ptxas half as long again.
  void runOverlapped() {
    std::vector<Val> earlier = p_.noTile();
    std::vector<Val> message = earlier;
    weights_ = b_.convert(b_.splat(0.0, warpRows, schedule_.keys, fragment), problem_.operandType);
    values_ = b_.splat(0.0, warpRows, problem_.v.paddedDim(), fragment);
    if (schedule_.queryInRegisters)
      query_ = b_.convert(b_.splat(0.0, warpRows, problem_.q.paddedDim(), fragment),
                          problem_.operandType);
    b_.loop(
        {earlier, message, tileStep_, schedule_.queryInRegisters ? query_ : Variables(), running()},
        [&] {
          message = b_.wait(p_.queries, tileStep_);
          const QueryTile finished = p_.tileOf(earlier);
          startTile(p_.tileOf(message), &finished);
          return message[0] >= 0;
        },
        [&] {
          remainingBlocks(p_.tileOf(message));
          tileStep_ = tileStep_ + 1;
          earlier = message;
        });
  }

  /// A tile's first block, beside the last product and the epilogue of the `finished` tile.
  void startTile(const QueryTile &tile, const QueryTile *finished) {
    if (!problem_.copiesQuery())
      computeQuery(tile);
    const Scoring scoring = scoringOf(rowsOf(tile));
    if (schedule_.queryInRegisters)
      query_ = b_.load(b_.viewRows(querySlot(), warp_ * warpRows, warpRows), fragment);
    const Val dots = startDots();
    const Val sums = finished ? startValues() : Val();
    passTurn();

    const Softmax earlier = std::exchange(softmax_, Softmax(b_, warpRows, schedule_.slack));
    const Val weights = softmax_.weigh(scoresOf(finishDots(dots, true), scoring), scoring, true);
    if (finished)
      finishValues(sums);
    weights_ = b_.convert(weights, problem_.operandType);
    if (finished)
      write(*finished, earlier);
    values_ = b_.splat(0.0, warpRows, problem_.v.paddedDim(), fragment);
    endStep();
  }

  /// Each warp fills its own rows. A thread has few columns, so that what depends on the channel
  /// alone, such as RoPE's frequency, is seldom computed.
  void computeQuery(const QueryTile &tile) {
    constexpr Layout layout{tile::warpSize, 16, 4};
    constexpr int rows = 8;
    loadQuery(b_, problem_, tile, {warp_ * warpRows, (warp_ + 1) * warpRows, rows, rows, layout},
              querySlot());
    b_.fence();
    b_.barrier(firstQueryBarrier + group_, tile::warpgroupSize);
  }

  void remainingBlocks(const QueryTile &tile) {
    const QueryRows rows = rowsOf(tile);
    const Scoring scoring = scoringOf(rows);
    b_.loop(
        running(), [&] { return !block_.isLast(); },
        [&] {
          const Val pending = startDots();
          const Val sums = startValues();
          passTurn();
          const Val dots = finishDots(pending, false);
          if (schedule_.hopeful) {
            finishValues(sums);
            weights_ = softmax_.weighHopefully(dots, firstKey(), block_.masked(), scoring,
                                               rows.valid, weights_);
          } else {
            const Val weights = softmax_.weigh(scoresOf(dots, scoring), scoring);
            finishValues(sums);
            weights_ = b_.convert(weights, problem_.operandType);
          }
          values_ = softmax_.rescale(values_);
          endStep();
        });
  }

  void finishTile(const QueryTile &tile) {
    finishValues(startValues());
    write(tile, softmax_);
  }

  Val startDots() {
    block_.word = b_.wait(p_.k.ready, step_).front();
    const int groupRows = warpsPerGroup * warpRows;
    const Val query = schedule_.queryInRegisters
                          ? query_
                          : b_.viewRows(querySlot(), group_ * groupRows, groupRows);
    takeTurn();
    return b_.mmaAsyncTransposed(query, b_.slot(p_.k.buffer, step_ % schedule_.stages));
  }

  Val finishDots(Val pending, bool isFirst) {
    if (!p_.tables.empty())
      b_.wait(p_.entries, step_);
    const Val dots = b_.mmaWait(pending);
    b_.release(p_.k.ready, step_, tile::warpgroupSize);
    b_.when(schedule_.queryInRegisters ? b_.boolean(isFirst) : block_.isLast(),
            [&] { b_.release(p_.queries, tileStep_, tile::warpgroupSize); });
    return dots;
  }

  void endStep() {
    if (!p_.tables.empty())
      b_.release(p_.entries, step_, tile::warpSize);
    step_ = step_ + 1;
  }

  Scoring scoringOf(const QueryRows &rows) {
    return {b_, problem_, rows,
            [this](Expression &expression) { p_.tables.supply(expression, step_); }};
  }
  Val firstKey() const { return block_.index() * schedule_.keys; }
  Val scoresOf(Val dots, const Scoring &scoring) const {
    return scoring.scores(dots, firstKey(), block_.masked());
  }

  /// The product of the previous step's weights.
  Val startValues() {
    b_.wait(p_.v.ready, valueStep());
    return b_.mmaAsync(weights_, b_.slot(p_.v.buffer, valueStep() % schedule_.stages), values_);
  }

  void finishValues(Val pending) {
    values_ = b_.mmaWait(pending);
    b_.release(p_.v.ready, valueStep(), tile::warpgroupSize);
  }

  void write(const QueryTile &tile, const Softmax &softmax) {
    const QueryRows rows = rowsOf(tile);
    writeResult(b_, problem_, tile, rows, softmax.finish(values_, Scoring(b_, problem_, rows)));
  }

  /// Each warpgroup has a named barrier, at which the one before it arrives.
  void takeTurn() {
    if (schedule_.pingPong)
      b_.barrier(firstTurnBarrier + group_, 2 * tile::warpgroupSize);
  }
  void passTurn() {
    if (schedule_.pingPong)
      b_.barrier(firstTurnBarrier + (group_ + 1) % schedule_.consumers(), 2 * tile::warpgroupSize,
                 true);
  }

  Val valueStep() const { return step_ + (p_.emptySteps() - 1); }
  Val querySlot() { return b_.slot(p_.q, tileStep_ % schedule_.queryBuffers); }
  QueryRows rowsOf(const QueryTile &tile) {
    return tile.rows(problem_, b_.rowIndices(warp_ * warpRows, warpRows, fragment));
  }
  Variables running() { return {step_, block_.word, weights_, values_, softmax_.variables()}; }

  const HopperPipeline &p_;
  KernelBuilder &b_;
  const AttentionProblem &problem_;
  const HopperSchedule &schedule_;
  Val warp_, group_;
  Val tileStep_, step_;
  KeyBlock block_;
  Val query_, weights_, values_;
  Softmax softmax_;
};

} // namespace

void emitConsumer(const HopperPipeline &pipeline, Val warp) { Consumer(pipeline, warp).run(); }

} // namespace treadle
