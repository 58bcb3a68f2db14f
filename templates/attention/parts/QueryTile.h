// The rows of Q that a block works on.
#pragma once

#include "templates/attention/parts/Requests.h"
#include "templates/regions/Expression.h"

namespace treadle::templates {

/// Some rows of a tile. Each member is a column, or a scalar where all rows agree.
struct QueryRows {
  Val token, head, valid;
  /// The request's and these rows' coordinates.
  Bindings bindings;
};

/// The rows of `pack` neighbouring heads are numbered token by token: row r is token r / pack of
/// head firstHead + r % pack. A tile is a run of them.
struct QueryTile {
  Request request;
  Val firstHead;
  /// May be negative: such rows, like those past the end, are not valid.
  Val firstToken;
  /// Of the tile's first row among the first token's. Not 0 only if `pack` does not divide a tile.
  Val firstSlot;
  int pack;
  /// If not 0, the rows past this many tokens are left idle.
  int mostTokens = 0;

  /// The first token that is not the tile's to work on.
  Val endToken(const AttentionProblem &problem) const {
    if (problem.listsKeys())
      return firstToken + 1;
    return mostTokens == 0 ? request.qLen : min(firstToken + mostTokens, request.qLen);
  }
  Val kvHead(const AttentionProblem &problem) const { return firstHead / problem.groupSize(); }
  /// `indices` count from the tile's first row.
  QueryRows rows(const AttentionProblem &problem, Val indices) const;
  /// The box of heads and tokens that the first `count` rows lie in.
  Bindings box(const AttentionProblem &problem, int count) const;
  /// Rows in Q or in the output.
  GlobalRows in(KernelBuilder &b, const AttentionProblem &problem, const HeadsTensor &tensor,
                const QueryRows &rows) const;
};

Bindings bindingsOf(const Request &request);

/// The box of some heads and tokens of a request, both ends included.
Bindings boxOf(const Request &request, std::pair<Val, Val> heads, std::pair<Val, Val> tokens);

} // namespace treadle::templates
