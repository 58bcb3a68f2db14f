#include "templates/attention/parts/WarpAttention.h"

#include "templates/attention/parts/KeyList.h"
#include "templates/attention/parts/LoadQuery.h"
#include "templates/attention/parts/RowClause.h"
#include "templates/attention/parts/UnseenKeys.h"

namespace treadle::templates {
namespace {

int valueColumns(const AttentionProblem &problem, const WarpTiling &schedule) {
  return schedule.channelsPerWarp(problem) * schedule.valueWarps;
}

int keyColumns(const AttentionProblem &problem, const WarpTiling &schedule) {
  return std::max(problem.k.paddedDim(),
                  problem.valuesInKeys() ? valueColumns(problem, schedule) : 0);
}

/// The layout in which tile.mma reads or writes beside an operand of this type.
Layout fragmentBeside(const HeadsTensor &operand) {
  return {fragment.threads, fragment.lanes, operand.elementBytes() == 1 ? 4 : 2};
}

} // namespace

WarpAttention::WarpAttention(KernelBuilder &b, const Team &team, const AttentionProblem &problem,
                             const WarpTiling &schedule)
    : b_(b), team_(team), problem_(problem), schedule_(schedule),
      warpRows_(schedule.rows / schedule.rowWarps),
      q_(team.alloc(problem.operandType, schedule.rows, problem.q.paddedDim())),
      k_(team.alloc(problem.k.element, schedule.keys, keyColumns(problem, schedule),
                    schedule.stages)),
      v_(problem.valuesInKeys() ? k_
                                : team.alloc(problem.v.element, schedule.keys,
                                             valueColumns(problem, schedule), schedule.stages)) {
  const Val warp = team.warp();
  firstRow_ = warp % schedule.rowWarps * warpRows_;
  keyWarp_ = warp / schedule.rowWarps % schedule.keyWarps;
  firstChannel_ = warp / (schedule.rowWarps * schedule.keyWarps) % schedule.valueWarps *
                  schedule.channelsPerWarp(problem);
}

QueryRows WarpAttention::rowsOf(const QueryTile &tile) {
  return tile.rows(problem_, b_.rowIndices(firstRow_, warpRows_, fragment));
}

bool WarpAttention::copiesFromOnePage() const {
  return !problem_.listsKeys() && problem_.pageSize % (schedule_.keys / schedule_.warps()) == 0;
}

Val WarpAttention::firstCopiedKey(KeyBlock block) {
  return block.index() * schedule_.keys + team_.warp() * (schedule_.keys / schedule_.warps());
}

Val WarpAttention::copiedRows(Val buffer, Val slot) {
  const int rows = schedule_.keys / schedule_.warps();
  return b_.viewRows(b_.slot(buffer, slot), team_.warp() * rows, rows);
}

WarpAttention::Upcoming WarpAttention::advance(const QueryTile &tile, KeyBlockWalk &walk) {
  const KeyBlock block = walk.next();
  Val key = firstCopiedKey(block);
  if (!copiesFromOnePage())
    key = b_.rowIndices(key, schedule_.keys / schedule_.warps(), copyLayout(k_));
  if (!problem_.listsKeys())
    return {block, {b_, problem_, tile.request.index, key}};
  key = positionsOf(b_, problem_, tile, key);
  return {block, {b_, problem_, tile.request.index, key}, {key}};
}

GlobalRows WarpAttention::rowsAt(const QueryTile &tile, const HeadsTensor &tensor, Val outer,
                                 Val row, Val key) {
  const Val head = tile.kvHead(problem_);
  return problem_.rows(b_, tensor, outer, row, head,
                       problem_.listsKeys() ? key >= 0 : key < tile.request.kvLen);
}

Val WarpAttention::rowOf(const Request &request, Val key) const {
  return problem_.k.hasPages() ? key % problem_.pageSize : request.kvStart + key;
}

void WarpAttention::gatherKeys(const QueryTile &tile, const HeadsTensor &tensor,
                               mlir::Region &clause, Val first, Val target) {
  const Layout layout = copyLayout(target);
  const int columns = roundUp(target.shared().getColumns(), layout.columnStep());
  b_.forRange(0, b_.i32(target.shared().getRows()), layout.rowStep(), {}, [&](Val offset) {
    const Val key =
        positionsOf(b_, problem_, tile, b_.rowIndices(first + offset, layout.rowStep(), layout));
    const Val outer = PageLookup(b_, problem_, tile.request.index, key).outer();
    const GlobalRows source = rowsAt(tile, tensor, outer, rowOf(tile.request, key), key);
    if (clause.empty()) {
      const Val elements =
          b_.gather(source, b_.regs(tensor.element, layout.rowStep(), columns, layout));
      return b_.store(elements, b_.viewRows(target, offset, layout.rowStep()));
    }
    Bindings bindings = bindingsOf(tile.request);
    bindings.coordinates.insert(
        {{attn::Coordinate::KHead, tile.kvHead(problem_)}, {attn::Coordinate::KPos, key}});
    b_.forRange(0, b_.i32(columns), layout.columnStep(), {}, [&](Val column) {
      const Val elements =
          applyRowClause(b_, {b_, clause}, bindings, source, tensor.storedElement,
                         b_.columnIndices(column, layout.columnStep(), layout), layout);
      b_.store(b_.convert(elements, tensor.element),
               b_.viewColumns(b_.viewRows(target, offset, layout.rowStep()), column,
                              layout.columnStep()));
    });
    b_.keepRolled();
  });
  if (!clause.empty())
    b_.keepRolled();
}

void WarpAttention::copyKeys(const QueryTile &tile, const Upcoming &next, Val slot, Val readOnce) {
  const int rows = schedule_.keys / schedule_.warps();
  const Val first = firstCopiedKey(next.block);
  const auto copy = [&](const HeadsTensor &tensor, mlir::Region &clause, Val buffer) {
    const Val target = copiedRows(buffer, slot);
    if (!problem_.aligned || !clause.empty())
      return gatherKeys(tile, tensor, clause, first, target);
    const Layout layout = copyLayout(target);
    const Val key =
        problem_.listsKeys() ? next.positions.front() : b_.rowIndices(first, rows, layout);
    const Val row = copiesFromOnePage() ? b_.rowIndices(rowOf(tile.request, first), rows, layout)
                                        : rowOf(tile.request, key);
    b_.copyRows(rowsAt(tile, tensor, next.pages.outer(), row, key), target, readOnce);
  };
  copy(problem_.k, problem_.op.getKey(), k_);
  if (!problem_.valuesInKeys())
    copy(problem_.v, problem_.op.getValue(), v_);
}

WarpAttention::Upcoming WarpAttention::start(const QueryTile &tile, KeyBlockWalk &walk) {
  const Upcoming first = advance(tile, walk);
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
    const auto share = [&](Val buffer, Val first, int columns) {
      return b_.viewColumns(b_.viewRows(b_.slot(buffer, slot), keyWarp_ * warpKeys, warpKeys),
                            first, columns);
    };
    const Val query = b_.load(b_.viewRows(q_, firstRow_, warpRows_), fragmentBeside(problem_.k));
    const Val dots = b_.mmaTransposed(query, share(k_, 0, problem_.k.paddedDim()));
    const Val firstKey = block.index() * schedule_.keys + keyWarp_ * warpKeys;
    const Scoring ofBlock = [&] {
      if (problem_.listsKeys())
        return scoring.at(positionsOfColumns(b_, problem_, tile, firstKey, warpKeys));
      return schedule_.keyWarps == 1 ? scoring.withBits(block, warpKeys) : scoring;
    }();
    const Val P = weights.weigh(dots, firstKey, block.masked(), ofBlock);
    values = weights.rescale(values);
    values = b_.mma(b_.convert(ofBlock.thin(P, firstKey), problem_.operandType),
                    share(v_, firstChannel_, channels), values);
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
      b_.when(oldest.exists() && oldest.masked(), [&] {
        clearUnseenKeys(b_, problem_, tile, schedule_.rows, firstCopiedKey(oldest), problem_.v,
                        copiedRows(v_, nextSlot()));
      });
    team_.sync();
    const KeyBlock newest = next.block;
    b_.when(newest.exists(), ahead, [&] {
      copyKeys(tile, next, slot, readOnce);
      next = advance(tile, walk);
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
