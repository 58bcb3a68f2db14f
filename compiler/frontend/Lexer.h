#pragma once

#include "compiler/frontend/Source.h"

#include "llvm/ADT/StringExtras.h"

#include <cstdint>

namespace treadle::frontend {

inline bool isNameCharacter(char c) { return llvm::isAlnum(c) || c == '_'; }

struct Token {
  /// A reserved word is a Symbol.
  enum class Kind : uint8_t { End, Name, Integer, Real, Symbol, Quoted };
  Kind kind = Kind::End;
  Place place;
  int64_t integer = 0;
  double real = 0;
};

class Lexer {
public:
  explicit Lexer(const Source &source) : source_(&source), rest_(source.text) {}

  Token next();
  /// Takes what follows the token `open`, a '{', as CUDA C++, and drops the '}' that ends it.
  Place cudaBody(Place open);

private:
  void skipBlanks();
  Token take(Token::Kind kind, size_t length);
  Token name();
  Token number();
  [[noreturn]] void rejectCharacter() const;

  const Source *source_;
  std::string_view rest_;
  /// The end of the last token, where a missing one is reported.
  size_t lastEnd_ = 0;
  /// Only there does the language have quotes.
  bool followsPrecision_ = false;
};

} // namespace treadle::frontend
