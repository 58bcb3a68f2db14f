// Values with C++ operators, so that code which builds IR reads like the code that it builds.
#pragma once

#include "dialect/tile/Tile.h"

namespace treadle::tile {

class Builder;

/// A scalar, a tile, or a literal that takes the type of the value it meets. An operation on tiles
/// applies to each element. i32 widens to meet i64.
class Val {
public:
  /// Absent: an operand that is left out, or a variable with no value yet. It is not 0.
  Val() = default;
  Val(const Val &other);
  /// Throws if a loop has read this variable, and does not list it among those that it assigns.
  Val &operator=(const Val &other);
  Val(Builder &builder, mlir::Value value);
  Val(int literal) : literal_(literal), kind_(Kind::Integer) {}
  Val(double literal) : literal_(literal), kind_(Kind::Real) {}

  bool isAbsent() const { return !value_ && kind_ == Kind::None; }
  bool isLiteral() const { return !value_; }
  Builder &builder() const { return *builder_; }
  mlir::Value value() const { return value_; }
  mlir::Type type() const { return value_.getType(); }
  bool isTile() const { return value_ && mlir::isa<RegsType>(type()); }
  RegsType regs() const { return mlir::cast<RegsType>(type()); }
  SharedType shared() const { return mlir::cast<SharedType>(type()); }
  /// The type of a scalar, or of a tile's elements.
  mlir::Type element() const { return isTile() ? regs().getElement() : type(); }
  /// The value of an integer that is known now.
  std::optional<int64_t> constant() const;

private:
  friend class Builder;
  Builder *builder_ = nullptr;
  mlir::Value value_;
  double literal_ = 0;
  enum class Kind : uint8_t { None, Integer, Real } kind_ = Kind::None;
  /// How many loops had been opened when this variable was declared.
  int birth_ = 0;
};

Val operator+(Val a, Val b);
Val operator-(Val a, Val b);
Val operator-(Val a);
Val operator*(Val a, Val b);
/// Integer `/`, `%` and `>>` are unsigned. Comparisons are signed.
Val operator/(Val a, Val b);
Val operator%(Val a, Val b);
Val operator>>(Val a, Val b);
Val operator<<(Val a, Val b);
Val operator&(Val a, Val b);
Val operator|(Val a, Val b);
Val operator^(Val a, Val b);
Val operator!(Val a);
Val operator==(Val a, Val b);
Val operator!=(Val a, Val b);
Val operator<(Val a, Val b);
Val operator<=(Val a, Val b);
inline Val operator>(Val a, Val b) { return b < a; }
inline Val operator>=(Val a, Val b) { return b <= a; }
/// Both sides are always evaluated.
inline Val operator&&(Val a, Val b) { return a & b; }
inline Val operator||(Val a, Val b) { return a | b; }

/// 0 <= index < size, for a size that is not negative.
Val inRange(Val index, Val size);
Val select(Val condition, Val a, Val b);
/// On floats these ignore NaN.
Val min(Val a, Val b);
Val max(Val a, Val b);
inline Val clamp(Val x, Val low, Val high) { return max(min(x, high), low); }
inline Val ceilDiv(Val a, Val b) { return (a + b - 1) / b; }
Val leadingZeros(Val a);
Val fma(Val a, Val b, Val c);
/// The same, but the lowering may multiply `b` into the terms of `a` where that saves work.
Val distributedFma(Val a, Val b, Val c);
inline constexpr llvm::StringLiteral distributedAttribute = "tile.distributed";
Val abs(Val a);
Val exp2(Val a);
/// On a division of 1 by a number that is at least 1, or NaN. It needs no care for the range.
inline constexpr llvm::StringLiteral reciprocalAttribute = "tile.reciprocal";
Val log2(Val a);

/// Converts the value between i1, i32, i64, f32 and f64. A boolean is 0 or 1.
Val cast(Val a, mlir::Type type);
Val toI32(Val a);
Val toI64(Val a);
Val toF32(Val a);
/// For integers below 2^24. LLVM does not merge it with the `toF32` of another branch, which would
/// move both above the branch.
Val toF32InBranch(Val a);
inline constexpr llvm::StringLiteral inBranchAttribute = "tile.in_branch";
Val bitcast(Val a, mlir::Type type);

} // namespace treadle::tile
