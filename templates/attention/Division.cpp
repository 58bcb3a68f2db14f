#include "templates/attention/Division.h"

#include <fmt/format.h>

namespace treadle {
namespace {

/// At least `amount / divisor`, rounded up, and exactly that while their product is below 2^30. It
/// takes a tenth of a microsecond less than a division.
Val quotientOrMore(KernelBuilder &b, Val amount, const Formula &divisor) {
  const Val inverse = b.param64(fmt::format("{} / {} + 1", int64_t{1} << 31, divisor));
  const Val raised = amount + b.param64(divisor + " - 1");
  return (raised >> 31) * inverse + ((raised & INT32_MAX) * inverse >> 31);
}

} // namespace

Division::Division(const AttentionProblem &problem, const DecodeSchedule &schedule)
    : schedule_(schedule) {
  const int together = schedule.headsTogether;
  blocks_ = fmt::format("max($sms * {}, {})", schedule.blocksPerSm, together);
  tiles_ = fmt::format("max({} * {}, 1)", problem.batch(), problem.k.heads / together);
  teamsShare_ = schedule.teams == 1 ? "0"
                                    : fmt::format("(batch_invariant == 0 && {} <= {} / {})", tiles_,
                                                  blocks_, together);
  spans_ = fmt::format("({} * ({} ? 1 : {}) / {})", blocks_, teamsShare_, schedule.teams, together);
}

/// Equally long requests need no splits if a span is a whole number of tiles, which is worth
/// leaving some workers idle for.
Val Division::spanOf(KernelBuilder &b, Val total, Val isShort) const {
  constexpr int leastBusyIfLong = 85;
  const Formula each = fmt::format("cdiv({}, {})", tiles_, spans_);
  const Val busy = b.param32(fmt::format("100 * {} / ({} * {})", tiles_, each, spans_));
  const Val isWhole = busy >= select(isShort, b.i32(schedule_.leastBusy),
                                     std::max(schedule_.leastBusy, leastBusyIfLong));
  return max(select(isWhole, quotientOrMore(b, total * b.param32(each), tiles_),
                    quotientOrMore(b, total, spans_)),
             schedule_.leastSpan);
}

} // namespace treadle
