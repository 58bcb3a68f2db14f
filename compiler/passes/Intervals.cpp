#include "compiler/passes/Intervals.h"

#include <bit>

namespace treadle::compiler {

using namespace mlir;
using namespace mlir::arith;

namespace {

Limits hull(const Limits &a, const Limits &b) {
  return {std::min(a.least, b.least), std::max(a.greatest, b.greatest)};
}

} // namespace

Value IntervalBuilder::test(Predicate predicate, Value a, Value b) {
  return make<CmpIOp>(predicate, a, b);
}

Value IntervalBuilder::choose(Value condition, Value a, Value b) {
  return make<SelectOp>(condition, a, b);
}

/// A null value counts as true.
Value IntervalBuilder::allOf(Value a, Value b) {
  if (a && b)
    return make<AndIOp>(a, b);
  return a ? a : b;
}

Value IntervalBuilder::widen(Value value) {
  return value.getType().isInteger(64) ? value : make<ExtSIOp>(builder.getI64Type(), value);
}

Value IntervalBuilder::isPoint(const Interval &a) {
  if (a.low == a.high)
    return allOf(a.valid, boolean(true));
  // Equal floats may still be zeros of both signs.
  return isa<FloatType>(a.low.getType()) ? boolean(false) : test(Predicate::eq, a.low, a.high);
}

Interval IntervalBuilder::constant(int64_t value, unsigned width) {
  return Interval::single(integer(value, width), {value, value});
}

Interval IntervalBuilder::anything(Type type) {
  if (type.isInteger(1))
    return {boolean(false), boolean(true)};
  if (type.isInteger(32))
    return {integer(INT32_MIN), integer(INT32_MAX)};
  if (type.isInteger(64))
    return {integer(INT64_MIN, 64), integer(INT64_MAX, 64)};
  Value zero = make<ConstantOp>(builder.getZeroAttr(type));
  return {zero, zero, {}, boolean(false)};
}

Interval IntervalBuilder::provided(Value holds, const Interval &a) {
  if (!holds || integerConstant(holds) == -1)
    return a;
  Interval any = anything(a.low.getType());
  if (any.valid)
    return {a.low, a.high, {}, allOf(holds, a.valid)};
  return {choose(holds, a.low, any.low), choose(holds, a.high, any.high)};
}

Interval IntervalBuilder::atPoint(Operation &op, ArrayRef<Interval> operands) {
  Value points;
  SmallVector<Value> values;
  for (const Interval &operand : operands) {
    points = allOf(points, isPoint(operand));
    values.push_back(operand.low);
  }
  // The ends of a wider interval need not pass the guards that make a partial op total.
  bool divides =
      isa<DivSIOp, DivUIOp, FloorDivSIOp, CeilDivSIOp, CeilDivUIOp, RemSIOp, RemUIOp>(op);
  if (points && (divides || isa<ShLIOp, ShRSIOp, ShRUIOp>(op)))
    values[1] = choose(points, values[1], integer(1, values[1].getType().getIntOrFloatBitWidth()));
  if (points && isa<FPToSIOp, FPToUIOp>(op))
    values[0] = choose(points, values[0], real(0, values[0].getType()));
  return provided(points, Interval::single(copy(op, values)));
}

Interval IntervalBuilder::both(const Interval &a, const Interval &b) {
  if (integerConstant(a.high) == 0 || integerConstant(b.high) == 0)
    return Interval::single(boolean(false));
  return {make<AndIOp>(a.low, b.low), make<AndIOp>(a.high, b.high)};
}

Interval IntervalBuilder::either(const Interval &a, const Interval &b) {
  if (integerConstant(a.low) == -1 || integerConstant(b.low) == -1)
    return Interval::single(boolean(true));
  return {make<OrIOp>(a.low, b.low), make<OrIOp>(a.high, b.high)};
}

Interval IntervalBuilder::negation(const Interval &a) {
  Value low = make<XOrIOp>(a.high, boolean(true));
  return {low, a.isSingle() ? low : make<XOrIOp>(a.low, boolean(true))};
}

Interval IntervalBuilder::select(const Interval &condition, const Interval &a, const Interval &b) {
  if (integerConstant(condition.low) == -1)
    return a;
  if (integerConstant(condition.high) == 0)
    return b;
  Interval mixed = a;
  if (!condition.isSingle()) {
    bool isBoolean = a.low.getType().isInteger(1);
    mixed.low = choose(condition.low, a.low, (isBoolean ? both(a, b) : minimum(a, b)).low);
    mixed.high = choose(condition.low, a.high, (isBoolean ? either(a, b) : maximum(a, b)).high);
  }
  return {choose(condition.high, mixed.low, b.low), choose(condition.high, mixed.high, b.high),
          hull(a.limits, b.limits)};
}

Interval IntervalBuilder::compare(Predicate predicate, const Interval &a, const Interval &b) {
  switch (predicate) {
  case Predicate::eq:
    return both(compare(Predicate::sle, a, b), compare(Predicate::sle, b, a));
  case Predicate::ne:
    return either(compare(Predicate::slt, a, b), compare(Predicate::slt, b, a));
  case Predicate::sgt:
    return compare(Predicate::slt, b, a);
  case Predicate::sge:
    return compare(Predicate::sle, b, a);
  default:
    break;
  }
  int margin = predicate == Predicate::slt ? 1 : 0;
  if (a.limits.greatest + margin <= b.limits.least)
    return Interval::single(boolean(true));
  if (a.limits.least + margin > b.limits.greatest)
    return Interval::single(boolean(false));
  return {test(predicate, a.high, b.low), test(predicate, a.low, b.high)};
}

Interval IntervalBuilder::sum(ArrayRef<std::pair<Interval, int64_t>> terms, int64_t offset,
                              Limits limits) {
  unsigned width = limits.fits32() ? 32 : 64;
  auto add = [&](Value total, Value end, int64_t factor) {
    Value multiple = make<MulIOp>(width == 64 ? widen(end) : end, integer(std::abs(factor), width));
    return factor < 0 ? make<SubIOp>(total, multiple) : make<AddIOp>(total, multiple);
  };
  // Single values go first, so that both ends share their sum.
  Interval total = Interval::single(integer(offset, width), limits);
  for (const auto &[term, factor] : terms)
    if (term.isSingle())
      total.low = total.high = add(total.low, term.low, factor);
  for (const auto &[term, factor] : terms) {
    if (term.isSingle())
      continue;
    total.low = add(total.low, factor < 0 ? term.high : term.low, factor);
    total.high = add(total.high, factor < 0 ? term.low : term.high, factor);
  }
  return total;
}

Interval IntervalBuilder::wrap(const Interval &exact) {
  if (exact.limits.fits32())
    return exact;
  Value low = make<TruncIOp>(builder.getI32Type(), exact.low);
  if (exact.isSingle())
    return Interval::single(low);
  Value high = make<TruncIOp>(builder.getI32Type(), exact.high);
  // The ends keep their distance only if they wrapped equally often.
  Value keepsOrder = test(Predicate::eq, make<SubIOp>(exact.low, widen(low)),
                          make<SubIOp>(exact.high, widen(high)));
  return provided(keepsOrder, {low, high});
}

Value IntervalBuilder::fits32(const Interval &exact) {
  if (exact.limits.fits32())
    return boolean(true);
  return allOf(test(Predicate::sge, exact.low, integer(INT32_MIN, 64)),
               test(Predicate::sle, exact.high, integer(INT32_MAX, 64)));
}

Interval IntervalBuilder::extend(const Interval &a) {
  Value low = widen(a.low);
  return {low, a.isSingle() ? low : widen(a.high), a.limits};
}

Interval IntervalBuilder::truncate(const Interval &a) {
  auto lowBits = [&](Value end) { return make<TruncIOp>(builder.getI32Type(), end); };
  Value low = lowBits(a.low);
  Interval ends{low, a.isSingle() ? low : lowBits(a.high)};
  if (a.limits.fits32())
    return {ends.low, ends.high, a.limits};
  if (a.isSingle())
    return ends;
  Value isShort = test(Predicate::ule, make<SubIOp>(a.high, a.low), integer(UINT32_MAX, 64));
  return provided(allOf(isShort, test(Predicate::sle, ends.low, ends.high)), ends);
}

Interval IntervalBuilder::add(const Interval &a, const Interval &b, bool subtracts) {
  Interval ends = subtracts ? Interval{make<SubIOp>(a.low, b.high), make<SubIOp>(a.high, b.low)}
                            : Interval{make<AddIOp>(a.low, b.low), make<AddIOp>(a.high, b.high)};
  Limits limits = a.limits + (subtracts ? b.limits * Limits{-1, -1} : b.limits);
  if (limits.liesIn(ends.limits))
    return {ends.low, ends.high, limits};
  // Ends that are less than 2^64 apart stay in order only if they wrapped equally often.
  Value isShort =
      test(Predicate::uge, make<SubIOp>(ends.high, ends.low), make<SubIOp>(a.high, a.low));
  return provided(allOf(isShort, test(Predicate::sle, ends.low, ends.high)), ends);
}

Value IntervalBuilder::magnitude(const Interval &a) {
  auto toReal = [&](Value end) { return make<SIToFPOp>(builder.getF32Type(), end); };
  return make<MaxNumFOp>(make<NegFOp>(toReal(a.low)), toReal(a.high));
}

Interval IntervalBuilder::corners(const Interval &a, const Interval &b, Limits limits,
                                  function_ref<Value(Value, Value)> apply) {
  Interval result{{}, {}, limits};
  for (Value x : a.ends())
    for (Value y : b.ends()) {
      Value corner = apply(x, y);
      result.low = result.low ? make<MinSIOp>(result.low, corner) : corner;
      result.high = result.high ? make<MaxSIOp>(result.high, corner) : corner;
    }
  return result;
}

Interval IntervalBuilder::multiply(const Interval &a, const Interval &b) {
  Limits limits = a.limits * b.limits;
  Interval products = corners(a, b, limits, [&](Value x, Value y) {
    return limits.fits32() ? make<MulIOp>(x, y) : make<MulIOp>(widen(x), widen(y));
  });
  if (a.width() == 32)
    return wrap(products);
  if (limits.fits64())
    return products;
  Value greatest = make<MulFOp>(magnitude(a), magnitude(b));
  return provided(make<CmpFOp>(CmpFPredicate::OLT, greatest, real(0x1p62, greatest.getType())),
                  {products.low, products.high});
}

Interval IntervalBuilder::divide(Operation &op, const Interval &a, const Interval &b) {
  Interval divisor = maximum(b, constant(1, b.width()));
  // Rounding moves a quotient by less than one, and never past zero.
  Limits limits{std::min<Limits::Bound>(a.limits.least, 0) / divisor.limits.least,
                std::max<Limits::Bound>(a.limits.greatest, 0) / divisor.limits.least};
  if (divisor.limits.least > 1)
    limits = limits + Limits{a.limits.least < 0 ? -1 : 0, 1};
  auto apply = [&](Value x, Value y) { return copy(op, {x, y}); };
  Interval quotient = divisor.isSingle()
                          ? Interval{apply(a.low, divisor.low), apply(a.high, divisor.low), limits}
                          : corners(a, divisor, limits, apply);
  return provided(compare(Predicate::sgt, b, constant(0, b.width())).low, quotient);
}

Interval IntervalBuilder::remainder(const Interval &a, const Interval &b) {
  unsigned width = a.width();
  Interval divisor = maximum(b, constant(1, width));
  Value onePeriod = allOf(isPoint(divisor), test(Predicate::eq, make<DivSIOp>(a.low, divisor.low),
                                                 make<DivSIOp>(a.high, divisor.low)));
  Value largest = make<SubIOp>(divisor.high, integer(1, width));
  Limits rests{1 - divisor.limits.greatest, divisor.limits.greatest - 1};
  Value least = choose(compare(Predicate::slt, a, constant(0, width)).high,
                       make<SubIOp>(integer(0, width), largest), integer(0, width));
  Interval result{choose(onePeriod, make<RemSIOp>(a.low, divisor.low), least),
                  choose(onePeriod, make<RemSIOp>(a.high, divisor.low), largest),
                  {a.limits.least < 0 ? rests.least : 0, rests.greatest}};
  return provided(compare(Predicate::sgt, b, constant(0, width)).low, result);
}

Interval IntervalBuilder::shiftRight(const Interval &a, const Interval &count) {
  unsigned width = a.width();
  Interval bits = minimum(maximum(count, constant(0, width)), constant(width - 1, width));
  auto fewest = static_cast<int>(bits.limits.least);
  Limits limits = hull({a.limits.least >> fewest, a.limits.greatest >> fewest}, {0, 0});
  auto apply = [&](Value x, Value y) { return make<ShRSIOp>(x, y); };
  if (bits.isSingle())
    return {apply(a.low, bits.low), apply(a.high, bits.low), limits};
  return corners(a, bits, limits, apply);
}

Interval IntervalBuilder::keepBits(const Interval &a, uint64_t mask) {
  auto word = [&](uint64_t bits) { return integer(static_cast<int64_t>(bits), a.width()); };
  auto masked = [&](Value end, uint64_t bits) { return make<AndIOp>(end, word(bits)); };
  Interval ends{masked(a.low, mask), masked(a.high, mask)};
  unsigned top = std::bit_width(mask);
  if (top == a.width())
    return ends;
  uint64_t above = ~uint64_t{0} << top;
  Value onePeriod = test(Predicate::eq, masked(a.low, above), masked(a.high, above));
  return {
      choose(onePeriod, ends.low, word(0)), choose(onePeriod, ends.high, word(mask)), {0, mask}};
}

IntervalBuilder::Bits IntervalBuilder::bitsOf(const Interval &a) {
  if (a.isSingle())
    return {a.low, a.low};
  // The bits above the highest in which the ends differ are the same all over the box.
  Value varying = make<XOrIOp>(a.low, a.high);
  for (unsigned shift = 1; shift < a.width(); shift *= 2)
    varying = make<OrIOp>(varying, make<ShRSIOp>(varying, integer(shift, a.width())));
  Value possible = make<OrIOp>(a.low, varying);
  return {make<XOrIOp>(possible, varying), possible};
}

IntervalBuilder::Bits IntervalBuilder::bitwise(Operation &op, const Bits &a, const Bits &b) {
  if (!isa<XOrIOp>(op))
    return {copy(op, {a.sure, b.sure}), copy(op, {a.possible, b.possible})};
  Value varying = make<OrIOp>(make<XOrIOp>(a.sure, a.possible), make<XOrIOp>(b.sure, b.possible));
  Value possible = make<OrIOp>(make<XOrIOp>(a.sure, b.sure), varying);
  return {make<XOrIOp>(possible, varying), possible};
}

Interval IntervalBuilder::spannedBy(const Bits &bits) {
  // They are in the other order if the sign varies.
  return provided(test(Predicate::sle, bits.sure, bits.possible), {bits.sure, bits.possible});
}

Interval IntervalBuilder::absolute(const Interval &a) {
  unsigned width = a.width();
  Value negated = make<SubIOp>(integer(0, width), a.low);
  if (a.isSingle())
    return Interval::single(make<MaxSIOp>(a.low, negated));
  Interval opposite{make<SubIOp>(integer(0, width), a.high), negated, a.limits * Limits{-1, -1}};
  return provided(compare(Predicate::sgt, a, constant(llvm::minIntN(width), width)).low,
                  maximum(maximum(a, opposite), constant(0, width)));
}

Interval IntervalBuilder::minimum(const Interval &a, const Interval &b) {
  if (a.limits.greatest <= b.limits.least)
    return a;
  Value low = make<MinSIOp>(a.low, b.low);
  return {
      low,
      a.isSingle() && b.isSingle() ? low : make<MinSIOp>(a.high, b.high),
      {std::min(a.limits.least, b.limits.least), std::min(a.limits.greatest, b.limits.greatest)}};
}

Interval IntervalBuilder::maximum(const Interval &a, const Interval &b) {
  if (a.limits.least >= b.limits.greatest)
    return a;
  Value low = make<MaxSIOp>(a.low, b.low);
  return {
      low,
      a.isSingle() && b.isSingle() ? low : make<MaxSIOp>(a.high, b.high),
      {std::max(a.limits.least, b.limits.least), std::max(a.limits.greatest, b.limits.greatest)}};
}

} // namespace treadle::compiler
