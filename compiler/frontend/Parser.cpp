#include "compiler/frontend/Habits.h"
#include "compiler/frontend/Lexer.h"
#include "compiler/frontend/Syntax.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/SaveAndRestore.h"

#include <fmt/format.h>

namespace treadle::frontend {
namespace {

constexpr int64_t languageVersion = 1;
/// For each declaration.
constexpr size_t mostWarnings = 8;

/// How tightly operators bind, loosest first.
enum Level : uint8_t {
  None,
  Or,
  And,
  Not,
  Compare,
  BitOr,
  BitXor,
  BitAnd,
  Shift,
  Sum,
  Product,
  Sign,
  Power
};

Level levelOf(const Token &token) {
  static constexpr std::pair<std::string_view, Level> levels[] = {
      {"or", Or},      {"and", And},    {"<", Compare},  {"<=", Compare}, {">", Compare},
      {">=", Compare}, {"==", Compare}, {"!=", Compare}, {"|", BitOr},    {"^", BitXor},
      {"&", BitAnd},   {"<<", Shift},   {">>", Shift},   {"+", Sum},      {"-", Sum},
      {"*", Product},  {"/", Product},  {"//", Product}, {"%", Product},  {"**", Power}};
  if (token.kind == Token::Kind::Symbol)
    for (const auto &[symbol, level] : levels)
      if (symbol == token.place.text)
        return level;
  return None;
}

class Parser {
public:
  Parser(const Source &source, Program &program)
      : lexer_(source), token_(lexer_.next()), program_(program) {}

  void file() {
    if (accept("treadle"))
      version();
    while (token_.kind != Token::Kind::End)
      declaration();
  }

  const Expr &loneExpression() {
    const Expr *value = expression();
    if (token_.kind != Token::Kind::End)
      expected("the end of the value", "give one number, true, false or a dtype");
    return *value;
  }

private:
  Token advance() { return std::exchange(token_, lexer_.next()); }
  bool at(std::string_view text) const { return token_.place.text == text; }

  bool accept(std::string_view text) {
    if (!at(text))
      return false;
    advance();
    return true;
  }

  [[noreturn]] void expected(std::string_view what, std::string_view remedy) const {
    const std::string found =
        token_.kind == Token::Kind::End
            ? "the end of the text"
            : fmt::format("'{}'", token_.place.text.substr(0, limit::nameLength));
    reject(token_.place, fmt::format("expected {}, but found {}", what, found),
           std::string(remedy));
  }

  void expect(std::string_view symbol, std::string_view remedy) {
    if (!accept(symbol))
      expected(fmt::format("'{}'", symbol), remedy);
  }

  Place name(std::string_view what) {
    if (token_.kind != Token::Kind::Name)
      expected(what, "a name is letters, digits and '_', and is not a reserved word");
    return advance().place;
  }

  /// The items of a list whose opening bracket has been read.
  template <typename Read>
  auto list(std::string_view close, Read read) {
    std::vector<decltype(read())> items;
    while (!accept(close)) {
      if (items.size() == limit::declaredNames)
        reject(token_.place, fmt::format("a list has more than {} items", limit::declaredNames),
               "pass data as a table");
      items.push_back(read());
      if (!at(close) && !accept(","))
        expected(fmt::format("',' or '{}'", close),
                 at("if") ? selectHint : "separate the items with commas");
    }
    return items;
  }

  void version() {
    if (token_.kind != Token::Kind::Integer)
      expected("the language's version", "write 'treadle 1'");
    if (token_.integer != languageVersion)
      reject(token_.place, fmt::format("this is version {} of the language", token_.integer),
             fmt::format("this Treadle reads version {}; install a newer one", languageVersion));
    advance();
  }

