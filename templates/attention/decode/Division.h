// How decode divides its steps over the GPU. There are two ways, and the lengths decide:
//
//   by the line   each worker takes an equal span of it, which may reach over several tiles
//   by seats      each tile has equally many workers, so none starts twice, but some may be idle
#pragma once

#include "templates/attention/decode/Decode.h"

namespace treadle::templates {

class Division {
public:
  /// Only requests with at most `mostTokens` queries are on the line.
  Division(const AttentionProblem &problem, const DecodeSchedule &schedule,
           const Formula &mostTokens);

  const Formula &blocks() const { return blocks_; }
  /// With few tiles, the teams of a block share a span, and so need fewer splits. With many, each
  /// has its own, and keeps DRAM busy while the other is between tiles.
  const Formula &teamsShare() const { return teamsShare_; }
  /// The steps that each worker takes, of the line's `total`.
  Val spanOf(KernelBuilder &b, Val total, Val isShort) const;

  /// The request may lie past the batch, and the tile past the request's.
  struct Seat {
    Val request, tile, place;
  };
  Seat seatOf(KernelBuilder &b, Val worker) const;
  /// The tiles of one request and head that have seats.
  const Formula &mostTilesOfHead() const { return mostTilesOfHead_; }
  /// If the longest tile has so many steps.
  Val spanOfSeat(KernelBuilder &b, Val longest) const;
  /// Takes the span of each way.
  Val prefersSeats(KernelBuilder &b, Val ofSeat, Val ofLine) const;

private:
  const DecodeSchedule &schedule_;
  Formula blocks_;
  /// The line's tiles, if each request has one for each head or each token has its own.
  Formula tiles_;
  Formula mostTilesOfHead_, tilesOfRequest_;
  /// As if every request were the longest.
  Formula seatedTiles_;
  Formula teamsShare_;
  Formula spans_;
  /// 0 if there are too few workers, or one tile, for which the two ways are the same.
  Formula seatsOfTile_;
};

} // namespace treadle::templates
