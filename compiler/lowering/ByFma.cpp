#include "compiler/lowering/ByFma.h"

#include "compiler/lowering/DoubleMath.h"

#include <bit>

namespace treadle::lowering {
namespace {

/// Within 2^-22, as the hardware's is. It gives exactly 1 at 0, and 0 from -126.5 down.
Val powerOfTwo(Emitter &e, Val x) {
  // The sum has the nearest integer, with an f32's bias, in its lowest bits.
  constexpr double rounder = 0x1.8p23 + 127;
  const Val bounded = e.purePtx("max.NaN.f32 $0, $1, $2;", e.f32Type(), {x, e.f32(-127)});
  const Val sum = bounded + rounder;
  const Val fraction = bounded - (sum - rounder);
  return bitcast(bitcast(sum, e.i32Type()) << 23, e.f32Type()) *
         polynomial(fraction,
                    {0.00132647273, 0.00967151299, 0.0555073358, 0.240222424, 0.693147004, 1.0});
}

/// Of a number from 1 up, within 2^-22. It gives 0 from about 2^127 on, infinity included.
Val reciprocal(Emitter &e, Val x) {
  // Subtracting the bits from these gives a first guess within 5.1%.
  constexpr int mirror = 0x7ef311c7;
  const Val bounded =
      e.purePtx("min.NaN.f32 $0, $1, $2;", e.f32Type(), {x, e.f32(std::bit_cast<float>(mirror))});
  const Val guess = bitcast(mirror - bitcast(bounded, e.i32Type()), e.f32Type());
  // LLVM would negate `bounded` by an instruction of its own.
  const Val excess = fma(bounded, guess, -1);
  const Val better = fma(guess, fma(excess, excess, -excess), guess);
  return fma(-better, fma(bounded, better, -1), better);
}

} // namespace

std::optional<Val> lowerByFma(Emitter &e, mlir::Operation &op, llvm::ArrayRef<Val> operands,
                              int index) {
  // Blocks start at multiples of 16 keys, so the choice for a key is the same in any of them.
  constexpr int rank[] = {0, 2, 1, 3};
  const auto share = op.getAttrOfType<mlir::IntegerAttr>(tile::byFmaAttribute);
  if (!share || rank[index % 4] >= share.getInt())
    return std::nullopt;
  return operands.size() == 1 ? powerOfTwo(e, operands[0]) : reciprocal(e, operands[1]);
}

} // namespace treadle::lowering
