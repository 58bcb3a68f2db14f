#include "templates/attention/parts/KeyList.h"

#include "dialect/attn/Queries.h"

namespace treadle::templates {

Val listLength(KernelBuilder &b, const AttentionProblem &problem, const Bindings &request) {
  const Expression list(b, problem.op.getKeys());
  return clamp(list.evaluate(list.result(1), request), 0, b.i32(attn::maxListLength));
}

Val positionsOf(KernelBuilder &b, const AttentionProblem &problem, const QueryTile &tile,
                Val entries) {
  if (!problem.listsKeys())
    return entries;
  Expression list(b, problem.op.getKeys());
  Bindings bindings = tile.rows(problem, b.i32(0)).bindings;
  list.hoist(bindings);
  bindings.coordinates[attn::Coordinate::Entry] = entries;
  const Val length = listLength(b, problem, bindingsOf(tile.request));
  return b.map([&] {
    const Val position = list.evaluate(list.result(0), bindings);
    return select(inRange(entries, length) && inRange(position, tile.request.kvLen), position, -1);
  });
}

Val positionsOfColumns(KernelBuilder &b, const AttentionProblem &problem, const QueryTile &tile,
                       Val first, int count) {
  const Val entries = b.columnIndices(first, roundUp(count, tile::warpSize), columnPerLane);
  return b.spread(positionsOf(b, problem, tile, entries), count, fragment);
}

} // namespace treadle::templates