  void declaration() {
    Declaration declared;
    declared.kind = declarationKind();
    declared.name = name("a name to declare");
    if (const auto earlier = program_.byName.find(declared.name.text);
        earlier != program_.byName.end())
      reject(declared.name,
             fmt::format("'{}' is already declared on line {}", declared.name.text,
                         earlier->second->name.line()),
             "rename one of them");
    if (declared.kind == Declaration::Kind::Extern)
      externFunction(declared);
    else
      signatureAndBody(declared);
    declared.warnings = std::exchange(warnings_, {});
    const Declaration &stored = program_.declarations.emplace_back(std::move(declared));
    program_.byName[stored.name.text] = &stored;
  }

  void signatureAndBody(Declaration &declared) {
    if (declared.kind != Declaration::Kind::Function && accept("<"))
      declared.constants = list(">", [&] { return binding(Sum); });
    if (declared.isKernel()) {
      kernelSignature(declared);
    } else if (declared.kind == Declaration::Kind::Function || at("(")) {
      expect("(", "list the function's parameters, as in fn f(x, y)");
      declared.inputs = list(")", [&] { return binding(Or); });
    }
    body(declared);
  }

  void externFunction(Declaration &function) {
    expect("(", "list the function's parameters, as in extern fn f(x: f32, n: i32)");
    function.parameters = list(")", [&] {
      ParameterSyntax parameter{.name = valueName()};
      expect(":", "give each parameter of an extern function a type, as in x: f32");
      parameter.element = node({.place = name("a dtype")});
      return parameter;
    });
    expect("->", "give the result's type, as in -> f32");
    function.outType = node({.place = name("the result's type")});
    if (accept("twin"))
      function.twin = expression();
    if (!at("{"))
      expected(function.twin != nullptr ? "'{'" : "'twin' or '{'", "put the CUDA C++ in braces");
    function.code = lexer_.cudaBody(token_.place);
    advance();
  }

  Declaration::Kind declarationKind() {
    if (accept("fn"))
      return Declaration::Kind::Function;
    if (accept("extern")) {
      expect("fn", "write extern fn name(x: f32) -> f32 { CUDA C++ }");
      return Declaration::Kind::Extern;
    }
    if (accept("rope"))
      return Declaration::Kind::Rope;
    if (accept("attention"))
      return Declaration::Kind::Attention;
    if (accept("transform"))
      return Declaration::Kind::Transform;
    expected("a declaration",
             "start it with 'attention', 'transform', 'rope', 'fn' or 'extern fn'");
  }

  /// A name for a value. After a rope's name '<' opens constants, so a value cannot share it.
  Place valueName() {
    const Place place = name("a name");
    if (isRope(place.text))
      reject(place, fmt::format("'{}' is the name of a rope", place.text), "choose another name");
    return place;
  }

  bool isRope(std::string_view text) const {
    const auto found = program_.byName.find(text);
    return found != program_.byName.end() && found->second->kind == Declaration::Kind::Rope;
  }

  Binding binding(Level loosest) {
    const Place place = valueName();
    if (at(":"))
      expected("',' or '='", "only the parameters of a kernel have types");
    return {place, accept("=") ? expression(loosest) : nullptr};
  }

  void kernelSignature(Declaration &kernel) {
    expect("(", "list the kernel's parameters, as in (q: bf16[32, 128], ...)");
    kernel.parameters = list(")", [&] { return parameter(); });
    if (kernel.kind == Declaration::Kind::Attention) {
      expect("->", "give the output's dtype, as in -> bf16");
      kernel.outType = node({.place = name("the output's dtype")});
    } else if (accept("->")) {
      expect("(", "list the results, as in -> (out: ragged bf16[32, 128])");
      kernel.results = list(")", [&] { return parameter(); });
    }
  }

  ParameterSyntax parameter() {
    ParameterSyntax parameter{.name = valueName()};
    expect(":", "give the parameter a type, as in window: i32");
    if (at("dense") || at("ragged") || at("paged"))
      parameter.storage = advance().place.text;
    if (parameter.storage == "paged" && accept("(")) {
      parameter.pageSize = expression();
      expect(")", "write the page size as paged(16)");
    }
    Place element = name("a dtype");
    // With no dtype after it, the word is the name of a constant.
    if (parameter.storage.empty() && element.text == "indexed" && token_.kind == Token::Kind::Name)
      parameter.storage = std::exchange(element, advance().place).text;
    parameter.element = node({.place = element});
    parameter.hasAxes = accept("[");
    if (parameter.hasAxes && accept(":")) {
      parameter.sliceEnd = expression();
      expect("]", "write a slice of K as k[:512]");
    } else if (parameter.hasAxes) {
      parameter.axes = expressions("]", Or);
    }
    if (accept("="))
      parameter.fallback = expression();
    return parameter;
  }

