#include "runtime/simulator/Warp.h"

#include "runtime/Fail.h"
#include "runtime/simulator/Block.h"

#include <algorithm>
#include <cstring>

namespace treadle::runtime::sim {
namespace {

/// With these as data, a loop over lanes needs no shift by a variable, and so vectorises.
constexpr Row laneBits = [] {
  Row bits{};
  for (int lane = 0; lane < warpSize; ++lane)
    bits[lane] = laneBit(lane);
  return bits;
}();

} // namespace

void Warp::start() {
  const Grid &grid = block_.grid();
  const Kernel &kernel = grid.kernel;
  constants_ = kernel.constants.data();
  Row poison;
  std::memset(&poison, poisonByte, sizeof poison);
  registers_.assign(kernel.registerRows, poison);
  local_.assign(size_t{kernel.localBytes} * warpSize, std::byte{poisonByte});
  for (const SpecialRegister &special : kernel.specials)
    for (int lane = 0; lane < warpSize; ++lane)
      registers_[special.row][lane] = special.value(*this, lane);

  const uint32_t lanes = grid.threads - index_ * warpSize;
  live_ = lanes >= warpSize ? allLanes : laneBit(static_cast<int>(lanes)) - 1;
  paths_.assign(1, {.lanes = live_});
  joins_.clear();
  history = {};
  agent_ = block_.agent(index_);
  history.seen.advance({agent_, 1});
  clusterArrivals = 0;
  copies = bulkCopies = {};
  matrices = {};
  meeting = Meeting::None;
  carries = 0;
  registerAllowance = grid.registersAtEntry();
}

bool Warp::run(int steps) {
  bool progressed = false;
  for (steps_ = steps; (steps_ > 0 || !progressed) && takeNextPath();)
    progressed |= runPath();
  return progressed;
}

/// Takes the runnable path that is earliest in the code.
bool Warp::takeNextPath() {
  while (true) {
    std::erase_if(joins_, [&](const Join &join) {
      const Mask lanes = join.lanes & live_;
      return std::ranges::any_of(paths_,
                                 [&](const Path &path) { return (lanes & ~path.lanes) == 0; });
    });
    auto best = paths_.end();
    bool anyStalled = false;
    for (auto path = paths_.begin(); path != paths_.end(); ++path) {
      if (path->state == State::Stalled && path->stalledAtEvent == block_.events())
        anyStalled = true;
      else if (path->state != State::Gathering && !isHeld(*path) &&
               (best == paths_.end() || path->pc < best->pc))
        best = path;
    }
    if (best != paths_.end()) {
      pc_ = best->pc;
      active_ = best->lanes;
      paths_.erase(best);
      return true;
    }
    if (anyStalled || !abandonJoins())
      return false;
  }
}

bool Warp::runPath() {
  const Instruction *code = block_.grid().kernel.code.data();
  const Mask lanes = active_;
  const bool alone = paths_.empty();
  int executed = 0;
  waiting_ = 0;
  do {
    execute(code[pc_]);
    ++pc_;
    ++executed;
  } while (--steps_ > 0 && active_ == lanes && (alone || !othersWaitAt(pc_)));
  if (active_ != 0)
    addPath({pc_, active_});
  block_.charge(*this, executed);
  return executed > 1 || waiting_ != lanes;
}

void Warp::execute(const Instruction &instruction) {
  instruction_ = &instruction;
  const Mask mask = instruction.guarded ? active_ & predicate(instruction.guard) : active_;
  if (mask == 0)
    return;
  if (instruction.aligned) {
    if (!gather(allLanes))
      return;
    if (mask != active_)
      fault(firstLane(mask), "the whole warp must execute this, but only lanes {:#010x} do", mask);
  }
  if (matrices.retired != matrices.issued && !instruction.tracksRegisters)
    for (const Operand &operand : instruction.operands)
      requireIdle(operand);
  instruction.action(*this, instruction, mask);
}

bool Warp::isHeld(const Path &path) const {
  return std::ranges::any_of(joins_, [&](const Join &join) {
    return join.pc == path.pc && (join.lanes & path.lanes) != 0;
  });
}

bool Warp::othersWaitAt(uint32_t pc) const {
  return std::ranges::find(paths_, pc, &Path::pc) != paths_.end() ||
         std::ranges::find(joins_, pc, &Join::pc) != joins_.end();
}

bool Warp::abandonJoins() {
  return std::erase_if(joins_, [&](const Join &join) {
           return std::ranges::find(paths_, join.pc, &Path::pc) != paths_.end();
         }) != 0;
}

void Warp::addPath(const Path &path) {
  const auto other = std::ranges::find(paths_, path.pc, &Path::pc);
  if (other == paths_.end())
    paths_.push_back(path);
  else
    *other = {path.pc, other->lanes | path.lanes};
}

void Warp::divert(const Path &path, uint32_t join) {
  if (path.lanes != active_ && join != Instruction::nowhere &&
      std::ranges::none_of(joins_, [&](const Join &known) {
        return known.pc == join && (active_ & ~known.lanes) == 0;
      }))
    joins_.push_back({join, active_});
  active_ &= ~path.lanes;
  addPath(path);
}

void Warp::jump(Mask lanes, uint32_t target) { divert({target, lanes}, instruction_->join); }

void Warp::exit(Mask lanes) {
  active_ &= ~lanes;
  live_ &= ~lanes;
  for (Path &path : paths_)
    if (path.state == State::Gathering)
      path.state = State::Ready;
  if (live_ == 0)
    block_.warpExited();
}

void Warp::stall(Mask lanes, Awaited awaited) {
  waiting_ |= lanes;
  divert({pc_, lanes, State::Stalled, block_.events(), awaited}, pc_ + 1);
}

bool Warp::gather(Mask members) {
  const Mask missing = members & live_ & ~active_;
  if (missing == 0)
    return true;
  waiting_ |= active_;
  divert({pc_, active_, State::Gathering, 0, {"lanes {:#010x} of the same warp", missing}},
         Instruction::nowhere);
  return false;
}

std::string Warp::describeWaits() const {
  const Grid &grid = block_.grid();
  std::string text;
  for (const Path &path : paths_) {
    const uint32_t line = grid.kernel.code[path.pc].line;
    text += fmt::format(
        "{} for {}\n    PTX line {}: {}",
        path.lanes == live_ ? "" : fmt::format("\n   in lanes {:#010x}", path.lanes),
        fmt::format(fmt::runtime(path.awaited.format), path.awaited.first, path.awaited.second),
        line, grid.program.lineText(line));
  }
  return text;
}

Lanes<uint64_t> Warp::read(const Operand &operand, Type type) const {
  const Row *rows = &row(operand);
  Lanes<uint64_t> values;
  if (type.bits == 64 && operand.wide) {
    for (int lane = 0; lane < warpSize; ++lane)
      values[lane] = rows[0][lane] | uint64_t{rows[1][lane]} << 32;
  } else {
    const uint32_t flip = operand.negated ? 1 : 0;
    for (int lane = 0; lane < warpSize; ++lane)
      values[lane] = type.extend(rows[0][lane] ^ flip);
  }
  return values;
}

void Warp::write(const Operand &operand, Type type, const Lanes<uint64_t> &values, Mask mask) {
  Row words;
  for (int part = 0; part < (operand.wide ? 2 : 1); ++part) {
    for (int lane = 0; lane < warpSize; ++lane)
      words[lane] = static_cast<uint32_t>(type.extend(values[lane]) >> 32 * part);
    writeRow(operand.row + part, words, mask);
  }
  noteWrite(operand);
}

void Warp::writeRow(uint32_t row, const Row &values, Mask mask) {
  Row &to = registers_[row];
  if (mask == allLanes) {
    to = values;
    return;
  }
  Row merged;
  for (int lane = 0; lane < warpSize; ++lane) {
    const uint32_t taken = (mask & laneBits[lane]) != 0 ? ~0U : 0;
    merged[lane] = (values[lane] & taken) | (to[lane] & ~taken);
  }
  to = merged;
}

Mask Warp::predicate(const Operand &operand) const {
  const Row &values = row(operand);
  Mask mask = 0;
  for (int lane = 0; lane < warpSize; ++lane)
    mask |= (0 - (values[lane] & 1)) & laneBits[lane];
  return operand.negated ? ~mask : mask;
}

void Warp::setPredicate(const Operand &operand, Mask values, Mask mask) {
  Row bits;
  for (int lane = 0; lane < warpSize; ++lane)
    bits[lane] = (values & laneBits[lane]) != 0 ? 1 : 0;
  writeRow(operand.row, bits, mask);
}

std::byte *Warp::localMemory(int lane) { return local_.data() + local_.size() / warpSize * lane; }

void Warp::requireIdle(const Operand &operand) const {
  if (operand.constant || matrices.uses.empty())
    return;
  const MatrixQueue::Use &use = matrices.uses[operand.row];
  if (use.operation > matrices.retired)
    report(firstLane(active_),
           {fmt::format("a register is used while it is {} of a wgmma in flight: a "
                        "wgmma.wait_group is missing",
                        use.accumulates ? "the accumulator" : "the A operand"),
            use.line});
}

void Warp::noteWrite(const Operand &operand) {
  if (!matrices.uses.empty())
    matrices.uses[operand.row].writtenBeforeFence = matrices.fences + 1;
}

void Warp::release(History &into) {
  into.join(history);
  history.seen.advance({now().agent, now().time + 1});
}

void Warp::fenceProxy() {
  history.fenced.join(history.seen);
  history.seen.advance({now().agent, now().time + 1});
}

void Warp::reportAt(uint32_t line, int lane, const Conflict &conflict) const {
  const Grid &grid = block_.grid();
  std::string earlier;
  if (conflict.earlierLine != 0)
    earlier = fmt::format("\n  after PTX line {}: {}", conflict.earlierLine,
                          grid.program.lineText(conflict.earlierLine));
  fail(ErrorKind::Device,
       "the simulator found a fault in kernel {}, block {}, thread {}: {}\n  PTX line {}: {}{}",
       grid.kernel.name, block_.index(), index_ * warpSize + lane, conflict.message, line,
       grid.program.lineText(line), earlier);
}

} // namespace treadle::runtime::sim
