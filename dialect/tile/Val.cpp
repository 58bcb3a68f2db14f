#include "dialect/tile/Val.h"

#include "dialect/tile/Builder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace treadle::tile {
namespace {

/// Gives the operands one element type, and returns their builder.
Builder &unify(MutableArrayRef<Val> operands, Builder *builder = nullptr) {
  Type type;
  for (const Val &operand : operands) {
    if (operand.isLiteral())
      continue;
    builder = &operand.builder();
    if (!type || bytesOf(operand.element()) > bytesOf(type))
      type = operand.element();
  }
  for (Val &operand : operands) {
    operand = cast(builder->materialize(operand, type), type ? type : builder->typeOf(operand));
    type = operand.element();
  }
  return *builder;
}

template <typename Op, typename... Leading>
Val apply(ArrayRef<Val> operands, Leading... leading) {
  Builder &b = operands.front().builder();
  return b.elementwise(operands, [&](ValueRange scalars) {
    if constexpr (sizeof...(Leading) == 0)
      return b.ir().createOrFold<Op>(b.loc(), scalars);
    else if constexpr (Op::template hasTrait<OpTrait::OneOperand>())
      return b.ir().createOrFold<Op>(b.loc(), leading..., scalars[0]);
    else
      return b.ir().createOrFold<Op>(b.loc(), leading..., scalars[0], scalars[1]);
  });
}

template <typename IntegerOp, typename FloatOp = IntegerOp>
Val binary(Val a, Val b) {
  std::array operands{a, b};
  unify(operands);
  return operands[0].element().isInteger() ? apply<IntegerOp>(operands) : apply<FloatOp>(operands);
}

Val compare(arith::CmpIPredicate integers, arith::CmpFPredicate floats, Val a, Val b) {
  std::array operands{a, b};
  unify(operands);
  return operands[0].element().isInteger() ? apply<arith::CmpIOp>(operands, integers)
                                           : apply<arith::CmpFOp>(operands, floats);
}

using IntegerTest = arith::CmpIPredicate;
using FloatTest = arith::CmpFPredicate;

} // namespace

Val::Val(Builder &builder, Value value)
    : builder_(&builder), value_(value), birth_(builder.loopsOpened_) {}

Val::Val(const Val &other)
    : builder_(other.builder_), value_(other.value_), literal_(other.literal_), kind_(other.kind_),
      birth_(builder_ ? builder_->loopsOpened_ : 0) {}

Val &Val::operator=(const Val &other) {
  if (this == &other)
    return *this;
  if (value_ && value_ != other.value_)
    builder_->checkAssignment(*this);
  else if (!value_ && other.builder_)
    birth_ = other.builder_->loopsOpened_;
  builder_ = other.builder_;
  value_ = other.value_;
  literal_ = other.literal_;
  kind_ = other.kind_;
  return *this;
}

std::optional<int64_t> Val::constant() const {
  if (isLiteral())
    return kind_ == Kind::Integer ? std::optional(static_cast<int64_t>(literal_)) : std::nullopt;
  APInt value;
  if (!matchPattern(value_, m_ConstantInt(&value)))
    return std::nullopt;
  return value.getBitWidth() == 1 ? static_cast<int64_t>(value.isOne()) : value.getSExtValue();
}

Val operator+(Val a, Val b) { return binary<arith::AddIOp, arith::AddFOp>(a, b); }
Val operator-(Val a, Val b) { return binary<arith::SubIOp, arith::SubFOp>(a, b); }
Val operator-(Val a) { return a.element().isInteger() ? 0 - a : apply<arith::NegFOp>(a); }
Val operator*(Val a, Val b) { return binary<arith::MulIOp, arith::MulFOp>(a, b); }
Val operator/(Val a, Val b) { return binary<arith::DivUIOp, arith::DivFOp>(a, b); }
Val operator%(Val a, Val b) { return binary<arith::RemUIOp>(a, b); }
Val operator>>(Val a, Val b) { return binary<arith::ShRUIOp>(a, b); }
Val operator<<(Val a, Val b) { return binary<arith::ShLIOp>(a, b); }
Val operator&(Val a, Val b) { return binary<arith::AndIOp>(a, b); }
Val operator|(Val a, Val b) { return binary<arith::OrIOp>(a, b); }
Val operator^(Val a, Val b) { return binary<arith::XOrIOp>(a, b); }
Val operator!(Val a) { return a ^ 1; }
Val operator==(Val a, Val b) { return compare(IntegerTest::eq, FloatTest::OEQ, a, b); }
Val operator!=(Val a, Val b) { return compare(IntegerTest::ne, FloatTest::UNE, a, b); }
Val operator<(Val a, Val b) { return compare(IntegerTest::slt, FloatTest::OLT, a, b); }
Val operator<=(Val a, Val b) { return compare(IntegerTest::sle, FloatTest::OLE, a, b); }
Val inRange(Val index, Val size) { return compare(IntegerTest::ult, FloatTest::OLT, index, size); }
Val min(Val a, Val b) { return binary<arith::MinSIOp, arith::MinNumFOp>(a, b); }
Val max(Val a, Val b) { return binary<arith::MaxSIOp, arith::MaxNumFOp>(a, b); }
Val leadingZeros(Val a) { return apply<math::CountLeadingZerosOp>(a); }
Val abs(Val a) { return apply<math::AbsFOp>(a); }
Val exp2(Val a) { return apply<math::Exp2Op>(a); }
Val log2(Val a) { return apply<math::Log2Op>(a); }

Val select(Val condition, Val a, Val b) {
  std::array choices{a, b};
  unify(choices, &condition.builder());
  return apply<arith::SelectOp>({condition, choices[0], choices[1]});
}

Val fma(Val a, Val b, Val c) {
  std::array operands{a, b, c};
  unify(operands);
  return apply<math::FmaOp>(operands);
}

Val distributedFma(Val a, Val b, Val c) {
  return a.builder().map([&] {
    const Val result = fma(a, b, c);
    if (auto op = result.value().getDefiningOp<math::FmaOp>())
      op->setAttr(distributedAttribute, a.builder().ir().getUnitAttr());
    return result;
  });
}

Val cast(Val a, Type type) {
  const Type from = a.element();
  if (from == type)
    return a;
  if (from.isInteger(1))
    return select(a, a.builder().materialize(1, type), 0);
  if (type.isInteger(1))
    return a != 0;
  const bool widens = bytesOf(type) > bytesOf(from);
  if (from.isInteger() && type.isInteger())
    return widens ? apply<arith::ExtSIOp>(a, type) : apply<arith::TruncIOp>(a, type);
  if (from.isInteger())
    return apply<arith::SIToFPOp>(a, type);
  if (type.isInteger())
    return apply<arith::FPToSIOp>(a, type);
  return widens ? apply<arith::ExtFOp>(a, type) : apply<arith::TruncFOp>(a, type);
}

Val toI32(Val a) { return cast(a, a.builder().i32Type()); }
Val toI64(Val a) { return cast(a, a.builder().i64Type()); }
Val toF32(Val a) { return cast(a, a.builder().f32Type()); }

Val toF32InBranch(Val a) {
  if (!a.element().isInteger())
    return a;
  return a.builder().map([&] {
    const Val result = toF32(a);
    result.value().getDefiningOp()->setAttr(inBranchAttribute, a.builder().ir().getUnitAttr());
    return result;
  });
}

Val bitcast(Val a, Type type) { return a.element() == type ? a : apply<arith::BitcastOp>(a, type); }

} // namespace treadle::tile
