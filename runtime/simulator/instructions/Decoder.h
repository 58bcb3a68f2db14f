// Turns one instruction's mnemonic and operands into the action that executes it.
#pragma once

#include "runtime/simulator/ptx/Program.h"
#include "runtime/simulator/ptx/Type.h"

#include <span>

namespace treadle::runtime::sim {

class Tokens;

/// Each modifier must be taken by whoever decodes the opcode, or the instruction is refused.
class Decoder {
public:
  using Names = std::initializer_list<std::string_view>;

  /// `groups` has the number of elements in each operand.
  Decoder(const Tokens &tokens, const Kernel &kernel, std::string_view mnemonic,
          std::span<const int> groups, Instruction &instruction);

  void decode();

  std::string_view opcode() const { return opcode_; }
  bool has(std::string_view modifier) const;
  bool take(std::string_view modifier);
  void require(std::string_view modifier);
  /// The index in `names` of the modifier taken, or -1.
  int takeOneOf(Names names);
  int requireOneOf(Names names);
  /// The same, but takes whichever of them the mnemonic has first.
  int requireFirstOf(Names names);
  void ignore(Names names);
  /// Takes the first modifier that starts with `prefix`, and returns the rest of it.
  std::optional<std::string_view> takePrefixed(std::string_view prefix);
  bool hasType() const;
  bool hasFloatType() const;
  /// Takes the first type that is left.
  Type takeType();
  /// Memory orders and scopes. Threads run one at a time, so every access is sequentially
  /// consistent.
  void ignoreOrdering();
  /// Returns whether there is a cache policy, which is one more operand.
  bool takeCacheHints();
  Space takeSpace();

  int operandCount() const { return static_cast<int>(groups_.size()); }
  /// 0 if there is no such operand.
  int elementsOf(int operand) const { return operand < operandCount() ? groups_[operand] : 0; }
  /// Refuses the instruction unless its operands have these numbers of elements. Zeros are skipped.
  void expectOperands(std::initializer_list<int> elements) const;
  void expectScalars(int count) const;
  /// The first `count` elements are written.
  void expectResults(int count) const;
  /// The value of an element that must be a constant.
  int64_t immediate(size_t element) const;

  Instruction &instruction() const { return instruction_; }
  [[noreturn]] void refuse(std::string_view why) const;

private:
  const Tokens &tokens_;
  const Kernel &kernel_;
  std::string_view opcode_;
  std::vector<std::string_view> modifiers_;
  std::span<const int> groups_;
  Instruction &instruction_;
};

struct Opcode {
  std::string_view name;
  Action (*decode)(Decoder &);
};

/// Decodes by the entry of `table` for the opcode. The action is empty if there is none.
Action decodeBy(std::span<const Opcode> table, Decoder &decoder);

// The families of instructions, one to a file. Each gives an empty action for the others' opcodes.
Action decodeFloat(Decoder &decoder);
Action decodeInteger(Decoder &decoder);
Action decodeCompare(Decoder &decoder);
Action decodeConvert(Decoder &decoder);
Action decodeControl(Decoder &decoder);
Action decodeMemory(Decoder &decoder);
Action decodeCollective(Decoder &decoder);
Action decodeBarrier(Decoder &decoder);
Action decodeCopy(Decoder &decoder);
Action decodeMatrix(Decoder &decoder);
Action decodeWgmma(Decoder &decoder);

} // namespace treadle::runtime::sim
