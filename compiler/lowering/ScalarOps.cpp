// Maths functions as short branch-free sequences. ptxas turns an IEEE division or square root into
// a call, and a call inside a wgmma pipeline serialises the pipeline.
#include "compiler/lowering/Conversions.h"
#include "compiler/lowering/DoubleMath.h"
#include "compiler/lowering/Lowering.h"
#include "compiler/lowering/Offsets.h"
#include "compiler/lowering/Remainder.h"
#include "dialect/attn/Precision.h"
#include "runtime/Fail.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/ADT/TypeSwitch.h"

#include <fmt/format.h>

#include <limits>
#include <numbers>

using namespace mlir;

namespace treadle::lowering {
namespace {

Val hardware(Emitter &e, const char *instruction, Val x) {
  return e.purePtx(fmt::format("{}.f32 $0, $1;", instruction), e.f32Type(), x);
}

Val fastExp2(Emitter &e, Val x) { return hardware(e, "ex2.approx.ftz", x); }
Val fastLog2(Emitter &e, Val x) { return hardware(e, "lg2.approx", x); }
Val reciprocal(Emitter &e, Val x) { return hardware(e, "rcp.approx.ftz", x); }
Val nearestInteger(Emitter &e, Val x) { return hardware(e, "cvt.rni.f32", x); }

/// The correction makes an exact quotient exact, which `floor` and rounding to 8 bits depend on.
Val divide(Emitter &e, Val a, Val b) {
  const Val estimate = e.purePtx("div.full.f32 $0, $1, $2;", e.f32Type(), {a, b});
  const Val corrected = fma(fma(-estimate, b, a), reciprocal(e, b), estimate);
  return select(abs(corrected) < std::numeric_limits<double>::infinity(), corrected, estimate);
}

/// Rounding the power of two would cost a large argument its last bits, so that is made up for.
Val exponential(Emitter &e, Val x) {
  constexpr double high = static_cast<float>(std::numbers::ln2);
  const Val power = x * std::numbers::log2e;
  const Val lost = fma(power, high - std::numbers::ln2, fma(power, -high, x));
  // The limits matter only where the result is 0 or infinite.
  return fastExp2(e, power) * clamp(lost + 1, 0.5, 2);
}

Val hyperbolicTangent(Emitter &e, Val x) {
  const Val large = fma(reciprocal(e, fastExp2(e, x * (2 * std::numbers::log2e)) + 1), -2, 1);
  const Val small = x * polynomial(x * x, {-17.0 / 315, 2.0 / 15, -1.0 / 3, 1.0});
  return select(abs(x) < 0.2, small, large);
}

/// To [-pi, pi], where the hardware's sine and cosine are accurate.
Val reduceAngle(Emitter &e, Val x) {
  constexpr double turn = 2 * std::numbers::pi;
  constexpr double high = static_cast<float>(turn);
  const Val turns = nearestInteger(e, x * (1 / turn));
  return fma(turns, high - turn, fma(turns, -high, x));
}

Val power(Emitter &e, Val base, Val exponent) {
  return signedPower(e, base, exponent, fastExp2(e, exponent * fastLog2(e, abs(base))));
}

/// Abramowitz and Stegun, 7.1.26: within 1.5e-7.
Val errorFunction(Emitter &e, Val x) {
  const Val t = reciprocal(e, fma(abs(x), 0.3275911, 1));
  const Val tail =
      t * fastExp2(e, x * x * -std::numbers::log2e) *
      polynomial(t, {1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592});
  return select(x < 0, tail - 1, 1 - tail);
}

Val read(Emitter &e, tile::ReadOp op, Val address, Val valid) {
  const Type stored = op.getStored();
  const int bits = 8 * tile::bytesOf(stored);
  const bool isSigned = stored.isSignlessInteger() && !stored.isInteger(1);
  const Val raw = e.purePtx(fmt::format("mov.b{} $0, 0; @$2 ld.global.nc.{}{} $0, [$1];",
                                        std::max(bits, 32), isSigned ? 's' : 'u', bits),
                            bits == 64 ? e.i64Type() : e.i32Type(), {address, valid});
  if (stored.isInteger())
    return cast(stored.isInteger(1) ? raw != 0 : raw, op.getType());
  return tile::isPacked(stored) ? unpack(e, raw, stored, 1).front() : bitcast(raw, stored);
}

Val callExtern(Emitter &e, attn::CallOp op, ArrayRef<Val> operands) {
  const std::optional<StringRef> ptx = op.function().getPtx();
  if (!ptx)
    fail(ErrorKind::Internal, "'{}' has not been compiled", op.getCallee().str());
  const auto held = [&](Type type) { return type.isInteger(1) ? e.i32Type() : type; };
  const Val result =
      e.purePtx(ptx->str(), held(op.getType()),
                llvm::map_to_vector(operands, [&](Val x) { return cast(x, held(x.type())); }));
  return op.getType().isInteger(1) ? result != 0 : result;
}

bool mayApproximate(Operation &op) {
  auto fast = dyn_cast<arith::ArithFastMathInterface>(op);
  return fast &&
         bitEnumContainsAny(fast.getFastMathFlagsAttr().getValue(), arith::FastMathFlags::afn);
}

/// For the ops that have a faster form which rounds otherwise.
std::optional<Val> roundOnce(Emitter &e, Operation &op, ArrayRef<Val> operands) {
  const Type type = op.getResult(0).getType();
  // Neither LLVM nor ptxas fuses this product with a sum.
  if (isa<arith::MulFOp>(op))
    return e.purePtx(fmt::format("mul.rn.f{} $0, $1, $2;", type.getIntOrFloatBitWidth()), type,
                     operands);
  if (isa<arith::SIToFPOp, arith::SubFOp>(op))
    return e.copy(op, operands);
  if (!type.isF32() || !isa<math::ExpOp, math::Exp2Op, math::LogOp, math::Log2Op, math::SqrtOp,
                            math::RsqrtOp, math::PowFOp>(op))
    return std::nullopt;
  const auto widen = [&](Val x) { return cast(x, e.ir().getF64Type()); };
  return toF32(lowerDoubleOp(e, op, llvm::map_to_vector(operands, widen)));
}

} // namespace

Val lowerScalarOp(Emitter &e, Operation &op, ArrayRef<Val> operands) {
  if (auto readOp = dyn_cast<tile::ReadOp>(op))
    return read(e, readOp, operands[0], operands[1]);
  if (auto call = dyn_cast<attn::CallOp>(op))
    return callExtern(e, call, operands);
  if (isa<arith::RemFOp>(op))
    return exactRemainder(e, operands[0], operands[1]);
  if (op.hasAttr(tile::inBranchAttribute))
    return e.purePtx("cvt.rz.f32.s32 $0, $1;", e.f32Type(), operands);
  if (op.hasAttr(attn::exactAttribute))
    if (const std::optional<Val> exact = roundOnce(e, op, operands))
      return *exact;
  if (const std::optional<Val> folded = foldOffsets(e, op, operands))
    return *folded;
  if (!operands.empty() && op.getResult(0).getType().isF64())
    return lowerDoubleOp(e, op, operands);
  if (operands.empty() || !op.getResult(0).getType().isF32())
    return e.copy(op, operands);
  const Val x = operands.front();
  const auto angle = [&] { return mayApproximate(op) ? x : reduceAngle(e, x); };
  return llvm::TypeSwitch<Operation *, Val>(&op)
      .Case([&](arith::DivFOp) {
        if (op.hasAttr(tile::reciprocalAttribute))
          return reciprocal(e, operands[1]);
        return divide(e, x, operands[1]);
      })
      .Case([&](math::Exp2Op) { return fastExp2(e, x); })
      .Case([&](math::ExpOp) {
        return mayApproximate(op) ? fastExp2(e, x * std::numbers::log2e) : exponential(e, x);
      })
      .Case([&](math::Log2Op) { return fastLog2(e, x); })
      .Case([&](math::LogOp) { return fastLog2(e, x) * std::numbers::ln2; })
      .Case([&](math::SqrtOp) { return hardware(e, "sqrt.approx", x); })
      .Case([&](math::RsqrtOp) { return hardware(e, "rsqrt.approx", x); })
      .Case([&](math::SinOp) { return hardware(e, "sin.approx.ftz", angle()); })
      .Case([&](math::CosOp) { return hardware(e, "cos.approx.ftz", angle()); })
      .Case([&](math::PowFOp) { return power(e, x, operands[1]); })
      .Case([&](math::ErfOp) { return errorFunction(e, x); })
      .Case([&](math::TanhOp) {
        return mayApproximate(op) ? hardware(e, "tanh.approx", x) : hyperbolicTangent(e, x);
      })
      .Default([&](Operation *) { return e.copy(op, operands); });
}

} // namespace treadle::lowering
