#include "runtime/simulator/Block.h"

#include "runtime/Fail.h"
#include "runtime/simulator/Cluster.h"

#include <algorithm>

namespace treadle::runtime::sim {
namespace {

constexpr uint32_t mbarrierBytes = 8;
constexpr uint32_t longestTurn = 256;
/// In turns. Work that is due this late mostly ends because every warp is waiting.
constexpr uint32_t longestDelay = 4096;
/// A warp that polls must not starve the others for ever.
constexpr uint32_t turnsPerMood = 512;

} // namespace

uint32_t Random::below(uint32_t bound) {
  uint64_t z = state_ += 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return static_cast<uint32_t>(((z ^ (z >> 31)) >> 32) * bound >> 32);
}

int Grid::registersAtEntry() const {
  constexpr int registersPerSm = 65536;
  const int bound =
      std::max({kernel.maxThreads, kernel.requiredThreads, static_cast<int>(threads)});
  const int fitting = registersPerSm / bound / std::max(kernel.minBlocksPerSm, 1) / 8 * 8;
  return std::min(fitting, kernel.maxRegisters > 0 ? kernel.maxRegisters : 256);
}

Block::Block(Grid &grid, Cluster &cluster) : grid_(grid), cluster_(cluster) {
  for (int index = 0; index * warpSize < static_cast<int>(grid.threads); ++index)
    warps_.emplace_back(*this, index);
}

void Block::start(uint32_t index) {
  index_ = index;
  firstAgent_ = static_cast<Agent>(index % grid_.clusterSize * agentsPerBlock);
  liveWarps_ = warps_.size();
  turns_ = 0;
  idleWork_ = 0;
  freeRegisters = 0;
  shared_.assign(Kernel::sharedBase + grid_.sharedBytes, std::byte{poisonByte});
  races_.reset(shared_.size());
  namedBarriers_ = {};
  mbarriers_.clear();
  for (Warp &warp : warps_)
    warp.start();
}

bool Block::step() {
  if (turns_++ % turnsPerMood == 0) {
    // Half of the time there is no such warp.
    favourite_ = grid_.random.below(2 * warps_.size());
    laggard_ = grid_.random.below(2 * warps_.size());
  }
  for (size_t i = 0; i < completions_.size();)
    if (completions_[i].due <= turns_)
      complete(i);
    else
      ++i;

  const uint64_t placesWritten = grid_.memory.placesWritten();
  const bool progressed = runSomeWarp();
  if (grid_.memory.placesWritten() != placesWritten)
    idleWork_ = 0;
  if (liveWarps_ == 0) {
    finish();
    return true;
  }
  if (progressed || completions_.empty())
    return progressed;
  complete(grid_.random.below(completions_.size()));
  return true;
}

bool Block::abandonJoins() { return std::ranges::any_of(warps_, &Warp::abandonJoins); }

bool Block::runSomeWarp() {
  const uint32_t count = warps_.size();
  const int steps = static_cast<int>(1 + grid_.random.below(longestTurn));
  const uint64_t events = events_;
  if (favourite_ < count && warps_[favourite_].run(steps))
    return true;
  const uint32_t first = grid_.random.below(count);
  for (uint32_t i = 0; i < count; ++i)
    if (const uint32_t index = (first + i) % count; index != laggard_ && warps_[index].run(steps))
      return true;
  return (laggard_ < count && warps_[laggard_].run(steps)) || events != events_;
}

void Block::warpExited() {
  --liveWarps_;
  for (NamedBarrier &barrier : namedBarriers_)
    barrier.completeIfFull(*this);
  cluster_.completeBarrierIfFull();
}

void Block::charge(const Warp &warp, uint64_t work) {
  idleWork_ += work;
  if (idleWork_ > grid_.idleLimit)
    warp.fault(firstLane(warp.liveLanes()) % warpSize,
               "runaway loop: the block has run for {} steps without writing to a new place in "
               "global memory",
               grid_.idleLimit);
}

void Block::refuseShared(const Warp &warp, int lane, uint32_t address, uint32_t bytes,
                         uint32_t alignment) const {
  if (address % alignment != 0)
    warp.fault(lane, "misaligned shared address {:#x}: it must be a multiple of {}", address,
               alignment);
  warp.fault(lane,
             "out-of-bounds shared access of {} bytes at {:#x}: offset {} of the block's {} bytes",
             bytes, address, int64_t{address} - Kernel::sharedBase, grid_.sharedBytes);
}

std::byte *Block::accessShared(const Warp &warp, int lane, uint32_t address, uint32_t bytes,
                               AccessKind kind) {
  std::byte *data = shared(warp, lane, address, bytes, bytes);
  checkRaces(warp, lane, address, bytes, {kind, warp.now(), warp.instruction().line}, warp.history);
  return data;
}

void Block::checkRaces(const Warp &warp, int lane, uint32_t address, uint32_t bytes,
                       const Access &access, const History &history) {
  if (const std::optional<Conflict> conflict = races_.record(address, bytes, access, history))
    warp.report(lane, *conflict);
}

std::byte *Block::global(const Warp &warp, int lane, uint64_t address, uint32_t bytes,
                         uint32_t alignment, AccessKind kind) {
  const bool writes = kind != AccessKind::Read;
  if ((address & (alignment - 1)) != 0)
    warp.fault(lane, "misaligned global address {:#x}: it must be a multiple of {}", address,
               alignment);
  std::byte *data = grid_.memory.find(address, bytes, writes);
  if (!data)
    warp.fault(lane, "{}", grid_.memory.explain(address, bytes, writes));
  if (!grid_.memory.wasWritable())
    return data;
  const uint32_t cluster = index_ / grid_.clusterSize;
  if (const auto other =
          grid_.races.access(cluster, address, bytes, kind, warp.now(), warp.history.seen))
    warp.fault(lane, "race between {}: this access at {} is not ordered after {} by block {}",
               other->cluster == cluster ? "warps" : "blocks", grid_.memory.placeOf(address),
               other->kind == AccessKind::Read    ? "a read"
               : other->kind == AccessKind::Write ? "a store"
                                                  : "an atomic operation",
               other->cluster * grid_.clusterSize);
  return data;
}

void Block::initMbarrier(const Warp &warp, int lane, uint32_t address, uint32_t count) {
  const auto known = mbarriers_.find(address);
  if (known == mbarriers_.end()) {
    const size_t agent = firstMbarrierAgent + mbarriers_.size();
    if (agent >= agentsPerBlock)
      warp.fault(lane, "the simulator follows at most {} mbarriers in a block", mbarriers_.size());
    accessShared(warp, lane, address, mbarrierBytes, AccessKind::Mbarrier);
    mbarriers_.emplace(address, MbarrierSlot{{warp, this->agent(agent), count, 1}, true});
    return;
  }
  MbarrierSlot &slot = known->second;
  const Moment initialised = slot.barrier.initialised();
  // Several lanes may initialise one barrier at once.
  if (slot.valid && initialised.agent == warp.now().agent && initialised.time == warp.now().time)
    races_.forget(address, mbarrierBytes);
  accessShared(warp, lane, address, mbarrierBytes, AccessKind::Mbarrier);
  const Moment end = slot.barrier.phaseEnd();
  slot = {{warp, end.agent, count, end.time}, true};
}

void Block::invalidateMbarrier(const Warp &warp, int lane, uint32_t address) {
  mbarrier(warp, lane, address);
  mbarriers_.at(address).valid = false;
  races_.forget(address, mbarrierBytes);
}

Mbarrier &Block::mbarrier(const Warp &warp, int lane, uint32_t address) {
  const auto slot = mbarriers_.find(address);
  if (slot == mbarriers_.end() || !slot->second.valid)
    warp.fault(lane, "no mbarrier has been initialised at shared address {:#x}", address);
  if (!warp.history.seen.covers(slot->second.barrier.initialised()))
    warp.fault(lane,
               "shared-memory race: this use of the mbarrier at {:#x} is not ordered after its "
               "mbarrier.init",
               address);
  return slot->second.barrier;
}

void Block::publishMbarriers(const Warp &warp) {
  for (auto &[address, slot] : mbarriers_)
    slot.barrier.published |= slot.barrier.initialised().agent == warp.now().agent;
}

void Block::schedule(Completion completion) {
  completion.barrier->dependOn(*completion.issuer.warp);
  constexpr uint32_t delays[] = {1, 16, 256, longestDelay};
  completion.due = turns_ + grid_.random.below(delays[grid_.random.below(std::size(delays))]);
  completions_.push_back(std::move(completion));
}

void Block::complete(size_t index) {
  const Completion completion = std::move(completions_[index]);
  completions_.erase(completions_.begin() + static_cast<ptrdiff_t>(index));
  Mbarrier &barrier = *completion.barrier;
  for (const uint32_t copy : completion.copies)
    races_.endCopy(copy, barrier.phaseEnd());
  if (completion.bytes != 0) {
    barrier.noteCopy(completion.issuer);
    barrier.expectBytes(*this, -completion.bytes);
  } else if (barrier.pendingArrivals() == 0) {
    completion.issuer.blame("the mbarrier gets more arrivals than its count");
  } else {
    barrier.arrive(*this, 1);
  }
}

void Block::finish() {
  for (const Warp &warp : warps_)
    for (int lane = 0; lane < warpSize; ++lane)
      if (!warp.bulkCopies[lane].batches.empty())
        warp.fault(lane, "the block ends while TMA may still read its shared memory: a "
                         "cp.async.bulk.wait_group is missing");
  while (!completions_.empty())
    complete(completions_.size() - 1);
  for (const auto &[address, slot] : mbarriers_)
    if (const Issuer *issuer = slot.barrier.unawaitedCopy())
      issuer->blame("the block ends, but no thread has waited for this TMA copy");
}

void Block::reportDeadlock() const {
  std::string text;
  for (size_t first = 0; first < warps_.size();) {
    const std::string waits = warps_[first].describeWaits();
    size_t end = first + 1;
    while (end < warps_.size() && warps_[end].describeWaits() == waits)
      ++end;
    if (!waits.empty())
      text +=
          fmt::format("\n  threads {} to {} wait{}", first * warpSize, end * warpSize - 1, waits);
    first = end;
  }
  for (uint32_t id = 0; id < namedBarriers_.size(); ++id)
    if (const uint32_t arrived = namedBarriers_[id].arrivedThreads(); arrived != 0)
      text += fmt::format("\n  barrier {}: {} threads have arrived", id, arrived);
  for (const auto &[address, slot] : mbarriers_)
    text += fmt::format("\n  mbarrier {:#x}: phase {} lacks {} arrivals and {} bytes", address,
                        slot.barrier.phase(), slot.barrier.pendingArrivals(),
                        slot.barrier.pendingBytes());
  fail(ErrorKind::Device, "the simulator found a fault in kernel {}, block {}: deadlock{}",
       grid_.kernel.name, index_, text);
}

} // namespace treadle::runtime::sim