  void body(Declaration &declared) {
    expect("{", "put the body in braces");
    if (declared.kind == Declaration::Kind::Function) {
      while (at("let"))
        declared.body.push_back(let());
      if (!at("return"))
        expected("'let' or 'return'",
                 at("if") ? selectHint : "a function ends with 'return' and its value");
      const Place word = advance().place;
      declared.body.push_back({Statement::Kind::Clause, word, {}, expression()});
      expect("}", at("if") ? selectHint : "nothing follows a function's 'return'");
      return;
    }
    while (!accept("}"))
      declared.body.push_back(at("let") ? let() : statement(declared.kind));
  }

  Statement let() {
    advance();
    const Place place = valueName();
    const Place member = accept(".") ? name("a coordinate, such as pos") : Place();
    expect("=", "write let name = value");
    return {Statement::Kind::Let, place, {}, expression(), member};
  }

  Statement statement(Declaration::Kind within) {
    if (at("<-"))
      expected("an operator", "to compare with a negative number, write '< -' with a space");
    if (token_.kind != Token::Kind::Name)
      expected("a statement or '}'",
               at("=") ? "compare with '=='"
                       : "close the body with '}', or complete the expression before this");
    const Place place = advance().place;
    if (within == Declaration::Kind::Attention && place.text == "result") {
      const Place result = name("the result's name");
      expect("=", "write one such as: result top = key_max(dot(q, k))");
      return {Statement::Kind::Clause, place, {}, expression(), result};
    }
    if (within == Declaration::Kind::Attention && place.text == "precision") {
      if (token_.kind != Token::Kind::Quoted)
        expected("a word in quotes", R"(write precision "8bit" or precision "exact")");
      return {Statement::Kind::Clause,
              place,
              {},
              &program_.expressions.emplace_back(Expr{.place = advance().place})};
    }
    if (within != Declaration::Kind::Transform) {
      if (at("=") || at(":"))
        expected("an expression", "a clause is its word and a value; name a value with 'let'");
      const Expr *value = expression();
      return {Statement::Kind::Clause, place, {}, place.text == "keys" ? orSeries(value) : value};
    }
    Statement assignment{Statement::Kind::Assignment, place};
    if (accept("["))
      assignment.indices = expressions("]", Or);
    expect("<-", place.text == "if" ? selectHint : "write target <- value, or let name = value");
    assignment.value = expression();
    return assignment;
  }

  [[noreturn]] static void tooDeep(Place place) {
    reject(place, fmt::format("an expression nests more than {} deep", limit::nesting),
           "name parts of it with 'let'");
  }

  const Expr *node(Expr expr) {
    for (const Expr *operand : expr.operands)
      expr.depth = std::max(expr.depth, operand->depth + 1);
    for (const Binding &argument : expr.arguments)
      expr.depth = std::max(expr.depth, argument.value->depth + 1);
    if (expr.depth > limit::nesting)
      tooDeep(expr.place);
    return &program_.expressions.emplace_back(std::move(expr));
  }

  const Expr *binary(Place symbol, const Expr *left, const Expr *right) {
    return node({.kind = Expr::Kind::Binary, .place = symbol, .operands = {left, right}});
  }

  std::vector<const Expr *> expressions(std::string_view close, Level loosest) {
    return list(close, [&] { return expression(loosest); });
  }

