#include "templates/attention/parts/PrefillTiles.h"

namespace treadle::templates {
namespace {

TileLine::Shape shapeOf(const AttentionProblem &problem, int rows, const TileOrder &order) {
  const TileGrid grid(problem, rows, order);
  return {Side::Queries, grid.tokens, grid.packs, order.cacheMegabytes, problem.mostDecodeTokens()};
}

} // namespace

TileGrid::TileGrid(const AttentionProblem &problem, int rows, const TileOrder &order)
    : rows(rows), pack(order.pack), packs(problem.q.heads / pack),
      tokens(problem.listsKeys() ? 1 : rows / pack) {}

QueryTile TileGrid::at(const Request &request, Val column, Val fromLast, Val height) const {
  // Tiles that cannot line up with blocks of keys line up with the request's end instead. The one
  // that is cut short is then the first, which under a causal mask is the cheapest.
  const Val end = llvm::isPowerOf2_32(tokens) ? height * tokens : request.qLen;
  return startingAt(request, column * pack, end - (fromLast + 1) * tokens);
}

QueryTile TileGrid::startingAt(const Request &request, Val firstHead, Val firstToken) const {
  return {request,    firstHead,
          firstToken, firstToken.builder().i32(0),
          pack,       tokens * pack == rows ? 0 : tokens};
}

QueryTile TileGrid::numbered(const Request &request, Val number) const {
  const Val height = heightOf(request), column = number / height;
  return at(request, column, (column + 1) * height - 1 - number, height);
}

Val TileGrid::numberOf(const QueryTile &tile) const {
  return tile.firstHead / pack * heightOf(tile.request) + ceilDiv(tile.firstToken, tokens);
}

PrefillTiles::PrefillTiles(KernelBuilder &b, const AttentionProblem &problem, int rows,
                           const TileOrder &order)
    : TileLine(b, problem, shapeOf(problem, rows, order)), grid_(problem, rows, order) {}

Formula PrefillTiles::mostTiles(const AttentionProblem &problem, int rows, const TileOrder &order) {
  return TileLine::mostTiles(problem, shapeOf(problem, rows, order));
}

QueryTile PrefillTiles::at(Val number) {
  const auto [request, column, fromLast, height] = placeOf(number);
  return grid_.at(request, column, fromLast, height);
}

} // namespace treadle::templates
