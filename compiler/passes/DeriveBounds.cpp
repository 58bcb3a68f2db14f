// The mask analysis: `bounds` is `keep` evaluated on intervals.
//
// It is sound for any argument values, on a box whose rows and keys lie in [0, 2^31 - 1024) and
// that ends less than 1024 past the request's last row and key.
#include "compiler/passes/Intervals.h"
#include "compiler/passes/Passes.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

#include <cmath>

namespace treadle::compiler {
namespace {

using namespace mlir;
using namespace mlir::arith;
using attn::Coordinate;

/// A product, quotient or the like takes some twenty ops on intervals. Beyond this many, those that
/// follow count as unknown, which keeps compiles quick; comparisons of sums are still exact.
constexpr int maxCostlyOps = 96;

CmpIPredicate withSign(CmpIPredicate predicate) {
  using enum CmpIPredicate;
  static constexpr std::pair<CmpIPredicate, CmpIPredicate> twins[] = {
      {ult, slt}, {ule, sle}, {ugt, sgt}, {uge, sge}};
  for (auto [from, to] : twins)
    if (predicate == from)
      return to;
  return predicate;
}

/// Whether `op` is monotonic in each operand, as a kernel rounds it too. A function of an f32 is,
/// because it is computed in f64 when a mask depends on it.
bool isMonotonic(Operation &op) {
  if (isa<MinNumFOp, MaxNumFOp, MinimumFOp, MaximumFOp, math::FloorOp, math::CeilOp, math::TruncOp,
          math::RoundEvenOp>(op))
    return true;
  if (!op.getResult(0).getType().isF32())
    return false;
  if (isa<math::PowFOp>(op)) {
    // With a fraction, a negative base gives NaN. With a tiny one, errors would decide the order.
    const double exponent = std::abs(floatConstant(op.getOperand(1)).value_or(0));
    return exponent > 0x1p-10 && exponent != std::trunc(exponent);
  }
  return isa<math::SqrtOp, math::RsqrtOp, math::ExpOp, math::Exp2Op, math::LogOp, math::Log2Op>(op);
}

bool isSquare(Operation &op) {
  return isa<MulIOp, MulFOp>(op) && op.getOperand(0) == op.getOperand(1);
}

class BoundsEmitter {
public:
  explicit BoundsEmitter(attn::AttentionOp kernel)
      : kernel_(kernel), keep_(kernel.getKeep().front()), forms_(keep_),
        out_(kernel.getBounds().emplaceBlock(), kernel.getLoc()) {}

  void emit() {
    for (Operation &op : keep_.without_terminator()) {
      SmallVector<Interval> operands;
      for (Value operand : op.getOperands())
        operands.push_back(intervals_.at(operand));
      for (Value result : op.getResults()) {
        Interval interval =
            op.getNumResults() == 1 ? bound(op, operands) : out_.anything(result.getType());
        intervals_[result] = interval;
      }
    }
    Interval kept = intervals_.at(keep_.getTerminator()->getOperand(0));
    attn::YieldOp::create(out_.builder, out_.location, ValueRange{kept.high, kept.low});
    tidy(kernel_.getBounds().front());
  }

private:
  Interval intervalOf(const Atom &atom) {
    if (!atom.coordinate)
      return intervals_.at(atom.value);
    Coordinate which = *atom.coordinate;
    Interval &interval = coordinates_[static_cast<size_t>(which)];
    if (interval.low)
      return interval;
    if (llvm::is_contained(
            {Coordinate::QHead, Coordinate::QRow, Coordinate::QPos, Coordinate::KPos}, which)) {
      auto range = attn::CoordRangeOp::create(out_.builder, out_.location, which);
      interval = {range.getLow(), range.getHigh(), limitsOf(which, kernel_)};
    } else {
      interval = Interval::single(out_.make<attn::CoordOp>(which), limitsOf(which, kernel_));
    }
    return interval;
  }

  /// The value of `form` before it wraps, unless that might not fit 64 bits.
  std::optional<Interval> exactly(const Affine &form) {
    Limits limits = form.limits([&](const Atom &atom) { return intervalOf(atom).limits; });
    if (!limits.fits64())
      return std::nullopt;
    SmallVector<std::pair<Interval, int64_t>> terms;
    for (const auto &[atom, factor] : form.terms)
      terms.emplace_back(intervalOf(atom), factor);
    return out_.sum(terms, form.constant, limits);
  }

  bool shareVariable(const Affine &a, const Affine &b) {
    Affine other = b.inRows();
    return llvm::any_of(a.inRows().terms, [&](const Affine::Term &term) {
      return other.factorOf(term.atom) != 0 && !intervalOf(term.atom).isSingle();
    });
  }

