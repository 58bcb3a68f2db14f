#pragma once

#include "templates/attention/parts/QueryTile.h"
#include "templates/attention/parts/TileLine.h"
#include "templates/attention/parts/Tiling.h"

namespace treadle::templates {

/// How a request's queries are cut into tiles. Each pack of heads has a column of them.
struct TileGrid {
  TileGrid(const AttentionProblem &problem, int rows, const TileOrder &order);

  Val heightOf(const Request &request) const { return ceilDiv(request.qLen, tokens); }
  /// `fromLast` counts tiles from the end of a column, whose height is `height`.
  QueryTile at(const Request &request, Val column, Val fromLast, Val height) const;
  QueryTile startingAt(const Request &request, Val firstHead, Val firstToken) const;
  /// A request's tiles are numbered column by column.
  QueryTile numbered(const Request &request, Val number) const;
  Val numberOf(const QueryTile &tile) const;

  int rows, pack, packs, tokens;
};

/// The last rows come first: under a causal mask they are the longest, and short tiles even out the
/// end. Ragged requests that decode takes get no tiles.
class PrefillTiles : public TileLine {
public:
  PrefillTiles(KernelBuilder &b, const AttentionProblem &problem, int rows, const TileOrder &order);

  static Formula mostTiles(const AttentionProblem &problem, int rows, const TileOrder &order);
  QueryTile at(Val number);

private:
  TileGrid grid_;
};

} // namespace treadle::templates
