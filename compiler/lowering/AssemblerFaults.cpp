// Looking for negations would not do: ptxas makes its own, from x - (x + b) or in a peeled loop.
// So no signed form is left at all. Flipping the sign bit turns signed order into unsigned order,
// and where the flip is written as an addition it mostly joins a neighbouring instruction.
#include "compiler/lowering/AssemblerFaults.h"

#include "runtime/support/PtxLexer.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"

#include <fmt/format.h>

namespace treadle {
namespace {

using llvm::StringRef;

/// The parts of an instruction that has no vector operand.
struct Instruction {
  StringRef text, guard, opcode;
  /// The mnemonic, split at its dots.
  llvm::SmallVector<StringRef, 4> parts;
  llvm::SmallVector<StringRef, 4> operands;

  bool has(StringRef modifier) const { return llvm::is_contained(parts, modifier); }
  /// 0 unless it works on one signed integer.
  int signedBits() const { return has("s64") ? 64 : has("s32") ? 32 : has("s16") ? 16 : 0; }
};

/// `statement` is what lies between two semicolons, so it may start with labels, braces and
/// comments.
Instruction parse(StringRef statement) {
  std::string_view rest = statement;
  llvm::SmallVector<StringRef, 16> tokens;
  for (StringRef token; !(token = takePtxToken(rest)).empty();) {
    tokens.push_back(token);
    if (token == "{" || token == "}" || token == ":")
      tokens.clear();
  }
  if (tokens.empty())
    return {};
  const auto between = [](const char *begin, const char *end) {
    return StringRef(begin, end - begin);
  };
  const auto *word = tokens.begin();
  if (*word == "@")
    word += word[1] == "!" ? 3 : 2;
  Instruction instruction{between(tokens.front().begin(), statement.end()),
                          between(tokens.front().begin(), word->begin()).rtrim()};
  do
    word->split(instruction.parts, '.', -1, /*KeepEmpty=*/false);
  while (++word != tokens.end() && word->starts_with("."));
  if (!instruction.parts.empty())
    instruction.opcode = instruction.parts.front();
  for (const StringRef operand : llvm::split(between(word[-1].end(), statement.end()), ','))
    instruction.operands.push_back(operand.trim());
  return instruction;
}

bool isImmediate(StringRef operand) {
  return operand.starts_with("-") || llvm::isDigit(operand[0]);
}

using Choice = std::pair<StringRef, StringRef>;

/// Whether ptxas may take a comparison and a `selp` for a minimum or a maximum. Two registers may
/// turn out to hold one value, so one shared name is enough.
bool picksWhatItCompares(Choice compared, Choice picked) {
  for (const auto &[x, y] : {compared, Choice{compared.second, compared.first}})
    for (const auto &[a, b] : {picked, Choice{picked.second, picked.first}})
      if (x == a && !isImmediate(x) && isImmediate(y) == isImmediate(b))
        return true;
  return false;
}

std::string signBit(int bits) { return fmt::format("{:#x}", uint32_t{1} << (bits - 1)); }

/// A scope in which `body` finds the instruction's first two sources with their sign bits flipped.
std::string withFlippedSources(const Instruction &instruction, const std::string &body) {
  const int bits = instruction.signedBits();
  return fmt::format("{{ .reg .b{0} %flipped0, %flipped1; add.s{0} %flipped0, {2}, {1}; "
                     "xor.b{0} %flipped1, {3}, {1}; {4} }}",
                     bits, signBit(bits), instruction.operands[1].str(),
                     instruction.operands[2].str(), body);
}

std::string unsignedMinMax(const Instruction &instruction) {
  const int bits = instruction.signedBits();
  std::string body =
      fmt::format("{}.u{} %flipped0, %flipped0, %flipped1; ", instruction.opcode.str(), bits);
  if (instruction.has("relu"))
    body += fmt::format("max.u{} %flipped0, %flipped0, {}; ", bits, signBit(bits));
  body += fmt::format("{} add.s{} {}, %flipped0, {};", instruction.guard.str(), bits,
                      instruction.operands[0].str(), signBit(bits));
  return withFlippedSources(instruction, body);
}

/// Of x and -x, the one that is not negative is the lesser as an unsigned number.
std::string unsignedAbs(const Instruction &instruction) {
  return fmt::format(
      "{{ .reg .b{0} %negated; neg.s{0} %negated, {3}; {1} min.u{0} {2}, %negated, {3}; }}",
      instruction.signedBits(), instruction.guard.str(), instruction.operands[0].str(),
      instruction.operands[1].str());
}

std::string unsignedComparison(const Instruction &instruction) {
  Instruction changed = instruction;
  changed.parts.back() = instruction.signedBits() == 32 ? "u32" : "u16";
  changed.operands[1] = "%flipped0";
  changed.operands[2] = "%flipped1";
  return withFlippedSources(instruction, fmt::format("{} {} {};", changed.guard.str(),
                                                     llvm::join(changed.parts, "."),
                                                     llvm::join(changed.operands, ", ")));
}

/// Is shown a program's instructions from the last to the first.
class Rewriter {
public:
  /// Empty if the instruction stays.
  std::string replacementFor(const Instruction &instruction) {
    const StringRef opcode = instruction.opcode;
    const auto &operands = instruction.operands;
    if (opcode == "selp")
      choices_[operands[3].ltrim('!')].emplace_back(operands[1], operands[2]);
    if ((opcode == "not" || opcode == "mov") && instruction.has("pred"))
      llvm::append_range(choices_[operands[1]], choices_.lookup(operands[0]));
    if (opcode == "abs" && instruction.signedBits() != 0)
      return unsignedAbs(instruction);
    if (instruction.signedBits() != 32 && instruction.signedBits() != 16)
      return "";
    if (opcode == "min" || opcode == "max")
      return operands[0] == StringRef(maxOfProducts) ? "" : unsignedMinMax(instruction);
    return opcode == "setp" && decidesMinMax(instruction) ? unsignedComparison(instruction) : "";
  }

private:
  bool decidesMinMax(const Instruction &comparison) const {
    if (comparison.has("eq") || comparison.has("ne"))
      return false;
    for (const StringRef predicate : llvm::split(comparison.operands[0], '|'))
      for (const Choice &picked : choices_.lookup(predicate.trim()))
        if (picksWhatItCompares({comparison.operands[1], comparison.operands[2]}, picked))
          return true;
    return false;
  }

  /// What each predicate, or its opposite, picks between.
  llvm::StringMap<std::vector<Choice>> choices_;
};

} // namespace

std::string avoidAssemblerFaults(std::string_view ptx) {
  llvm::SmallVector<StringRef, 0> statements;
  StringRef(ptx).split(statements, ';');
  Rewriter rewriter;
  std::vector<std::pair<StringRef, std::string>> replacements;
  for (const StringRef statement : llvm::drop_begin(llvm::reverse(statements))) {
    const Instruction instruction = parse(statement);
    if (std::string replacement = rewriter.replacementFor(instruction); !replacement.empty())
      replacements.emplace_back(instruction.text, std::move(replacement));
  }
  std::string result;
  const char *copied = ptx.data();
  for (const auto &[text, replacement] : llvm::reverse(replacements)) {
    result.append(copied, text.begin()).append(replacement);
    copied = text.end() + 1;
  }
  return result.append(copied, ptx.data() + ptx.size());
}

} // namespace treadle
