#include "templates/attention/decode/Division.h"

namespace treadle::templates {
namespace {

Formula inverseOf(const Formula &divisor) { return (int64_t{1} << 31) / divisor + 1; }

/// At least `amount / divisor`, rounded up, and exactly that while their product is below 2^30. It
/// takes a tenth of a microsecond less than a division.
Val quotientOrMore(KernelBuilder &b, Val amount, const Formula &divisor) {
  const Val inverse = b.param64(inverseOf(divisor));
  const Val raised = amount + b.param64(divisor - 1);
  return (raised >> 31) * inverse + ((raised & INT32_MAX) * inverse >> 31);
}

/// Rounded down, for numbers whose product is below 2^31.
Val smallQuotient(KernelBuilder &b, Val number, const Formula &divisor) {
  return toI32(toI64(number) * b.param64(inverseOf(divisor)) >> 31);
}

Formula usualTilesOfHead(const AttentionProblem &problem, const DecodeSchedule &schedule) {
  if (!problem.listsKeys())
    return problem.batch();
  return problem.q.outerCount() * problem.q.rowCount() *
         (schedule.rowsOfToken(problem) / schedule.rows);
}

Formula tilesOfLongest(const AttentionProblem &problem, const DecodeSchedule &schedule,
                       const Formula &mostTokens) {
  // No GPU has seats for more.
  constexpr int most = 1 << 12;
  const Formula rows = min(problem.longestQuery(), mostTokens) * schedule.rowsOfToken(problem);
  return max(min(ceilDiv(rows, schedule.rows), most), 1);
}

} // namespace

Division::Division(const AttentionProblem &problem, const DecodeSchedule &schedule,
                   const Formula &mostTokens)
    : schedule_(schedule),
      blocks_(max(Formula::sms() * schedule.blocksPerSm, schedule.headsTogether)),
      tiles_(
          max(usualTilesOfHead(problem, schedule) * (problem.k.heads / schedule.headsTogether), 1)),
      mostTilesOfHead_(tilesOfLongest(problem, schedule, mostTokens)),
      tilesOfRequest_(mostTilesOfHead_ * (problem.k.heads / schedule.headsTogether)),
      seatedTiles_(problem.batch() * tilesOfRequest_),
      teamsShare_(schedule.teams == 1 ? 0
                                      : !AttentionProblem::isBatchInvariant() &&
                                            (problem.listsKeys() ? tiles_ : seatedTiles_) <=
                                                blocks_ / schedule.headsTogether),
      spans_(blocks_ * select(teamsShare_, 1, schedule.teams) / schedule.headsTogether),
      seatsOfTile_(select(!AttentionProblem::isBatchInvariant() && seatedTiles_ > 1,
                          spans_ / max(seatedTiles_, 1), 0)) {}

/// Equally long requests need no splits if a span is a whole number of tiles, which is worth
/// leaving some workers idle for.
Val Division::spanOf(KernelBuilder &b, Val total, Val isShort) const {
  constexpr int leastBusyIfLong = 85;
  const Formula each = ceilDiv(tiles_, spans_);
  const Val busy = b.param32(100 * tiles_ / (each * spans_));
  const Val isWhole = busy >= select(isShort, b.i32(schedule_.leastBusy),
                                     std::max(schedule_.leastBusy, leastBusyIfLong));
  return max(select(isWhole, quotientOrMore(b, total * b.param32(each), tiles_),
                    quotientOrMore(b, total, spans_)),
             schedule_.leastSpan);
}

Division::Seat Division::seatOf(KernelBuilder &b, Val worker) const {
  const Val tile = smallQuotient(b, worker, max(seatsOfTile_, 1));
  const Val request = smallQuotient(b, tile, tilesOfRequest_);
  return {request, tile - request * b.param32(tilesOfRequest_),
          worker - tile * b.param32(seatsOfTile_)};
}

Val Division::spanOfSeat(KernelBuilder &b, Val longest) const {
  return max(quotientOrMore(b, toI64(longest), max(seatsOfTile_, 1)), schedule_.leastSpan);
}

Val Division::prefersSeats(KernelBuilder &b, Val ofSeat, Val ofLine) const {
  // A second start and its merge take as long as this many steps of one team.
  constexpr int secondStart = 6;
  return b.param32(seatsOfTile_) != 0 &&
         ofSeat <=
             ofLine + select(b.param32(teamsShare_) != 0, 2 * secondStart, b.i32(secondStart));
}

} // namespace treadle::templates
