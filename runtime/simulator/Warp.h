// A warp: its registers, and where each of its lanes is in the code.
#pragma once

#include "runtime/simulator/RaceChecker.h"
#include "runtime/simulator/ptx/Program.h"
#include "runtime/simulator/ptx/Type.h"

#include <fmt/format.h>

namespace treadle::runtime::sim {

class Block;

/// What memory and registers hold before they are written: a NaN in every float format.
constexpr int poisonByte = 0xff;

/// One thread's cp.async or bulk copies that are in flight, in batches that end together.
struct CopyQueue {
  struct Batch {
    uint32_t copy;
    uint32_t group;
  };
  std::vector<Batch> batches;
  uint32_t committedGroups = 0;
  bool lastBatchIsOpen = false;
};

/// A warp's view of its warpgroup's wgmma operations, which are numbered from 1.
struct MatrixQueue {
  struct Use {
    /// The last operation that uses the register, and its line.
    uint32_t operation = 0;
    uint32_t line = 0;
    bool accumulates = false;
    /// One more than `fences` was when another instruction last wrote it.
    uint32_t writtenBeforeFence = 0;
  };
  /// By register row. Empty until the warp first fences.
  std::vector<Use> uses;
  /// What has happened once an operation has ended: it, and all that the four warps did before it.
  struct Ending {
    uint32_t operation = 0;
    History history;
  };
  Ending last;
  /// Of each committed group that has not been waited for.
  std::vector<Ending> groups;
  uint32_t issued = 0;
  uint32_t retired = 0;
  uint32_t fences = 0;
};

/// What lanes wait for, as a format and its arguments: the text is needed only in a deadlock.
struct Awaited {
  const char *format = "";
  uint32_t first = 0;
  uint32_t second = 0;
};

class Warp {
public:
  /// A warp's part in a barrier or wgmma that several warps execute together.
  enum class Meeting : uint8_t { None, Waiting, Released };

  Warp(Block &block, int index) : block_(block), index_(index) {}

  Block &block() const { return block_; }
  int index() const { return index_; }

  void start();
  /// Executes up to `steps` instructions. False if none could complete.
  bool run(int steps);
  Mask liveLanes() const { return live_; }
  /// Lets lanes go on that wait only to reconverge. False if there are none.
  bool abandonJoins();
  std::string describeWaits() const;

  // Control flow. Lanes that an instruction passes to none of these go on to the next.
  void jump(Mask lanes, uint32_t target);
  void exit(Mask lanes);
  /// The lanes execute this instruction again after the block's next event.
  void stall(Mask lanes, Awaited awaited);
  /// True if all live `members` are here. If not, the lanes that are here wait for them.
  bool gather(Mask members);
  /// Ends the warp's turn, so that a polling loop lets others run.
  void yield() { steps_ = 0; }
  Mask activeLanes() const { return active_; }
  const Instruction &instruction() const { return *instruction_; }

  const Row &row(const Operand &operand) const {
    return (operand.constant ? constants_ : registers_.data())[operand.row];
  }
  Row &target(const Operand &operand) { return registers_[operand.row]; }
  uint64_t get(const Operand &operand, int lane) const {
    const Row *rows = &row(operand);
    return rows[0][lane] | (operand.wide ? uint64_t{rows[1][lane]} << 32 : 0);
  }
  void set(const Operand &operand, int lane, uint64_t value) {
    registers_[operand.row][lane] = static_cast<uint32_t>(value);
    if (operand.wide)
      registers_[operand.row + 1][lane] = static_cast<uint32_t>(value >> 32);
  }
  /// Values are extended from their type to 64 bits.
  Lanes<uint64_t> read(const Operand &operand, Type type) const;
  void write(const Operand &operand, Type type, const Lanes<uint64_t> &values, Mask mask);
  void writeRow(uint32_t row, const Row &values, Mask mask);
  Mask predicate(const Operand &operand) const;
  void setPredicate(const Operand &operand, Mask values, Mask mask);
  std::byte *localMemory(int lane);

  /// Faults if a wgmma in flight uses the register.
  void requireIdle(const Operand &operand) const;
  void noteWrite(const Operand &operand);

  Moment now() const { return {agent_, history.seen.at(agent_)}; }
  /// Hands the warp's history to a barrier. What it does afterwards is not part of that.
  void release(History &into);
  void fenceProxy();

  /// Throws an Error that names the current instruction and the thread.
  template <typename... Args>
  [[noreturn]] void fault(int lane, fmt::format_string<const Args &...> format,
                          const Args &...args) const {
    report(lane, {fmt::vformat(format, fmt::make_format_args(args...))});
  }
  [[noreturn]] void report(int lane, const Conflict &conflict) const {
    reportAt(instruction_->line, lane, conflict);
  }
  [[noreturn]] void reportAt(uint32_t line, int lane, const Conflict &conflict) const;

  History history;
  Lanes<CopyQueue> copies, bulkCopies;
  MatrixQueue matrices;
  Meeting meeting = Meeting::None;
  /// The lanes whose carry flag is set.
  Mask carries = 0;
  /// The result of the bar.red that released the warp.
  uint32_t barrierVotes = 0;
  /// How many phases of the cluster's barrier it has arrived at.
  uint32_t clusterArrivals = 0;
  /// Per thread, as setmaxnreg leaves it.
  int registerAllowance = 0;

private:
  enum class State : uint8_t { Ready, Gathering, Stalled };

  /// Lanes at one instruction.
  struct Path {
    uint32_t pc = 0;
    Mask lanes = 0;
    State state = State::Ready;
    uint64_t stalledAtEvent = 0;
    Awaited awaited;
  };

  /// Lanes that parted and wait for each other at `pc`, as ptxas arranges on the GPU.
  struct Join {
    uint32_t pc;
    Mask lanes;
  };

  bool takeNextPath();
  bool runPath();
  void execute(const Instruction &instruction);
  void divert(const Path &path, uint32_t join);
  void addPath(const Path &path);
  bool isHeld(const Path &path) const;
  bool othersWaitAt(uint32_t pc) const;

  Block &block_;
  int index_;
  Agent agent_ = 0;
  const Row *constants_ = nullptr;
  std::vector<Row> registers_;
  std::vector<std::byte> local_;

  std::vector<Path> paths_;
  std::vector<Join> joins_;
  Mask live_ = 0;
  /// The path that is running is not in `paths_`.
  uint32_t pc_ = 0;
  Mask active_ = 0;
  Mask waiting_ = 0;
  const Instruction *instruction_ = nullptr;
  int steps_ = 0;
};

} // namespace treadle::runtime::sim
