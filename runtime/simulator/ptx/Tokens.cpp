#include "runtime/simulator/ptx/Tokens.h"

#include "runtime/Fail.h"

#include <algorithm>
#include <charconv>

namespace treadle::sim {
namespace {

bool isSpace(char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n' || c == '\0'; }

bool isWordCharacter(char c) {
  return isDigit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '$' ||
         c == '%' || c == '.';
}

/// A mnemonic is one word with all its modifiers, but `.reg.b32` is two.
size_t wordLength(std::string_view text) {
  size_t length = 1;
  while (length < text.size()) {
    const char c = text[length];
    const bool exponentSign = (c == '-' || c == '+') && isDigit(text[0]) &&
                              (text[length - 1] == 'e' || text[length - 1] == 'E') &&
                              text.substr(0, length).find('.') != std::string_view::npos;
    if (c == ':' && text.substr(length).starts_with("::"))
      length += 2;
    else if (exponentSign || (isWordCharacter(c) && !(c == '.' && text[0] == '.')))
      ++length;
    else
      break;
  }
  return length;
}

size_t lengthThrough(std::string_view text, std::string_view end, size_t from) {
  const size_t found = text.find(end, from);
  return found == std::string_view::npos ? text.size() : found + end.size();
}

} // namespace

std::string Program::lineText(uint32_t line) const {
  std::string_view rest = source;
  for (uint32_t skipped = 1; skipped < line; ++skipped)
    rest.remove_prefix(lengthThrough(rest, "\n", 0));
  std::string text;
  for (const char c : rest.substr(0, rest.find('\n')))
    if (!isSpace(c))
      text += c;
    else if (!text.empty() && text.back() != ' ')
      text += ' ';
  constexpr size_t longest = 160;
  return text.size() > longest ? text.substr(0, longest) + "..." : text;
}

Tokens::Tokens(const Program &program) : program_(program) {
  uint32_t line = 1;
  for (std::string_view rest = program.source; !rest.empty();) {
    size_t length = 1;
    if (isSpace(rest[0])) {
      line += rest[0] == '\n' ? 1 : 0;
    } else if (rest.starts_with("//") || rest.starts_with("/*")) {
      length = lengthThrough(rest, rest[1] == '/' ? "\n" : "*/", 2);
      line += std::count(rest.begin(), rest.begin() + length, '\n');
    } else {
      if (rest[0] == '"')
        length = lengthThrough(rest, "\"", 1);
      else if (isWordCharacter(rest[0]))
        length = wordLength(rest);
      tokens_.push_back({rest.substr(0, length), line});
    }
    rest.remove_prefix(length);
  }
  tokens_.push_back({" ", line});
}

std::string_view Tokens::next() {
  if (atEnd())
    refuse("the text ends too soon");
  return tokens_[position_++].text;
}

bool Tokens::accept(std::string_view text) {
  if (peek() != text)
    return false;
  ++position_;
  return true;
}

void Tokens::expect(std::string_view text) {
  if (const std::string_view found = next(); found != text)
    refuse(fmt::format("expected '{}', found '{}'", text, found));
}

int64_t Tokens::integer() {
  const bool negative = accept("-");
  const std::string_view word = next();
  std::string_view digits = word;
  if (digits.ends_with('U'))
    digits.remove_suffix(1);
  int base = digits.starts_with('0') ? 8 : 10;
  if (digits.starts_with("0x") || digits.starts_with("0X") || digits.starts_with("0b")) {
    base = digits[1] == 'b' ? 2 : 16;
    digits.remove_prefix(2);
  }
  uint64_t value = 0;
  const char *end = digits.data() + digits.size();
  const auto parsed = std::from_chars(digits.data(), end, value, base);
  if (parsed.ec != std::errc{} || parsed.ptr != end)
    refuse(fmt::format("expected a whole number, found '{}'", word));
  return static_cast<int64_t>(negative ? 0 - value : value);
}

void Tokens::skipLine() {
  for (const uint32_t first = line(); !atEnd() && line() == first;)
    ++position_;
}

void Tokens::skipBlock() {
  expect("{");
  for (int depth = 1; depth > 0;) {
    const std::string_view token = next();
    depth += token == "{" ? 1 : token == "}" ? -1 : 0;
  }
}

void Tokens::refuse(std::string_view why, uint32_t line) const {
  if (line == 0)
    line = tokens_[std::max<size_t>(position_, 1) - 1].line;
  fail(ErrorKind::Unsupported,
       "the simulator cannot run this PTX: {}\n  PTX line {}: {}\nhint: only a GPU can run or "
       "verify this kernel",
       why, line, program_.lineText(line));
}

} // namespace treadle::sim
