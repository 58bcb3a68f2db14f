#include "templates/attention/parts/UnseenKeys.h"

#include "templates/attention/parts/KeyList.h"
#include "templates/attention/parts/Scoring.h"
#include "templates/attention/parts/survey/MaskSurvey.h"

#include <numeric>

namespace treadle::templates {
namespace {

using attn::Coordinate;

bool keepsAllUpToQuery(mlir::Value keep) {
  using namespace mlir::arith;
  if (auto either = keep.getDefiningOp<OrIOp>())
    return keepsAllUpToQuery(either.getLhs()) || keepsAllUpToQuery(either.getRhs());
  return comparesKeyWithQuery(keep) == CmpIPredicate::sle;
}

Val sees(KernelBuilder &b, const AttentionProblem &problem, QueryRows rows, Val keys) {
  rows.bindings.coordinates[Coordinate::KPos] = keys;
  return b.map(
      [&] { return rows.valid && Expression(b, problem.op.getKeep()).evaluate(rows.bindings); });
}

/// Whether this thread's share of a shared tile is finite.
Val holdsFinite(KernelBuilder &b, Val piece) {
  const Val elements = b.load(piece, copyLayout(piece));
  const bool isNarrow = tile::bytesOf(elements.element()) == 1;
  return b.holdsFinite(isNarrow ? b.convert(elements, b.ir().getF16Type()) : elements);
}

} // namespace

bool mayHaveUnseenKeys(const AttentionProblem &problem) {
  mlir::Region &keep = problem.op.getKeep();
  return !keep.empty() &&
         (problem.listsKeys() || !keepsAllUpToQuery(keep.front().getTerminator()->getOperand(0)));
}

bool mayMeetUnseenKeys(const AttentionProblem &problem) {
  return mayHaveUnseenKeys(problem) && !problem.v.element.isInteger();
}

Val timesSteps(KernelBuilder &b, const AttentionProblem &problem, Val weights, Val steps) {
  if (!mayHaveUnseenKeys(problem))
    return weights * steps;
  return b.map([&] { return select(weights != 0, weights * steps, 0); });
}

Val isSeenByNearest(KernelBuilder &b, const AttentionProblem &problem, const Request &request,
                    Val head, Val key) {
  const QueryTile oneHead{request, head, b.i32(0), b.i32(0), 1};
  const auto seenBy = [&](Val row) { return sees(b, problem, oneHead.rows(problem, row), key); };
  return seenBy(max(key - (request.kvLen - request.qLen), 0)) || seenBy(min(key, request.qLen - 1));
}

Val nearestQueriesSee(KernelBuilder &b, const AttentionProblem &problem, const QueryTile &tile,
                      Val firstKey, int count) {
  if (problem.surveysMask())
    return MaskSurvey(b, problem).showsAllSeen(tile, firstKey, count);
  const Request &request = tile.request;
  const Val end = min(firstKey + count, request.kvLen);
  Val misses = b.boolean(false);
  b.forRange(firstKey, end, tile::warpSize, misses, [&](Val first) {
    const Val key = first + b.lane();
    const Val isSeen = isSeenByNearest(b, problem, request, tile.firstHead, key);
    misses = misses || (key < end && !isSeen);
  });
  b.keepRolled();
  return b.ballot(misses) == 0;
}

void clearUnseenKeys(KernelBuilder &b, const AttentionProblem &problem, const QueryTile &tile,
                     int tileRows, Val firstKey, const HeadsTensor &tensor, Val values) {
  // Small pieces in rolled loops, since the warp has few registers to spare.
  const Layout layout = copyLayout(values);
  const int keys = std::gcd(values.shared().getRows(), 2 * layout.rowStep());
  const int columns = layout.columnStep();
  const auto pieceAt = [&](Val row, Val column) {
    return b.viewColumns(b.viewRows(values, row, keys), column, columns);
  };
  const auto forEachPanel = [&](Val row, const Variables &assigned, auto visit) {
    b.forRange(0, b.i32(tensor.dim), columns, assigned,
               [&](Val column) { visit(pieceAt(row, column)); });
    b.keepRolled();
  };
  const auto unseenAmong = [&](Val row) {
    const Layout pairs{layout.threads, layout.lanes, 1};
    Val seen = b.splat(0.0, keys, pairs.lanes, pairs);
    b.forRange(0, b.i32(tileRows), pairs.lanes, seen, [&](Val first) {
      const QueryRows queries = tile.rows(problem, b.columnIndices(first, pairs.lanes, pairs));
      const Val entries = b.rowIndices(firstKey + row, keys, pairs);
      seen = select(sees(b, problem, queries, positionsOf(b, problem, tile, entries)), 1, seen);
    });
    b.keepRolled();
    return b.reduce(tile::Reduction::Max, seen) == 0;
  };

  const auto clearIfPoisoned = [&](Val row) {
    Val isPoisoned = b.boolean(false);
    forEachPanel(row, isPoisoned,
                 [&](Val piece) { isPoisoned = isPoisoned || !holdsFinite(b, piece); });
    b.when(b.ballot(isPoisoned) != 0, [&] {
      const Val unseen = unseenAmong(row);
      const Val zeros = b.convert(b.splat(0.0, keys, columns, layout), tensor.element);
      forEachPanel(row, {}, [&](Val piece) { b.store(zeros, piece, unseen); });
    });
  };

  // Nearly always there is nothing to find. So the first pass has many loads between two branches.
  const int rows = values.shared().getRows();
  const int stride = std::gcd(rows, 4 * keys);
  Val isFinite = b.boolean(true);
  b.syncWarp();
  b.forRange(0, b.i32(rows), stride, isFinite, [&](Val first) {
    for (int row = 0; row < stride; row += keys)
      for (int column = 0; column < tensor.dim; column += columns)
        isFinite = isFinite && holdsFinite(b, pieceAt(first + row, column));
  });
  b.keepRolled();
  b.when(b.ballot(!isFinite) != 0, [&] {
    b.forRange(0, b.i32(rows), keys, {}, clearIfPoisoned);
    b.keepRolled();
  });
}

} // namespace treadle::templates
