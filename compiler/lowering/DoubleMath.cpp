#include "compiler/lowering/DoubleMath.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/ADT/TypeSwitch.h"

#include <fmt/format.h>

#include <bit>
#include <numbers>

using namespace mlir;

namespace treadle::lowering {
namespace {

using Limits = std::numeric_limits<double>;

constexpr int mantissaBits = 52;
constexpr int bias = 1023;
constexpr double turn = 2 * std::numbers::pi;

Val nearestInteger(Emitter &e, Val x) {
  return e.purePtx(fmt::format("cvt.rni.f{0}.f{0} $0, $1;", x.type().getIntOrFloatBitWidth()),
                   x.type(), x);
}

Val finiteOr(Val x, Val otherwise) { return select(abs(x) < Limits::infinity(), x, otherwise); }

/// The hardware gives 20 bits, and each step doubles them. A zero or an infinity gives NaN in the
/// steps, but the right value in the estimate.
Val divide(Emitter &e, Val a, Val b) {
  const Val estimate = e.purePtx("rcp.approx.ftz.f64 $0, $1;", b.type(), b);
  const Val reciprocal = fma(fma(-b, estimate, 1), estimate, estimate);
  const Val quotient = a * reciprocal;
  return finiteOr(fma(fma(-quotient, b, a), reciprocal, quotient), a * estimate);
}

Val squareRoot(Emitter &e, Val x) {
  Val inverse = e.purePtx("rsqrt.approx.ftz.f64 $0, $1;", x.type(), x);
  inverse = fma(fma(-x * inverse, inverse, 1), inverse * 0.5, inverse);
  const Val root = x * inverse;
  return finiteOr(fma(fma(-root, root, x), inverse * 0.5, root),
                  select(x < 0, Limits::quiet_NaN(), x));
}

/// With x = m 2^n and m near 1, log m is twice the inverse tanh of (m - 1) / (m + 1).
Val binaryLog(Emitter &e, Val x) {
  constexpr int terms = 10;
  constexpr int64_t lowestMantissa = std::bit_cast<int64_t>(std::numbers::sqrt2 / 2);
  const Val bits = bitcast(x, e.i64Type());
  const Val biased =
      (bits + e.i64((int64_t{bias} << mantissaBits) - lowestMantissa)) >> mantissaBits;
  const Val m = bitcast(bits - ((biased - bias) << mantissaBits), x.type());
  const Val s = divide(e, m - 1, m + 1);
  std::array<double, terms> coefficients{};
  for (int i = 0; i < terms; ++i)
    coefficients[terms - 1 - i] = 2 * std::numbers::log2e / (2 * i + 1);
  const Val result = fma(s, polynomial(s * s, coefficients), cast(toI32(biased) - bias, x.type()));
  const Val special = select(x < 0, Limits::quiet_NaN(), select(x < 1, -Limits::infinity(), x));
  return select(x >= Limits::min() && x < Limits::infinity(), result, special);
}

/// A power of two times the Taylor series of what is left, which is at most 1/2.
Val binaryExp(Emitter &e, Val x) {
  constexpr int degree = 12;
  std::array<double, degree + 1> coefficients{};
  coefficients[degree] = 1;
  for (int i = 1; i <= degree; ++i)
    coefficients[degree - i] = coefficients[degree - i + 1] * std::numbers::ln2 / i;
  const Val limited = clamp(x, -bias, bias + 1);
  const Val whole = nearestInteger(e, limited);
  const Val scale = bitcast(toI64(toI32(whole) + bias) << mantissaBits, x.type());
  // NOLINTNEXTLINE(misc-redundant-expression): a test for NaN
  return select(x == x, polynomial(limited - whole, coefficients) * scale, x);
}

/// Whole turns are dropped in f64, so the hardware sees an angle within [-pi, pi].
Val trigonometric(Emitter &e, const char *function, Val x) {
  const Val turns = x * (1 / turn);
  const Val angle = toF32((turns - nearestInteger(e, turns)) * turn);
  return cast(e.purePtx(fmt::format("{}.approx.ftz.f32 $0, $1;", function), e.f32Type(), angle),
              x.type());
}

} // namespace

Val polynomial(Val x, ArrayRef<double> coefficients) {
  Val sum = coefficients.front();
  for (const double coefficient : coefficients.drop_front())
    sum = fma(sum, x, coefficient);
  return sum;
}

Val signedPower(Emitter &e, Val base, Val exponent, Val magnitude) {
  const auto isWhole = [&](Val x) { return nearestInteger(e, x) == x; };
  const Val negative = select(isWhole(exponent * 0.5), magnitude,
                              select(isWhole(exponent), -magnitude, Limits::quiet_NaN()));
  return select(exponent == 0 || base == 1, 1, select(base < 0, negative, magnitude));
}

Val lowerDoubleOp(Emitter &e, Operation &op, ArrayRef<Val> operands) {
  const Val x = operands.front();
  return llvm::TypeSwitch<Operation *, Val>(&op)
      .Case([&](arith::DivFOp) { return divide(e, x, operands[1]); })
      .Case([&](math::Exp2Op) { return binaryExp(e, x); })
      .Case([&](math::ExpOp) { return binaryExp(e, x * std::numbers::log2e); })
      .Case([&](math::Log2Op) { return binaryLog(e, x); })
      .Case([&](math::LogOp) { return binaryLog(e, x) * std::numbers::ln2; })
      .Case([&](math::SqrtOp) { return squareRoot(e, x); })
      .Case([&](math::RsqrtOp) { return divide(e, e.materialize(1, x.type()), squareRoot(e, x)); })
      .Case([&](math::SinOp) { return trigonometric(e, "sin", x); })
      .Case([&](math::CosOp) { return trigonometric(e, "cos", x); })
      .Case([&](math::PowFOp) {
        return signedPower(e, x, operands[1], binaryExp(e, operands[1] * binaryLog(e, abs(x))));
      })
      .Default([&](Operation *) { return e.copy(op, operands); });
}

} // namespace treadle::lowering
