// Interval arithmetic, emitted as IR. Every op that it emits is total.
#pragma once

#include "compiler/passes/Affine.h"
#include "compiler/passes/ScalarCode.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace treadle::compiler {

/// Run-time bounds on a value over a box, both ends included. For an i1, `low` is "surely true" and
/// `high` is "may be true".
struct Interval {
  Interval() = default;
  Interval(mlir::Value low, mlir::Value high) : Interval(low, high, Limits::of(low.getType())) {}
  Interval(mlir::Value low, mlir::Value high, Limits limits, mlir::Value valid = {})
      : low(low), high(high), limits(limits), valid(valid) {}

  mlir::Value low;
  mlir::Value high;
  /// Of an integer: `low` and `high` always lie within these.
  Limits limits;
  /// If set, an i1 without which the ends mean nothing. Floats need it, since NaN has no order.
  mlir::Value valid;

  static Interval single(mlir::Value value) { return {value, value}; }
  static Interval single(mlir::Value value, Limits limits) { return {value, value, limits}; }
  unsigned width() const { return low.getType().getIntOrFloatBitWidth(); }
  llvm::SmallVector<mlir::Value, 2> ends() const {
    if (low == high)
      return {low};
    return {low, high};
  }
  /// The value is the same all over every box.
  bool isSingle() const { return low == high && !valid; }
};

class IntervalBuilder : public ScalarBuilder {
public:
  using ScalarBuilder::ScalarBuilder;
  using Predicate = mlir::arith::CmpIPredicate;

  Interval constant(int64_t value, unsigned width = 32);
  Interval anything(mlir::Type type);
  /// For any op: exact where every operand has one value in this box, else `anything`.
  Interval atPoint(mlir::Operation &op, llvm::ArrayRef<Interval> operands);

  Interval both(const Interval &a, const Interval &b);
  Interval either(const Interval &a, const Interval &b);
  Interval negation(const Interval &a);
  /// For i1 and integers.
  Interval select(const Interval &condition, const Interval &a, const Interval &b);
  /// Takes signed predicates, on integers of one width.
  Interval compare(Predicate predicate, const Interval &a, const Interval &b);
  /// `a` where the i1 `holds`, else `anything`.
  Interval provided(mlir::Value holds, const Interval &a);

  /// The exact sum, whose `limits` must fit 64 bits. It is i32 if they fit that, else i64.
  Interval sum(llvm::ArrayRef<std::pair<Interval, int64_t>> terms, int64_t offset, Limits limits);
  /// An exact i32 or i64 result as wrapping i32 arithmetic gives it.
  Interval wrap(const Interval &exact);
  /// An i1: `wrap` leaves `exact` as it is.
  mlir::Value fits32(const Interval &exact);

  /// From i32 to i64, and back to the low 32 bits.
  Interval extend(const Interval &a);
  Interval truncate(const Interval &a);
  /// For i64, which has no wider type to be exact in.
  Interval add(const Interval &a, const Interval &b, bool subtracts);

  Interval multiply(const Interval &a, const Interval &b);
  /// `op` is a signed division, with any rounding.
  Interval divide(mlir::Operation &op, const Interval &a, const Interval &b);
  Interval remainder(const Interval &a, const Interval &b);
  Interval shiftRight(const Interval &a, const Interval &count);
  /// `a & mask`, where the set bits of `mask` are one run.
  Interval keepBits(const Interval &a, uint64_t mask);
  /// The bits that are set all over the box, and those that may be set somewhere.
  struct Bits {
    mlir::Value sure, possible;
  };
  Bits bitsOf(const Interval &a);
  /// `op` is an and, an or, an exclusive or, or a shift whose count `b` is the same all over the
  /// box.
  Bits bitwise(mlir::Operation &op, const Bits &a, const Bits &b);
  Interval spannedBy(const Bits &bits);
  Interval absolute(const Interval &a);
  Interval minimum(const Interval &a, const Interval &b);
  Interval maximum(const Interval &a, const Interval &b);

  /// For a float op that is monotonic in each operand.
  Interval monotonic(mlir::Operation &op, llvm::ArrayRef<Interval> operands);
  Interval compare(mlir::arith::CmpFPredicate predicate, const Interval &a, const Interval &b);
  Interval absoluteReal(const Interval &a);
  Interval divideReal(mlir::Operation &op, const Interval &a, const Interval &b);
  Interval selectReal(const Interval &condition, const Interval &a, const Interval &b);
  /// `op` converts a real to an integer.
  Interval toInteger(mlir::Operation &op, const Interval &a);

private:
  mlir::Value isFinite(mlir::Value x);
  /// An i1: the interval is valid, and all in it is finite.
  mlir::Value isFinite(const Interval &a);
  mlir::Value test(Predicate predicate, mlir::Value a, mlir::Value b);
  mlir::Value choose(mlir::Value condition, mlir::Value a, mlir::Value b);
  mlir::Value allOf(mlir::Value a, mlir::Value b);
  mlir::Value widen(mlir::Value value);
  /// An f32 that is within a rounding of the greatest magnitude.
  mlir::Value magnitude(const Interval &a);
  mlir::Value isPoint(const Interval &a);
  /// The hull of `apply` on the corners of `a` x `b`.
  Interval corners(const Interval &a, const Interval &b, Limits limits,
                   llvm::function_ref<mlir::Value(mlir::Value, mlir::Value)> apply);
};

} // namespace treadle::compiler
