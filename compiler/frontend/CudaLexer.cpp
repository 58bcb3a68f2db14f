// Finds the end of a body in CUDA C++. Whatever could make NVRTC see other braces than these, or
// read text that is not in the spec, is refused.
#include "compiler/frontend/Lexer.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Regex.h"

namespace treadle::frontend {
namespace {

/// A name, or a number such as 1'000.0f.
size_t wordLength(std::string_view text) {
  const auto continues = [&](size_t at) {
    if (isNameCharacter(text[at]))
      return true;
    const bool separates = text[at] == '\'' && at + 1 < text.size() && llvm::isAlnum(text[at + 1]);
    return llvm::isDigit(text[0]) && (text[at] == '.' || separates);
  };
  size_t length = 1;
  while (length < text.size() && continues(length))
    ++length;
  return length;
}

size_t literalLength(const Source *source, std::string_view text) {
  for (size_t at = 1; at < text.size() && text[at] != '\n'; at += text[at] == '\\' ? 2 : 1)
    if (text[at] == text[0])
      return at + 1;
  reject({source, text.substr(0, 1)}, "this quote is not closed", "close it on the same line");
}

/// The length of the comment, literal, word or character at the start of `text`.
size_t pieceLength(const Source *source, std::string_view text) {
  const auto line = [&] { return text.substr(0, text.find('\n')); };
  if (text.starts_with("//"))
    return line().size();
  if (text.starts_with("/*")) {
    const size_t end = text.find("*/", 2);
    if (end == std::string_view::npos)
      reject({source, text.substr(0, 2)}, "this comment is not closed", "end it with */");
    return end + 2;
  }
  if (text[0] == '"' || text[0] == '\'')
    return literalLength(source, text);
  if (text[0] == '#') {
    if (!llvm::Regex("^#pragma +unroll( +[0-9]+)?[ \t]*$").match(line()))
      reject({source, line()}, "the only directive in an extern function is '#pragma unroll'",
             "this is C++, where a comment starts with '//'; no header can be included");
    return line().size();
  }
  if (text.starts_with("<%") || text.starts_with("%>") || text.starts_with("%:"))
    reject({source, text.substr(0, 2)}, "an extern function cannot have digraphs",
           "write plain braces");
  if (!isNameCharacter(text[0]))
    return 1;
  const size_t length = wordLength(text);
  if (text.substr(length - 1).starts_with("R\""))
    reject({source, text.substr(0, length + 1)}, "an extern function cannot have raw strings",
           "write an ordinary string");
  return length;
}

/// C++ joins such a line to the next even within a comment or a literal.
void rejectJoinedLines(Place body) {
  for (const llvm::StringRef line : llvm::split(body.text, '\n'))
    if (const llvm::StringRef trimmed = line.rtrim(); trimmed.ends_with("\\"))
      reject({body.source, trimmed.take_back()}, "a line of an extern function ends in a backslash",
             "remove it");
}

} // namespace

Place Lexer::cudaBody(Place open) {
  size_t length = 0;
  for (int depth = 1;; length += pieceLength(source_, rest_.substr(length))) {
    if (length == rest_.size())
      reject(open, "this '{' is not closed", "end the function's CUDA C++ with '}'");
    depth += static_cast<int>(rest_[length] == '{') - static_cast<int>(rest_[length] == '}');
    if (depth == 0)
      break;
  }
  const Place body = take(Token::Kind::Symbol, length).place;
  take(Token::Kind::Symbol, 1);
  if (const size_t at = body.text.find('\0'); at != std::string_view::npos)
    reject({source_, body.text.substr(at, 1)}, "an extern function has a zero byte", "remove it");
  rejectJoinedLines(body);
  return body;
}

} // namespace treadle::frontend
