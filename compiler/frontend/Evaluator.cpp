#include "compiler/frontend/Evaluator.h"

#include "compiler/frontend/Habits.h"

#include "llvm/Support/SaveAndRestore.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numbers>
#include <set>

namespace treadle::frontend {
namespace {

using attn::Coordinate;

std::map<std::string_view, Value> predefinedValues(mlir::MLIRContext *context) {
  std::map<std::string_view, Value> values{
      {"true", Scalar::ofBool(true)},
      {"false", Scalar::ofBool(false)},
      {"inf", Scalar::ofReal(std::numeric_limits<double>::infinity())},
      {"pi", Scalar::ofReal(std::numbers::pi)},
      {"tau", Scalar::ofReal(2 * std::numbers::pi)},
      {"i4", mlir::Type(mlir::IntegerType::get(context, 4))},
      {"index", mlir::Type(mlir::IndexType::get(context))}};
  for (int i = 0; i <= static_cast<int>(DType::E5M2); ++i) {
    const auto dtype = static_cast<DType>(i);
    values.emplace(nameOf(dtype), attn::storedType(context, dtype));
  }
  return values;
}

struct Member {
  char owner;
  std::string_view name;
  Coordinate coordinate;
};

constexpr Member members[] = {{'q', "pos", Coordinate::QPos},     {'q', "row", Coordinate::QRow},
                              {'q', "head", Coordinate::QHead},   {'q', "len", Coordinate::QLen},
                              {'q', "start", Coordinate::QStart}, {'k', "pos", Coordinate::KPos},
                              {'k', "head", Coordinate::KHead},   {'k', "len", Coordinate::KvLen},
                              {'k', "start", Coordinate::KvStart}};

} // namespace

void Scope::declare(Place name, Value value) {
  if (!values.emplace(name.text, value).second)
    reject(name, fmt::format("'{}' is already declared", name.text), "choose another name");
}

std::string suggest(std::string_view unknown, llvm::ArrayRef<std::string_view> known,
                    std::string otherwise) {
  auto nearest = static_cast<unsigned>(unknown.size() / 3 + 1);
  for (const std::string_view candidate : known) {
    const unsigned distance =
        llvm::StringRef(unknown).edit_distance_insensitive(candidate, true, nearest);
    if (distance < nearest) {
      nearest = distance;
      otherwise = fmt::format("did you mean '{}'?", candidate);
    }
  }
  return otherwise;
}

Value Evaluator::evaluate(const Expr &expr, const Scope &scope) {
  const llvm::SaveAndRestore nested(depth_, depth_ + 1);
  if (depth_ > limit::nestingThroughCalls)
    reject(expr.place,
           fmt::format("calls and expressions nest more than {} deep", limit::nestingThroughCalls),
           "call fewer functions from within functions");
  // Operands restore the place, so an operator's own errors point at it.
  const llvm::SaveAndRestore here(graph.place, expr.place);
  graph.step();
  return dispatch(expr, scope);
}

Value Evaluator::dispatch(const Expr &expr, const Scope &scope) {
  switch (expr.kind) {
  case Expr::Kind::Integer:
    return Scalar::ofInteger(expr.integer);
  case Expr::Kind::Real:
    return Scalar::ofReal(expr.real);
  case Expr::Kind::Name:
    return lookUp(expr.place, scope);
  case Expr::Kind::Member:
    return logicalCoordinate(member(expr.place, expr.member, scope));
  case Expr::Kind::Index:
    return index(expr, scope);
  case Expr::Kind::Call:
    return call(expr, scope);
  case Expr::Kind::Unary:
    return arithmetic.unary(expr.place.text, scalar(*expr.operands[0], scope));
  case Expr::Kind::Series:
    reject(expr.place, "only sum, any, all, min and max take 'for', and then nothing else",
           "write one such as sum(t[i] for i < 8)");
  case Expr::Kind::Binary:
  case Expr::Kind::Chain:
    break;
  }
  const Scalar left = scalar(*expr.operands[0], scope);
  return arithmetic.binary(expr.kind == Expr::Kind::Chain ? "and" : expr.place.text, left,
                           scalar(*expr.operands[1], scope));
}

Value Evaluator::lookUp(Place name, const Scope &scope) const {
  for (const Scope *level = &scope; level != nullptr; level = level->outer)
    if (const auto found = level->values.find(name.text); found != level->values.end())
      return found->second;
  const std::map<std::string_view, Value> predefined = predefinedValues(graph.context());
  if (const auto found = predefined.find(name.text); found != predefined.end())
    return found->second;

  std::vector<std::string_view> known;
  for (const Scope *level = &scope; level != nullptr; level = level->outer)
    llvm::append_range(known, llvm::make_first_range(level->values));
  llvm::append_range(known, llvm::make_first_range(predefined));
  const bool inFunction = scope.owner != nullptr && !scope.owner->isKernel();
  reject(name, fmt::format("unknown name '{}'", name.text),
         hintForName(name.text).value_or(
             suggest(name.text, known,
                     inFunction ? "a function or rope sees only its own parameters: pass it as one"
                                : "declare it as a constant or a parameter, or with 'let'")));
}

Scalar Evaluator::toScalar(const Value &value, Place place) {
  if (const auto *plain = std::get_if<Scalar>(&value))
    return *plain;
  if (const auto *heads = std::get_if<Heads>(&value))
    return element(*heads, coordinate(Coordinate::Channel).ir);
  const auto *tensor = std::get_if<attn::ParameterAttr>(&value);
  if (tensor == nullptr)
    reject(place, "a dtype is not a value", "to convert, write i32(x), f32(x) or f64(x)");
  return read(*tensor, {});
}

Scalar Evaluator::scalar(const Expr &expr, const Scope &scope) {
  const llvm::SaveAndRestore here(graph.place, expr.place);
  return toScalar(evaluate(expr, scope), expr.place);
}

mlir::Value Evaluator::ir(const Expr &expr, const Scope &scope, DType type, std::string_view what) {
  const llvm::SaveAndRestore here(graph.place, expr.place);
  return arithmetic.ir(scalar(expr, scope), type, what);
}

Scalar Evaluator::constant(const Expr &expr, const Scope &scope, DType type,
                           std::string_view what) {
  const llvm::SaveAndRestore here(graph.place, expr.place);
  const Scalar value = arithmetic.coerce(scalar(expr, scope), type, what);
  if (!value.isConstant())
    reject(expr.place, fmt::format("{} must be a constant", what),
           "compute it from numbers and the constants in <>");
  if (type != DType::I64 && !llvm::isInt<32>(value.integer))
    reject(expr.place, fmt::format("{} is {}, which does not fit in an i32", what, value.integer),
           "use a smaller value");
  return value;
}

mlir::Value Evaluator::subscript(const Expr &expr, const Scope &scope, std::string_view what) {
  const llvm::SaveAndRestore here(graph.place, expr.place);
  return arithmetic.ir(arithmetic.index(scalar(expr, scope), what));
}

mlir::Type Evaluator::dtype(const Expr &expr, const Scope &scope) {
  const Value value = evaluate(expr, scope);
  if (!std::holds_alternative<mlir::Type>(value))
    reject(expr.place, fmt::format("'{}' is not a dtype", expr.place.text),
           "write one such as bf16, f32 or i32, or a constant that is one");
  return std::get<mlir::Type>(value);
}

Scalar Evaluator::coordinate(Coordinate which) {
  return Scalar::of(graph.make<attn::CoordOp>(which));
}

Scalar Evaluator::logicalCoordinate(Coordinate which) {
  const auto found = moved_.find(which);
  return found == moved_.end() ? coordinate(which) : found->second;
}

Coordinate Evaluator::member(Place owner, Place name, const Scope &scope) const {
  const Value value = lookUp(owner, scope);
  const auto *heads = std::get_if<Heads>(&value);
  if (heads == nullptr || heads->letter == 'v')
    reject(owner, fmt::format("'{}' has no coordinates", owner.text),
           kernel_ == Declaration::Kind::Attention
               ? "only q and k have them"
               : "a transform's coordinates are request, token, head and channel");
  std::vector<std::string_view> known;
  for (const Member &candidate : members) {
    if (candidate.owner != heads->letter)
      continue;
    if (candidate.name == name.text)
      return candidate.coordinate;
    known.push_back(candidate.name);
  }
  reject(name, fmt::format("{} has no coordinate '{}'", heads->letter, name.text),
         fmt::format("it has {}", fmt::join(known, ", ")));
}

Scalar Evaluator::element(Heads heads, mlir::Value channel) {
  if (heads.letter == 'q')
    return Scalar::of(graph.make<attn::QueryElementOp>(channel));
  return Scalar::of(graph.make<attn::KeyElementOp>(llvm::StringRef(&heads.letter, 1), channel));
}

Scalar Evaluator::index(const Expr &expr, const Scope &scope) {
  const Value indexed = lookUp(expr.place, scope);
  llvm::SmallVector<mlir::Value> indices;
  for (const Expr *operand : expr.operands)
    indices.push_back(subscript(*operand, scope, "an index"));
  if (const auto *table = std::get_if<attn::ParameterAttr>(&indexed))
    return read(*table, indices);
  const auto *heads = std::get_if<Heads>(&indexed);
  if (heads == nullptr || indices.size() != 1)
    reject(expr.place, fmt::format("'{}' cannot be indexed like this", expr.place.text),
           kernel_ == Declaration::Kind::Attention
               ? "index a table, or write q[channel] in 'query'"
               : "index a table; the name of a dense or ragged tensor is its element here");
  return element(*heads, indices[0]);
}

Scalar Evaluator::read(attn::ParameterAttr table, mlir::ValueRange indices) {
  const std::string name = table.getName().str();
  if (table.getKind() == attn::ParameterKind::Paged)
    reject(graph.place, fmt::format("'{}' is paged, and cannot be read", name),
           "a transform only writes paged tensors");
  const size_t rank = table.getShape().size();
  if (indices.size() != rank)
    reject(graph.place,
           fmt::format("'{}' takes {} {}, but is given {}", name, rank,
                       rank == 1 ? "index" : "indices", indices.size()),
           "give an index for each axis, as in gain[channel] or bias[q.row, k.pos]");
  return Scalar::of(graph.make<attn::ReadOp>(attn::readType(table.getElement()), table.getName(),
                                             indices, mlir::TypeAttr::get(table.getElement())));
}

void Evaluator::let(const Statement &statement, Scope &scope) {
  const bool inAttention = scope.owner->kind == Declaration::Kind::Attention;
  if (statement.member.text.empty()) {
    const Value value = evaluate(*statement.value, scope);
    scope.declare(statement.name, value);
    if (const auto *number = std::get_if<Scalar>(&value);
        inAttention && statement.name.text == "request" && number && number->type == DType::I32)
      moved_[Coordinate::Request] = *number;
    return;
  }
  if (!inAttention)
    reject(statement.name, "only the body of an attention kernel can give a coordinate a value",
           "give the value a name of its own");
  const Coordinate which = member(statement.name, statement.member, scope);
  moved_[which] = Scalar::of(subscript(*statement.value, scope, "a coordinate"));
}

void Evaluator::runBody(Scope &scope, llvm::ArrayRef<std::string_view> words,
                        llvm::function_ref<void(const Statement &)> handle) {
  std::set<std::string_view> seen;
  for (const Statement &statement : scope.owner->body) {
    const llvm::SaveAndRestore here(graph.place, statement.name);
    const std::string_view word = statement.name.text;
    if (statement.kind == Statement::Kind::Let) {
      let(statement, scope);
      continue;
    }
    if (statement.kind == Statement::Kind::Clause && !llvm::is_contained(words, word))
      reject(statement.name, fmt::format("unknown clause '{}'", word),
             hintForClause(word).value_or(suggest(
                 word, words, fmt::format("the clauses here are {}", fmt::join(words, ", ")))));
    if (statement.member.text.empty() && !seen.insert(word).second)
      reject(statement.name, fmt::format("'{}' is given twice", word),
             word == "keep" ? "join the conditions with 'and'" : "combine the two");
    handle(statement);
  }
}

} // namespace treadle::frontend
