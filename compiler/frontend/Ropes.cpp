// Calls to ropes.
#include "compiler/frontend/Evaluator.h"

#include "llvm/Support/SaveAndRestore.h"

#include <fmt/format.h>

namespace treadle::frontend {

Scalar Evaluator::applyRope(Scope &rope, Scalar row, Scalar position, Place call) {
  if (inRope_)
    reject(call, "a rope cannot use another", "apply one to the result of the other");
  const mlir::Value elements = arithmetic.ir(row, DType::F32, "the row");
  const int64_t dim = rowDim(elements);
  const Rotation rotation = runRope(rope, position);
  if (((graph.variation(rotation.cos) | graph.variation(rotation.sin)) & attn::ByChannel) != 0)
    reject(call, "a rope's angle depends on the channel",
           "pass the row first, and compute the angle from 'position' and 'pair'");
  const int64_t end = rotation.pairing.getOffset() + rotation.pairing.getDim();
  if (end > dim)
    reject(call,
           fmt::format("'{}' turns channels up to {}, but the row has {}", call.text, end, dim),
           "lower the rotary dim or its offset");
  if (kernel_ == Declaration::Kind::Attention)
    return rotateQuery(elements, rotation);
  return Scalar::of(
      graph.make<attn::RotateOp>(elements, rotation.cos, rotation.sin, rotation.pairing));
}

attn::PairingAttr Evaluator::pairing(const Expr &expr, const Scope &scope) {
  const std::optional<attn::PairOrder> order = attn::symbolizePairOrder(expr.place.text);
  if (expr.kind != Expr::Kind::Call || !order)
    reject(expr.place, "unknown pairing", "write halves(R) or interleaved(R)");
  const std::vector<const Expr *> arguments = match(expr, {"dim", "offset"}, 1);
  const int64_t dim = constant(*arguments[0], scope, DType::I32, "the rotary dim").integer;
  if (dim < 2 || dim % 2 != 0)
    reject(arguments[0]->place, fmt::format("the rotary dim is {}", dim),
           "channels turn in pairs, so it must be even and at least 2");
  int64_t offset = 0;
  if (arguments[1] != nullptr)
    offset = constant(*arguments[1], scope, DType::I32, "the offset").integer;
  if (offset < 0)
    reject(expr.place, fmt::format("the offset is {}", offset), "count it from the first channel");
  return attn::PairingAttr::get(graph.context(), *order, dim, offset);
}

Evaluator::Rotation Evaluator::runRope(Scope &rope, Scalar position) {
  const llvm::SaveAndRestore inside(inRope_, true);
  const llvm::SaveAndRestore exact(arithmetic.realType, DType::F64);
  const Scope given{rope.owner,
                    nullptr,
                    {{"position", position}, {"pair", Scalar::of(graph.make<attn::PairOp>())}}};
  const llvm::SaveAndRestore linked(rope.outer, &given);

  Rotation rotation;
  std::map<std::string_view, Scalar> clauses;
  runBody(
      rope, {"pairs", "frequency", "angle", "cos", "sin", "gain"}, [&](const Statement &clause) {
        const std::string_view word = clause.name.text;
        if (word == "pairs")
          rotation.pairing = pairing(*clause.value, rope);
        else
          clauses[word] =
              arithmetic.coerce(scalar(*clause.value, rope), DType::F64, fmt::format("'{}'", word));
      });

  const Place name = rope.owner->name;
  if (!rotation.pairing)
    reject(name, fmt::format("'{}' has no 'pairs' clause", name.text),
           "add pairs halves(R) or pairs interleaved(R)");
  if (clauses.count("frequency") + clauses.count("angle") + clauses.count("cos") != 1 ||
      clauses.count("cos") != clauses.count("sin"))
    reject(name, fmt::format("'{}' must give its angle in exactly one way", name.text),
           "use 'frequency', or 'angle', or both 'cos' and 'sin'");
  if (clauses.contains("frequency"))
    clauses["angle"] = arithmetic.binary("*", position, clauses["frequency"]);

  const auto part = [&](std::string_view word) {
    Scalar value =
        clauses.contains("angle") ? arithmetic.function(word, clauses["angle"]) : clauses[word];
    if (clauses.contains("gain"))
      value = arithmetic.binary("*", value, clauses["gain"]);
    return arithmetic.ir(value, DType::F32, word);
  };
  rotation.cos = part("cos");
  rotation.sin = part("sin");
  return rotation;
}

/// Attention has no ops on rows: each element reads its partner through `attn.query_element`.
Scalar Evaluator::rotateQuery(mlir::Value row, const Rotation &rotation) {
  const auto with = [&](Scalar a, std::string_view symbol, int64_t b) {
    return arithmetic.binary(symbol, a, Scalar::ofInteger(b));
  };
  const bool halves = rotation.pairing.getOrder() == attn::PairOrder::Halves;
  const int64_t dim = rotation.pairing.getDim();
  const int64_t distance = halves ? dim / 2 : 1;

  const Scalar channel = coordinate(attn::Coordinate::Channel);
  const Scalar within = with(channel, "-", rotation.pairing.getOffset());
  const Scalar isFirst = with(halves ? within : with(within, "&", 1), "<", distance);
  const Scalar pair = halves ? arithmetic.select(isFirst, within, with(within, "-", distance))
                             : with(within, ">>", 1);
  const Scalar step =
      arithmetic.select(isFirst, Scalar::ofInteger(distance), Scalar::ofInteger(-distance));
  const Scalar partner =
      Scalar::of(graph.substitute(row, channel.ir, arithmetic.binary("+", channel, step).ir));

  const mlir::Value anyPair = graph.make<attn::PairOp>();
  const Scalar cos = Scalar::of(graph.substitute(rotation.cos, anyPair, pair.ir));
  const Scalar sin = Scalar::of(graph.substitute(rotation.sin, anyPair, pair.ir));
  const Scalar signedSin = arithmetic.select(isFirst, arithmetic.unary("-", sin), sin);
  const Scalar straight = arithmetic.binary("*", Scalar::of(row), cos);
  const Scalar turned =
      arithmetic.binary("+", straight, arithmetic.binary("*", partner, signedSin));
  const Scalar begun = with(within, ">=", 0);
  return arithmetic.select(arithmetic.binary("and", begun, with(within, "<", dim)), turned,
                           Scalar::of(row));
}

} // namespace treadle::frontend