  Interval compareIntegers(CmpIOp op, CmpIPredicate predicate, ArrayRef<Interval> operands) {
    Interval separately = out_.compare(predicate, operands[0], operands[1]);
    Affine left = forms_[op.getLhs()];
    Affine right = forms_[op.getRhs()];
    if (!shareVariable(left, right))
      return separately;
    // Where neither side wraps, their difference has the sign of the comparison.
    std::optional<Interval> a = exactly(left), b = exactly(right);
    std::optional<Interval> difference = exactly(left.plus(right, -1));
    if (!a || !b || !difference)
      return separately;
    Value zero = out_.integer(0, difference->low.getType().getIntOrFloatBitWidth());
    Interval together = out_.compare(predicate, *difference, Interval::single(zero, {0, 0}));
    Value neitherWraps = out_.make<AndIOp>(out_.fits32(*a), out_.fits32(*b));
    return out_.select(Interval::single(neitherWraps), together, separately);
  }

  Interval readRange(attn::ReadOp read, ArrayRef<Interval> indices) {
    SmallVector<Value> first, last;
    for (const Interval &index : indices) {
      first.push_back(index.low);
      last.push_back(index.high);
    }
    auto range = attn::ReadRangeOp::create(out_.builder, out_.location, read.getTableAttr(), first,
                                           last, read.getStoredAttr());
    Interval values{range.getLow(), range.getHigh()};
    if (!read.getType().isInteger(1))
      return values;
    return out_.compare(CmpIPredicate::ne, values, out_.constant(0));
  }

  std::optional<Interval> boundBoolean(Operation &op, ArrayRef<Interval> in) {
    if (isa<AndIOp>(op))
      return out_.both(in[0], in[1]);
    if (isa<OrIOp>(op))
      return out_.either(in[0], in[1]);
    if (isa<XOrIOp>(op))
      return out_.select(in[1], out_.negation(in[0]), in[0]);
    if (auto comparison = dyn_cast<CmpFOp>(op))
      return out_.compare(comparison.getPredicate(), in[0], in[1]);
    auto comparison = dyn_cast<CmpIOp>(op);
    if (!comparison)
      return std::nullopt;
    CmpIPredicate predicate = comparison.getPredicate();
    Type compared = comparison.getLhs().getType();
    if (compared.isInteger(1) && predicate == CmpIPredicate::eq)
      return out_.select(in[1], in[0], out_.negation(in[0]));
    if (compared.isInteger(1) && predicate == CmpIPredicate::ne)
      return out_.select(in[1], out_.negation(in[0]), in[0]);
    if (compared.isInteger(1))
      return std::nullopt;
    Interval result = compared.isInteger(32) ? compareIntegers(comparison, withSign(predicate), in)
                                             : out_.compare(withSign(predicate), in[0], in[1]);
    return withSign(predicate) == predicate ? result : ifNonNegative(in, result);
  }

  /// Unsigned ops agree with signed ones there.
  Interval ifNonNegative(ArrayRef<Interval> in, const Interval &result) {
    Interval least = out_.minimum(in[0], in[1]);
    return out_.provided(
        out_.compare(CmpIPredicate::sge, least, out_.constant(0, least.width())).low, result);
  }

  /// A chain of bit operations, such as a Morton code's, keeps the bits that an interval forgets.
  IntervalBuilder::Bits bitsOf(Value value) {
    if (const auto known = bits_.find(value); known != bits_.end())
      return known->second;
    Operation *op = value.getDefiningOp();
    const bool isPlainShift =
        isa<ShRSIOp, ShLIOp>(op) &&
        static_cast<uint64_t>(integerConstant(op->getOperand(1)).value_or(-1)) <
            value.getType().getIntOrFloatBitWidth();
    const bool isSingle = intervals_.contains(value) && intervals_.at(value).isSingle();
    IntervalBuilder::Bits bits;
    if ((isa<AndIOp, OrIOp, XOrIOp>(op) || isPlainShift) && !isSingle) {
      const IntervalBuilder::Bits first = bitsOf(op->getOperand(0));
      bits = out_.bitwise(*op, first, bitsOf(op->getOperand(1)));
    } else {
      bits = out_.bitsOf(intervals_.at(value));
    }
    return bits_[value] = bits;
  }

  std::optional<Interval> boundInteger(Operation &op, ArrayRef<Interval> in) {
    unsigned width = op.getResult(0).getType().getIntOrFloatBitWidth();
    // Sums of i32 have affine forms, and do not come here.
    if (isa<AddIOp, SubIOp>(op))
      return out_.add(in[0], in[1], isa<SubIOp>(op));
    if (isa<XOrIOp>(op) && integerConstant(op.getOperand(1)) == -1)
      return out_.add(in[1], in[0], /*subtracts=*/true);
    if (isSquare(op)) {
      const Interval size = out_.absolute(in[0]);
      return out_.multiply(size, size);
    }
    if (isa<MulIOp>(op))
      return out_.multiply(in[0], in[1]);
    if (isa<DivSIOp, FloorDivSIOp, CeilDivSIOp>(op))
      return out_.divide(op, in[0], in[1]);
    if (isa<RemSIOp>(op))
      return out_.remainder(in[0], in[1]);
    if (isa<ShRSIOp>(op))
      return out_.shiftRight(in[0], in[1]);
    if (isa<ShLIOp>(op) && in[1].isSingle())
      return out_.multiply(in[0],
                           Interval::single(out_.make<ShLIOp>(out_.integer(1, width), in[1].low)));
    if (isa<MinSIOp>(op))
      return out_.minimum(in[0], in[1]);
    if (isa<MinUIOp>(op))
      return ifNonNegative(in, out_.minimum(in[0], in[1]));
    if (isa<MaxSIOp>(op))
      return out_.maximum(in[0], in[1]);
    if (isa<ExtUIOp>(op) && op.getOperand(0).getType().isInteger(1))
      return out_.select(in[0], out_.constant(1, width), out_.constant(0, width));
    if (isa<AndIOp>(op))
      for (int side : {0, 1})
        if (std::optional<int64_t> mask = integerConstant(op.getOperand(side)))
          if (uint64_t bits = *mask & llvm::maxUIntN(width);
              llvm::isShiftedMask_64(bits) &&
              !isa<OrIOp, XOrIOp>(op.getOperand(1 - side).getDefiningOp()))
            return out_.keepBits(in[1 - side], bits);
    if (isa<AndIOp, OrIOp, XOrIOp>(op))
      return out_.spannedBy(bitsOf(op.getResult(0)));
    if (isa<FPToSIOp>(op))
      return out_.toInteger(op, in[0]);
    return std::nullopt;
  }

