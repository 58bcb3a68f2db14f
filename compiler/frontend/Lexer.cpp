#include "compiler/frontend/Lexer.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"

#include <fmt/format.h>

#include <charconv>

namespace treadle::frontend {
namespace {

constexpr std::string_view reservedWords[] = {"and", "or", "not", "let", "fn", "return", "extern"};

/// Longest first.
constexpr std::string_view symbols[] = {
    "**", "//", "<<", ">>", "<=", ">=", "==", "!=", "<-", "->", "+", "-", "*", "/", "%", "&",
    "|",  "^",  "~",  "<",  ">",  "=",  "(",  ")",  "[",  "]",  "{", "}", ",", ":", "."};

struct Mistake {
  std::u32string_view characters;
  std::string_view name;
  std::string_view remedy;
};

/// What word processors and other languages leave in pasted code.
constexpr Mistake mistakes[] = {
    {U"\u2212\ufe63\uff0d", "a typographic minus sign", "write '-'"},
    {U"\u2010\u2011\u2012\u2013\u2014\u2015", "a typographic dash", "write '-'"},
    {U"\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb", "a typographic quote",
     "remove it: names and numbers need no quotes"},
    {U"\"'`", "a quote", "remove it: names and numbers need no quotes"},
    {U"\u00d7\u00b7\u2217\u22c5", "a multiplication sign", "write '*'"},
    {U"\u00f7\u2215", "a division sign", "write '/'"},
    {U"\u2264", "a less-or-equal sign", "write '<='"},
    {U"\u2265", "a greater-or-equal sign", "write '>='"},
    {U"\u2260", "a not-equal sign", "write '!='"},
    {U"\u2190", "an arrow", "write '<-'"},
    {U"\u2192", "an arrow", "write '->'"},
    {U"\u221e", "an infinity sign", "write 'inf'"},
    {U"\uff08\uff09\uff0c\uff1a\uff1d\uff03", "full-width punctuation", "write its ASCII form"},
    {U"!", "an exclamation mark", "write 'not'"},
    {U"?", "a question mark", "write select(condition, a, b)"},
    {U";", "a semicolon", "remove it: statements need no separator"},
    {U"\ufffd", "a byte that is not UTF-8", "remove it, or save the file as UTF-8"},
};

/// With the spaces and zero-width marks that cannot be seen in an editor, and DOS's end of file.
bool isBlank(char32_t c) {
  return c == ' ' || (c >= '\t' && c <= '\r') || (c >= 0x2000 && c <= 0x200b) ||
         std::u32string_view(U"\u001a\u00a0\u202f\u3000\ufeff").find(c) !=
             std::u32string_view::npos;
}

} // namespace

Token Lexer::next() {
  skipBlanks();
  if (rest_.empty())
    return {Token::Kind::End, {source_, std::string_view(source_->text).substr(lastEnd_, 0)}};
  if (llvm::isDigit(rest_[0]) || (rest_.size() > 1 && rest_[0] == '.' && llvm::isDigit(rest_[1])))
    return number();
  if (isNameCharacter(rest_[0]))
    return name();
  if (const size_t end = rest_.find_first_of("\"\n", 1);
      followsPrecision_ && rest_[0] == '"' && end != std::string_view::npos && rest_[end] == '"')
    return take(Token::Kind::Quoted, end + 1);
  if (rest_.starts_with("&&") || rest_.starts_with("||"))
    reject({source_, rest_.substr(0, 2)},
           fmt::format("'{}' is not an operator", rest_.substr(0, 2)),
           rest_[0] == '&' ? "write 'and'" : "write 'or'");
  for (const std::string_view symbol : symbols)
    if (rest_.starts_with(symbol))
      return take(Token::Kind::Symbol, symbol.size());
  rejectCharacter();
}

void Lexer::skipBlanks() {
  while (!rest_.empty()) {
    std::string_view after = rest_;
    const char32_t character = takeCharacter(after);
    if (character == '#')
      after.remove_prefix(std::min(after.find('\n'), after.size()));
    else if (!isBlank(character))
      return;
    rest_ = after;
  }
}

Token Lexer::take(Token::Kind kind, size_t length) {
  const Token token{kind, {source_, rest_.substr(0, length)}};
  rest_.remove_prefix(length);
  lastEnd_ = source_->text.size() - rest_.size();
  followsPrecision_ = token.place.text == "precision";
  return token;
}

Token Lexer::name() {
  Token token = take(Token::Kind::Name, llvm::find_if_not(rest_, isNameCharacter) - rest_.begin());
  if (token.place.text.size() > limit::nameLength)
    reject(token.place, fmt::format("a name is longer than {} characters", limit::nameLength),
           "shorten it");
  if (llvm::is_contained(reservedWords, token.place.text))
    token.kind = Token::Kind::Symbol;
  return token;
}

Token Lexer::number() {
  const bool hex = rest_.starts_with("0x") || rest_.starts_with("0X");
  size_t length = 1;
  for (; length < rest_.size(); ++length) {
    const char c = rest_[length];
    const bool signsExponent =
        !hex && (c == '-' || c == '+') && llvm::toLower(rest_[length - 1]) == 'e';
    if (!isNameCharacter(c) && c != '.' && !signsExponent)
      break;
  }
  std::string digits(rest_.substr(0, length).substr(hex ? 2 : 0));
  std::erase(digits, '_');
  const bool real = !hex && digits.find_first_of(".eE") != std::string::npos;
  Token token = take(real ? Token::Kind::Real : Token::Kind::Integer, length);
  const char *first = digits.data();
  const char *last = first + digits.size();
  const auto [end, error] = real ? std::from_chars(first, last, token.real)
                                 : std::from_chars(first, last, token.integer, hex ? 16 : 10);
  if (error == std::errc::result_out_of_range)
    reject(token.place, "this number does not fit in 64 bits",
           "write a large integer as a real, such as 1e30, and infinity as inf");
  if (error != std::errc() || end != last)
    reject(token.place, "this is not a number",
           token.place.text == "8bit" ? "write precision \"8bit\""
                                      : "numbers look like 12, 0xff, 0.5 and 1e-6");
  return token;
}

void Lexer::rejectCharacter() const {
  std::string_view after = rest_;
  const char32_t character = takeCharacter(after);
  const Place place{source_, rest_.substr(0, rest_.size() - after.size())};
  const std::string shown =
      fmt::format("'{}' (U+{:04X})", printable(place.text), static_cast<uint32_t>(character));
  for (const Mistake &mistake : mistakes)
    if (mistake.characters.find(character) != std::u32string_view::npos)
      reject(place, fmt::format("{} is {}", shown, mistake.name), std::string(mistake.remedy));
  reject(place, fmt::format("unexpected character {}", shown),
         "outside comments, which start with '#', a spec is plain ASCII");
}

} // namespace treadle::frontend
