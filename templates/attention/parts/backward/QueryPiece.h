// The fifth product. A sweep of the keys leaves dS^T in shared memory, and each of its 8 warps then
// computes 16 queries by 64 channels of dS K.
#pragma once

#include "templates/attention/parts/backward/SweepTiles.h"

namespace treadle::templates {

struct QueryPiece {
  /// `columns` are the queries in a block.
  QueryPiece(Val warp, int columns) {
    constexpr int warps = pieceOfDQ / QuerySums::groupRows;
    const Val ofGroup = warp / warps * pieceOfDQ, zero = warp.builder().i32(0);
    groupQuery = columns > pieceOfDQ ? ofGroup : zero;
    query = groupQuery + warp % warps * QuerySums::groupRows;
    channel = columns > pieceOfDQ ? zero : ofGroup;
  }

  /// See `tile.add_fragment` for `staging`.
  void add(KernelBuilder &b, const QuerySums &sums, const SweepTile &queries, Val dQ,
           Val staging = {}) const {
    const Val row = queries.first + query;
    const Val address = sums.addressOf(b, queries.request, queries.head, row, channel);
    b.when(row < queries.request.qLen, [&] { b.addFragment(dQ, address, staging); });
  }

  /// The first query of the warp's group of four, and the warp's first query and channel.
  Val groupQuery, query, channel;
};

} // namespace treadle::templates