  std::optional<Interval> boundReal(Operation &op, ArrayRef<Interval> in) {
    const bool areOneValueEach =
        llvm::all_of(in, [](const Interval &a) { return a.low == a.high; });
    if (isSquare(op) && !areOneValueEach) {
      const Interval size = out_.absoluteReal(in[0]);
      return out_.monotonic(op, {size, size});
    }
    if (isa<SIToFPOp, ExtFOp, TruncFOp, NegFOp, AddFOp, SubFOp, MulFOp>(op) ||
        (isa<DivFOp>(op) && in[1].isSingle()))
      return out_.monotonic(op, in);
    if (areOneValueEach)
      return std::nullopt;
    if (isMonotonic(op))
      return out_.monotonic(op, in);
    if (isa<DivFOp>(op))
      return out_.divideReal(op, in[0], in[1]);
    if (isa<math::AbsFOp>(op))
      return out_.absoluteReal(in[0]);
    if (isa<SelectOp>(op))
      return out_.selectReal(in[0], in[1], in[2]);
    return std::nullopt;
  }

  std::optional<Interval> boundVarying(Operation &op, ArrayRef<Interval> in) {
    Type type = op.getResult(0).getType();
    if (!type.isInteger(1) && ++costlyOps_ > maxCostlyOps)
      return out_.anything(type);
    if (isa<FloatType>(type))
      return boundReal(op, in);
    if (auto read = dyn_cast<attn::ReadOp>(op))
      return readRange(read, in);
    if (isa<SelectOp>(op))
      return out_.select(in[0], in[1], in[2]);
    return type.isInteger(1) ? boundBoolean(op, in) : boundInteger(op, in);
  }

  Interval bound(Operation &op, ArrayRef<Interval> operands) {
    Value result = op.getResult(0);
    if (forms_.has(result)) {
      std::optional<Interval> exact = exactly(forms_[result]);
      return exact ? out_.wrap(*exact) : out_.atPoint(op, operands);
    }
    if (std::optional<int64_t> constant = integerConstant(result);
        constant && result.getType().isInteger(64))
      return out_.constant(*constant, 64);
    if (isa<ExtSIOp>(op) && operands[0].width() == 32)
      return out_.extend(operands[0]);
    if (isa<TruncIOp>(op) && result.getType().isInteger(32))
      return out_.truncate(operands[0]);
    if (isa<math::AbsIOp>(op))
      return out_.absolute(operands[0]);
    if (!isa<ArithDialect>(op.getDialect()) && !isMonotonic(op) &&
        !isa<attn::ArgOp, attn::ExtentOp, attn::ReadOp, math::AbsFOp>(op))
      return out_.anything(result.getType());
    if (!llvm::all_of(operands, std::mem_fn(&Interval::isSingle)))
      if (std::optional<Interval> interval = boundVarying(op, operands))
        return *interval;
    return out_.atPoint(op, operands);
  }

  attn::AttentionOp kernel_;
  Block &keep_;
  AffineForms forms_;
  IntervalBuilder out_;
  int costlyOps_ = 0;
  DenseMap<Value, Interval> intervals_;
  DenseMap<Value, IntervalBuilder::Bits> bits_;
  std::array<Interval, attn::getMaxEnumValForCoordinate() + 1> coordinates_;
};

struct DeriveBoundsPass : PassWrapper<DeriveBoundsPass, OperationPass<ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(DeriveBoundsPass)

  StringRef getArgument() const override { return "attn-derive-bounds"; }
  StringRef getDescription() const override {
    return "Derive from each mask which boxes of rows and keys are empty and which are full";
  }

  void runOnOperation() override {
    for (auto kernel : getOperation().getOps<attn::AttentionOp>()) {
      kernel.getBounds().getBlocks().clear();
      if (!kernel.getKeep().empty())
        BoundsEmitter(kernel).emit();
    }
  }
};

} // namespace

std::unique_ptr<mlir::Pass> createDeriveBoundsPass() {
  return std::make_unique<DeriveBoundsPass>();
}

} // namespace treadle::compiler
