#include "templates/attention/parts/WarpAttention.h"

#include "templates/attention/parts/KeyList.h"
#include "templates/attention/parts/LoadQuery.h"
#include "templates/attention/parts/UnseenKeys.h"

namespace treadle::templates {
namespace {

/// The layout in which tile.mma reads or writes beside an operand of this type.
Layout fragmentBeside(const HeadsTensor &operand) {
  return {fragment.threads, fragment.lanes,
          4 / operand.elementBytes() * operand.channelsPerElement()};
}

} // namespace

WarpAttention::WarpAttention(KernelBuilder &b, const Team &team, const AttentionProblem &problem,
                             const WarpTiling &schedule)
    : b_(b), team_(team), problem_(problem), schedule_(schedule),
      warpRows_(schedule.rows / schedule.rowWarps),
      q_(team.alloc(problem.operandType, schedule.rows, problem.k.paddedDim())),
      copies_(b, team, problem, schedule) {
  const Val warp = team.warp();
  firstRow_ = warp % schedule.rowWarps * warpRows_;
  firstChannel_ = warp / (schedule.rowWarps * schedule.keyWarps) % schedule.valueWarps *
                  schedule.channelsPerWarp(problem);
}

QueryRows WarpAttention::rowsOf(const QueryTile &tile) {
  return tile.rows(problem_, b_.rowIndices(firstRow_, warpRows_, fragment));
}

Val WarpAttention::share(const HeadsTensor &tensor, Val buffer, Val slot, Val first,
                         int channels) const {
  const int keys = schedule_.keys / schedule_.keyWarps;
  return b_.viewColumns(b_.viewRows(b_.slot(buffer, slot), keyWarp() * keys, keys),
                        tensor.hasNibbles ? first / 2 : first,
                        channels / tensor.channelsPerElement());
}

Val WarpAttention::dotsOf(Val slot) const {
  const auto queryBeside = [&](const HeadsTensor &keys, int first, int channels) {
    return b_.load(b_.viewColumns(b_.viewRows(q_, firstRow_, warpRows_), first, channels),
                   fragmentBeside(keys));
  };
  const CacheTensors &cache = problem_.kCache;
  const HeadsTensor &keys = problem_.computesK ? problem_.k : cache.stored;
  Val dots;
  if (cache.rest && !problem_.computesK)
    dots = b_.mmaTransposed(queryBeside(*cache.rest, keys.dim, cache.rest->paddedDim()),
                            share(*cache.rest, copies_.rest, slot, 0, cache.rest->paddedDim()));
  const int groups = copies_.steps.ofKeys() ? cache.groups() : 1;
  const int width = keys.paddedDim() / groups;
  for (int group = 0; group < groups; ++group) {
    const Val Q = queryBeside(keys, group * width, width);
    const Val K = share(keys, copies_.k, slot, b_.i32(group * width), width);
    const Val part = keys.hasNibbles ? b_.mmaTransposedNibbles(Q, K) : b_.mmaTransposed(Q, K);
    if (copies_.steps.ofKeys()) {
      const Val steps = copies_.steps.ofKeys(group, slot, keyWarp());
      dots = dots.isAbsent() ? part * steps : fma(part, steps, dots);
    } else {
      dots = dots.isAbsent() ? part : dots + part;
    }
  }
  return dots;
}

Val WarpAttention::addValues(Val P, Val slot, Val values) const {
  const auto add = [&](Val weights, int first, Val sums) {
    const Val V =
        share(problem_.v, copies_.v, slot, firstChannel_ + first, sums.regs().getColumns());
    return problem_.v.hasNibbles ? b_.mmaNibbles(weights, V, sums) : b_.mma(weights, V, sums);
  };
  if (!copies_.steps.ofValues())
    return add(b_.convert(P, problem_.operandType), 0, values);
  const auto weightsOf = [&](Val group) {
    const Val steps = copies_.steps.ofValues(group, slot, keyWarp());
    // In f16, a small step would flush the weights to 0.
    return b_.convert(timesSteps(b_, problem_, P, steps), b_.ir().getBF16Type());
  };
  const CacheTensors &cache = problem_.vCache;
  if (cache.groups() == 1)
    return add(weightsOf(b_.i32(0)), 0, values);
  std::vector<Val> parts;
  for (int first = 0; first < values.regs().getColumns(); first += cache.groupDim)
    parts.push_back(
        add(weightsOf(min((firstChannel_ + first) / cache.groupDim, cache.groups() - 1)), first,
            b_.columns(values, first, cache.groupDim)));
  return b_.join(parts);
}

WarpAttention::Upcoming WarpAttention::start(const QueryTile &tile, KeyBlockWalk &walk) {
  const Upcoming first = copies_.lookUp(tile, walk.next());
  const Layout layout = copyLayout(q_);
  const int rows = layout.rowStep();
  loadQuery(b_, problem_, tile,
            {team_.warp() * rows, b_.i32(schedule_.rows), rows, schedule_.warps() * rows, layout},
            q_);
  return first;
}

Partial WarpAttention::attend(const QueryTile &tile, KeyBlockWalk &walk, Upcoming next,
                              Val readOnce) {
  const int stages = schedule_.stages;
  const int warpKeys = schedule_.keys / schedule_.keyWarps;
  const int channels = schedule_.channelsPerWarp(problem_);
  const Scoring scoring(b_, problem_, rowsOf(tile));
  Weights weights(b_, problem_, warpRows_, schedule_.slack);
  Val values = b_.splat(0.0, warpRows_, channels, fragmentBeside(problem_.v));

  const auto attendBlock = [&](KeyBlock block, Val slot) {
    const Val dots = dotsOf(slot);
    const Val firstKey = block.index() * schedule_.keys + keyWarp() * warpKeys;
    const Scoring ofBlock = [&] {
      if (problem_.listsKeys())
        return scoring.at(positionsOfColumns(b_, problem_, tile, firstKey, warpKeys));
      return schedule_.keyWarps == 1 ? scoring.withBits(block, warpKeys) : scoring;
    }();
    const Val P = weights.weigh(dots, firstKey, block.masked(), ofBlock);
    values = weights.rescale(values);
    values = addValues(ofBlock.thin(P, firstKey), slot, values);
  };

  // Each round starts to load one block, looks up the pages of the next, and works on the oldest in
  // flight, if there is one yet.
  std::vector<Val> inFlight(stages - 1, b_.i32(-1));
  Val slot = b_.i32(0);
  const Variables ahead{walk.variables(), next.variables()};
  b_.doWhile({ahead, inFlight, slot, weights.variables(), values}, [&] {
    const KeyBlock oldest{inFlight.front()};
    const auto nextSlot = [&] { return select(slot == stages - 1, 0, slot + 1); };
    b_.copyWait(stages - 2);
    if (mayMeetUnseenKeys(problem_))
      b_.when(oldest.exists() && oldest.masked(),
              [&] { copies_.clearUnseen(tile, oldest, nextSlot()); });
    team_.sync();
    const KeyBlock newest = next.block;
    b_.when(newest.exists(), ahead, [&] {
      copies_.copy(tile, next, slot, readOnce);
      next = copies_.lookUp(tile, walk.next());
    });
    b_.copyCommit();
    slot = nextSlot();
    std::shift_left(inFlight.begin(), inFlight.end(), 1);
    inFlight.back() = newest.word;

    b_.when(oldest.exists(), {weights.variables(), values}, [&] { attendBlock(oldest, slot); });
    Val more = b_.boolean(false);
    for (const Val &word : inFlight)
      more = more || KeyBlock{word}.exists();
    return more;
  });
  b_.copyWait(0);
  team_.sync();
  return weights.finish(values, scoring);
}

} // namespace treadle::templates