  const Expr *expression(Level loosest = Or) {
    const llvm::SaveAndRestore nested(depth_, depth_ + 1);
    if (depth_ > limit::nesting)
      tooDeep(token_.place);
    const Expr *left = operand(loosest);
    for (Level level = levelOf(token_); level >= loosest; level = levelOf(token_)) {
      if (level == Compare) {
        left = comparisons(left);
        continue;
      }
      const Place symbol = advance().place;
      left = binary(symbol, left, expression(level == Power ? Sign : Level(level + 1)));
    }
    return left;
  }

  const Expr *comparisons(const Expr *left) {
    const Expr *all = nullptr;
    std::vector<const Expr *> links;
    while (levelOf(token_) == Compare) {
      const Place symbol = advance().place;
      const Expr *right = expression(BitOr);
      const Expr *link = links.emplace_back(binary(symbol, left, right));
      all = all == nullptr
                ? link
                : node({.kind = Expr::Kind::Chain, .place = symbol, .operands = {all, link}});
      left = right;
    }
    if (warnings_.size() < mostWarnings)
      if (std::optional<Diagnostic> warning = bitwiseAmongComparisons(links))
        warnings_.push_back(std::move(*warning));
    return all;
  }

  const Expr *operand(Level loosest) {
    if (at("-") || at("+") || at("~") || (at("not") && loosest <= Not)) {
      const Place symbol = advance().place;
      return node({.kind = Expr::Kind::Unary,
                   .place = symbol,
                   .operands = {expression(symbol.text == "not" ? Not : Sign)}});
    }
    if (accept("(")) {
      Expr inner = *expression();
      expect(")", at("if") ? selectHint : "close the parenthesis");
      inner.isParenthesized = true;
      return node(std::move(inner));
    }
    if (token_.kind == Token::Kind::Name)
      return reference();
    if (token_.kind != Token::Kind::Integer && token_.kind != Token::Kind::Real)
      expected("an expression",
               at("not") ? "put parentheses around 'not' and its operand"
                         : "write a number, a name or a call here; comments start with '#'");
    const Token number = advance();
    return node({.kind = number.kind == Token::Kind::Real ? Expr::Kind::Real : Expr::Kind::Integer,
                 .place = number.place,
                 .integer = number.integer,
                 .real = number.real});
  }

  const Expr *reference() {
    Expr expr{.place = advance().place};
    if (accept(".")) {
      expr.kind = Expr::Kind::Member;
      expr.member = name("a coordinate, such as pos");
      if (at("("))
        reject(expr.member, "a spec has no methods or modules",
               hintForFunction(expr.member.text)
                   .value_or(fmt::format("call a function by its name alone, as in {}(x)",
                                         expr.member.text)));
    } else if (accept("[")) {
      expr.kind = Expr::Kind::Index;
      expr.operands = expressions("]", Or);
      if (at("["))
        expected("an operator", "give all the indices at once, as in t[i, j]");
    } else if (at("(") || (at("<") && isRope(expr.place.text))) {
      expr.kind = Expr::Kind::Call;
      if (accept("<"))
        expr.operands = expressions(">", Sum);
      expect("(", "call a rope as name<constants>(row, position)");
      expr.arguments = list(")", [&] { return argument(); });
    }
    return node(std::move(expr));
  }

  Binding argument() {
    const Expr *value = expression();
    if (value->kind == Expr::Kind::Name && accept("="))
      return {value->place, expression()};
    return {{}, orSeries(value)};
  }

  /// `value`, or the series of it if `for` follows.
  const Expr *orSeries(const Expr *value) {
    if (!accept("for"))
      return value;
    const Place counter = valueName();
    expect("<", "count from 0 up to a constant, as in sum(t[i] for i < 8)");
    const Expr *count = expression(BitOr);
    return node({.kind = Expr::Kind::Series, .place = counter, .operands = {value, count}});
  }

  Lexer lexer_;
  Token token_;
  Program &program_;
  int depth_ = 0;
  std::vector<Diagnostic> warnings_;
};

} // namespace

void parseProgram(const Source &source, Program &program) { Parser(source, program).file(); }

const Expr &parseExpression(const Source &source, Program &program) {
  return Parser(source, program).loneExpression();
}

} // namespace treadle::frontend
