#include "runtime/simulator/instructions/Decoder.h"

#include "runtime/simulator/ptx/Tokens.h"

#include <algorithm>

namespace treadle::runtime::sim {

Decoder::Decoder(const Tokens &tokens, const Kernel &kernel, std::string_view mnemonic,
                 std::span<const int> groups, Instruction &instruction)
    : tokens_(tokens), kernel_(kernel), opcode_(mnemonic.substr(0, mnemonic.find('.'))),
      groups_(groups), instruction_(instruction) {
  for (size_t dot = opcode_.size(); dot < mnemonic.size();) {
    modifiers_.push_back(mnemonic.substr(dot + 1, mnemonic.find('.', dot + 1) - dot - 1));
    dot += modifiers_.back().size() + 1;
  }
}

void Decoder::decode() {
  // Float comes before Integer, which takes every `add` that is offered to it.
  for (const auto family :
       {decodeControl, decodeFloat, decodeInteger, decodeCompare, decodeConvert, decodeMemory,
        decodeCollective, decodeBarrier, decodeCopy, decodeMatrix, decodeWgmma}) {
    instruction_.action = family(*this);
    if (!instruction_.action)
      continue;
    if (!modifiers_.empty())
      refuse("unknown modifier ." + std::string(modifiers_.front()));
    return;
  }
  refuse("unknown opcode " + std::string(opcode_));
}

bool Decoder::has(std::string_view modifier) const {
  return std::ranges::find(modifiers_, modifier) != modifiers_.end();
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end())
    return false;
  modifiers_.erase(found);
  return true;
}

void Decoder::require(std::string_view modifier) { requireOneOf({modifier}); }

int Decoder::takeOneOf(Names names) {
  for (size_t i = 0; i < names.size(); ++i)
    if (take(names.begin()[i]))
      return static_cast<int>(i);
  return -1;
}

int Decoder::requireOneOf(Names names) {
  const int index = takeOneOf(names);
  if (index < 0) {
    std::string why = "it knows this opcode only with";
    for (const std::string_view name : names)
      why.append(name == *names.begin() ? " ." : " or .").append(name);
    refuse(why);
  }
  return index;
}

int Decoder::requireFirstOf(Names names) {
  const auto first = std::ranges::find_first_of(modifiers_, names);
  if (first == modifiers_.end())
    return requireOneOf(names);
  const auto index = static_cast<int>(std::ranges::find(names, *first) - names.begin());
  modifiers_.erase(first);
  return index;
}

void Decoder::ignore(Names names) {
  for (const std::string_view name : names)
    take(name);
}

std::optional<std::string_view> Decoder::takePrefixed(std::string_view prefix) {
  for (const std::string_view modifier : modifiers_)
    if (modifier.starts_with(prefix)) {
      take(modifier);
      return modifier.substr(prefix.size());
    }
  return std::nullopt;
}

bool Decoder::hasType() const {
  return std::ranges::any_of(modifiers_,
                             [](std::string_view name) { return parseType(name).has_value(); });
}

bool Decoder::hasFloatType() const {
  return !modifiers_.empty() && parseType(modifiers_.back()).value_or(wordType).isFloat();
}

Type Decoder::takeType() {
  for (const std::string_view modifier : modifiers_)
    if (const std::optional<Type> type = parseType(modifier)) {
      take(modifier);
      return *type;
    }
  refuse("a type is missing or unknown");
}

void Decoder::ignoreOrdering() {
  ignore({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"});
  ignore({"cta", "cluster", "gpu", "sys"});
}

bool Decoder::takeCacheHints() {
  const bool hasPolicy = take("L2::cache_hint");
  ignore({"ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc"});
  while (takePrefixed("L1::") || takePrefixed("L2::")) {
  }
  return hasPolicy;
}

Space Decoder::takeSpace() {
  // A block's own addresses are valid in the cluster's space too.
  if (takeOneOf({"shared", "shared::cta", "shared::cluster"}) >= 0)
    return Space::Shared;
  if (takeOneOf({"global", "const"}) >= 0)
    return Space::Global;
  if (takeOneOf({"param", "param::entry", "param::func"}) >= 0)
    return Space::Parameter;
  return take("local") ? Space::Local : Space::Generic;
}

void Decoder::expectOperands(std::initializer_list<int> elements) const {
  int operand = 0;
  for (const int count : elements)
    if (count != 0 && elementsOf(operand++) != count)
      refuse("the operands do not fit the instruction");
  if (operand != operandCount())
    refuse("there are too many operands");
}

void Decoder::expectScalars(int count) const {
  if (operandCount() != count || instruction_.operands.size() != groups_.size())
    refuse("the operands do not fit the instruction");
}

void Decoder::expectResults(int count) const {
  const std::vector<Operand> &operands = instruction_.operands;
  if (static_cast<int>(operands.size()) < count ||
      std::any_of(operands.begin(), operands.begin() + count,
                  [](const Operand &operand) { return operand.constant; }))
    refuse("a result must be a register");
}

int64_t Decoder::immediate(size_t element) const {
  if (element >= instruction_.operands.size() || !instruction_[element].constant)
    refuse("an operand must be a constant");
  const Row *rows = &kernel_.constants[instruction_[element].row];
  return static_cast<int64_t>(rows[0][0] | uint64_t{rows[1][0]} << 32);
}

void Decoder::refuse(std::string_view why) const { tokens_.refuse(why, instruction_.line); }

Action decodeBy(std::span<const Opcode> table, Decoder &decoder) {
  const auto entry = std::ranges::find(table, decoder.opcode(), &Opcode::name);
  return entry == table.end() ? Action() : entry->decode(decoder);
}

} // namespace treadle::runtime::sim
