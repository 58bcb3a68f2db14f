#include "runtime/simulator/RaceChecker.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace treadle::runtime::sim {
namespace {

using enum AccessKind;

constexpr Moment never{0, ~uint32_t{0}};

bool isRead(AccessKind kind) { return kind == Read || kind == MatrixRead || kind == TensorRead; }
bool isCopy(AccessKind kind) {
  return kind == CopyWrite || kind == TensorWrite || kind == TensorRead;
}

/// TMA and wgmma go through the async proxy, which sees ordinary writes only after a fence.
bool needsProxyFence(AccessKind earlier, AccessKind later) {
  return (later == MatrixRead || later == TensorWrite || later == TensorRead) && !isRead(earlier) &&
         earlier != TensorWrite;
}

const char *nameOf(AccessKind kind) {
  constexpr const char *names[] = {"read",           "wgmma read", "write",    "atomic",
                                   "cp.async write", "TMA write",  "TMA read", "mbarrier.init"};
  return names[static_cast<int>(kind)];
}

uint16_t byteMask(uint32_t first, uint32_t count) { return ((1U << count) - 1) << first; }

} // namespace

void VectorClock::advance(Moment moment) {
  if (times_.size() <= moment.agent)
    times_.resize(moment.agent + 1);
  times_[moment.agent] = std::max(times_[moment.agent], moment.time);
}

void VectorClock::join(const VectorClock &other) {
  if (times_.size() < other.times_.size())
    times_.resize(other.times_.size());
  for (size_t i = 0; i < other.times_.size(); ++i)
    times_[i] = std::max(times_[i], other.times_[i]);
}

void VectorClock::meet(const VectorClock &other) {
  times_.resize(std::min(times_.size(), other.times_.size()));
  for (size_t i = 0; i < times_.size(); ++i)
    times_[i] = std::min(times_[i], other.times_[i]);
}

void History::join(const History &other) {
  seen.join(other.seen);
  fenced.join(other.fenced);
}

void History::meet(const History &other) {
  seen.meet(other.seen);
  fenced.meet(other.fenced);
}

void RaceChecker::reset(uint32_t bytes) {
  cells_.assign(bytes / cellBytes + 1, 0);
  records_.assign(1, {});
  freeRecords_ = 0;
  copyEnds_.assign(1, never);
}

uint32_t RaceChecker::beginCopy() {
  copyEnds_.push_back(never);
  return copyEnds_.size() - 1;
}

std::optional<Conflict> RaceChecker::record(uint32_t address, uint32_t bytes, const Access &access,
                                            const History &history) {
  for (const uint32_t end = address + bytes; address < end;) {
    const uint32_t first = address % cellBytes;
    const uint32_t count = std::min(cellBytes - first, end - address);
    const uint16_t mask = byteMask(first, count);
    if (const Record *earlier = recordInCell(address / cellBytes, mask, access, history))
      return describe(address - first + std::countr_zero<uint16_t>(mask & earlier->bytes), *earlier,
                      access, history);
    address += count;
  }
  return std::nullopt;
}

void RaceChecker::forget(uint32_t address, uint32_t bytes) {
  for (uint32_t i = cells_[address / cellBytes]; i != 0; i = records_[i].next)
    records_[i].bytes &= ~byteMask(address % cellBytes, bytes);
}

Moment RaceChecker::endOf(const Record &record) const {
  if (isCopy(record.kind))
    return copyEnds_[record.time];
  return record.kind == Mbarrier ? never : Moment{record.agent, record.time};
}

const RaceChecker::Record *RaceChecker::recordInCell(uint32_t cell, uint16_t bytes,
                                                     const Access &access, const History &history) {
  const bool reads = isRead(access.kind);
  for (uint32_t *link = &cells_[cell]; *link != 0;) {
    Record &earlier = records_[*link];
    if ((earlier.bytes & bytes) != 0) {
      bool replaced = false;
      if ((reads && isRead(earlier.kind)) || (access.kind == Atomic && earlier.kind == Atomic)) {
        // A copy may still be reading after its warp's next read.
        replaced = earlier.agent == access.moment.agent &&
                   (!isCopy(earlier.kind) || history.seen.covers(endOf(earlier)));
      } else {
        const bool fenced = needsProxyFence(earlier.kind, access.kind);
        const bool ordered = (fenced ? history.fenced : history.seen).covers(endOf(earlier));
        if (!ordered && !(access.changesNothing && earlier.kind == Write))
          return &earlier;
        // Whatever is ordered after this write is ordered after the earlier access too.
        replaced = ordered && !reads && access.kind != Atomic;
      }
      if (replaced)
        earlier.bytes &= ~bytes;
    }
    if (earlier.bytes != 0) {
      link = &earlier.next;
      continue;
    }
    const uint32_t emptied = std::exchange(*link, earlier.next);
    earlier.next = std::exchange(freeRecords_, emptied);
  }

  if (freeRecords_ == 0) {
    freeRecords_ = records_.size();
    records_.emplace_back();
  }
  const uint32_t index = std::exchange(freeRecords_, records_[freeRecords_].next);
  records_[index] = {cells_[cell], access.moment.time,  access.line,
                     bytes,        access.moment.agent, access.kind};
  cells_[cell] = index;
  return nullptr;
}

Conflict RaceChecker::describe(uint32_t address, const Record &earlier, const Access &access,
                               const History &history) const {
  const char *kind = nameOf(access.kind);
  if (earlier.kind == Mbarrier)
    return {fmt::format("this {} hits the live mbarrier at shared address {:#x}", kind, address),
            earlier.line};
  const bool byGroup = earlier.kind == MatrixRead;
  const std::string other =
      fmt::format("{} by {} {}", nameOf(earlier.kind), byGroup ? "warpgroup" : "warp",
                  earlier.agent % agentsPerBlock - (byGroup ? firstWarpgroupAgent : 0));
  const Moment end = endOf(earlier);
  if (history.seen.covers(end))
    return {fmt::format("missing proxy fence: no fence.proxy.async lies between the {} and this {} "
                        "of shared address {:#x}",
                        other, kind, address),
            earlier.line};
  return {fmt::format("shared-memory race: this {} of address {:#x} is not ordered after the {}{}",
                      kind, address, other,
                      end.time == never.time ? ", which is still in flight" : ""),
          earlier.line};
}

} // namespace treadle::runtime::sim
