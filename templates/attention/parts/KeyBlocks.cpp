#include "templates/attention/parts/KeyBlocks.h"

#include "templates/attention/parts/KeyList.h"
#include "templates/attention/parts/survey/MaskSurvey.h"

namespace treadle::templates {
namespace {

using attn::Coordinate;
using tile::warpSize;

struct Verdict {
  Val maySee;
  Val seesAll;
};

Val lengthIn(const Bindings &box, Side side) {
  return box.coordinates.at(side == Side::Keys ? Coordinate::KvLen : Coordinate::QLen);
}

/// Of a range that is not empty and starts within the request.
Bindings narrowed(Bindings box, BlockRange blocks, BlockSize size) {
  const Val end = min(blocks.end * size.tokens, lengthIn(box, size.side));
  const Val first = blocks.first * size.tokens, last = end - 1;
  box.ranges[size.side == Side::Keys ? Coordinate::KPos : Coordinate::QRow] = {first, last};
  if (size.side == Side::Queries) {
    const Val history = lengthIn(box, Side::Keys) - lengthIn(box, Side::Queries);
    box.ranges[Coordinate::QPos] = {history + first, history + last};
  }
  return box;
}

Verdict judge(const Expression &bounds, const Bindings &box) {
  const std::vector<Val> results = bounds.evaluateAll(box);
  return {results[0], results[1]};
}

/// By the survey, in a call that has one.
Verdict judgeBest(KernelBuilder &b, const AttentionProblem &problem, const Expression &bounds,
                  const Bindings &box) {
  if (!problem.surveysMask())
    return judge(bounds, box);
  const MaskSurvey survey(b, problem);
  Verdict verdict{b.boolean(true), b.boolean(false)};
  b.when(
      survey.exists(), {verdict.maySee, verdict.seesAll},
      [&] { std::tie(verdict.maySee, verdict.seesAll) = survey.judge(box); },
      [&] { verdict = judge(bounds, box); });
  return verdict;
}

BlockRange allBlocks(KernelBuilder &b, const Bindings &box, BlockSize size) {
  return {b.i32(0), ceilDiv(lengthIn(box, size.side), size.tokens)};
}

} // namespace

BlockRange visibleBlocks(KernelBuilder &b, const AttentionProblem &problem, const Bindings &box,
                         BlockSize size) {
  BlockRange all = allBlocks(b, box, size);
  const Expression bounds(b, problem.op.getBounds());
  if (bounds.empty())
    return all;
  const auto maySee = [&](Val first, Val end) {
    return judge(bounds, narrowed(box, {first, end}, size)).maySee;
  };

  BlockRange range = all;
  const Val endsAreVisible = maySee(all.first, b.i32(1)) && maySee(all.end - 1, all.end);
  Val stride = select(endsAreVisible || all.end == 0, 0, 1 << (31 - leadingZeros(all.end | 1)));
  b.loop(
      {range.first, range.end, stride}, [&] { return stride > 0; },
      [&] {
        const Val first = min(range.first + stride, all.end);
        const Val end = max(range.end - stride, 0);
        range.first = select(maySee(all.first, first), range.first, first);
        range.end = select(maySee(end, all.end), range.end, end);
        stride = stride >> 1;
      });
  return {range.first, max(range.first, range.end)};
}

BlockRange blocksToWalk(KernelBuilder &b, const AttentionProblem &problem, const Bindings &box,
                        BlockSize size, Val tight) {
  constexpr int blocksWorthBisecting = 4 * warpSize;
  if (problem.listsKeys())
    return {b.i32(0), ceilDiv(listLength(b, problem, box), size.tokens)};
  BlockRange range = allBlocks(b, box, size);
  b.when(range.end > blocksWorthBisecting || tight, {range.first, range.end},
         [&] { range = visibleBlocks(b, problem, box, size); });
  return range;
}

KeyBlockWalk::KeyBlockWalk(KernelBuilder &b, const AttentionProblem &problem, Bindings box,
                           BlockSize size, BlockRange range, const TableRanges &tables)
    : b_(b), problem_(problem), box_(std::move(box)), bounds_(b, problem.op.getBounds()),
      walksList_(problem.listsKeys()), size_(size), first_(range.first), end_(range.end),
      base_(range.end), visible_(b.i32(0)), masked_(b.i32(0)) {
  box_.tableRanges = &tables;
}

KeyBlockWalk KeyBlockWalk::whole(KernelBuilder &b, const AttentionProblem &problem,
                                 const Bindings &box, BlockSize size, const TableRanges &tables) {
  return {b, problem, box, size, blocksToWalk(b, problem, box, size, b.boolean(false)), tables};
}

KeyBlock KeyBlockWalk::next(Bindings part) {
  part.tableRanges = box_.tableRanges;
  const auto isWhole = [&](Val block) {
    return (block + 1) * size_.tokens <= lengthIn(part, size_.side);
  };
  if (bounds_.empty() || walksList_) {
    base_ = base_ - 1;
    return {select(base_ < first_, -1,
                   KeyBlock::make(base_, walksList_ ? b_.boolean(true) : !isWhole(base_)).word)};
  }
  b_.loop(
      variables(), [&] { return visible_ == 0 && base_ > first_; },
      [&] {
        base_ = base_ - warpSize;
        const Val block = max(base_ + b_.lane(), first_);
        const Verdict verdict =
            judgeBest(b_, problem_, bounds_, narrowed(part, {block, block + 1}, size_));
        visible_ = b_.ballot(verdict.maySee && base_ + b_.lane() >= first_);
        masked_ = b_.ballot(!(verdict.seesAll && isWhole(block)));
      });
  const Val bit = 31 - leadingZeros(visible_ | 1);
  const KeyBlock block = KeyBlock::make(base_ + bit, ((masked_ >> bit) & 1) != 0);
  const Val word = select(visible_ == 0, -1, block.word);
  visible_ = visible_ & ((1 << bit) - 1);
  return {word};
}

} // namespace treadle::templates
