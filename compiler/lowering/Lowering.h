// What each value of the tile dialect becomes in one thread, and how each op is lowered.
#pragma once

#include "compiler/lowering/Emitter.h"

namespace treadle::lowering {

/// One thread's part of a tile, row by row and piece by piece. A register holds one element, or,
/// for a packed type, as many of a piece's elements as fit in an i32.
struct ThreadTile {
  tile::RegsType type;
  Registers registers;

  explicit ThreadTile(tile::RegsType type) : type(type), registers(size(type)) {}
  ThreadTile(tile::RegsType type, Registers registers)
      : type(type), registers(std::move(registers)) {}

  static int perPiece(tile::RegsType type);
  static int perRow(tile::RegsType type) { return type.piecesPerRow() * perPiece(type); }
  static int size(tile::RegsType type) { return type.rowsPerThread() * perRow(type); }
  static mlir::Type registerType(tile::RegsType type);

  /// Broadcasts along an axis of size 1.
  Val &at(int row, int index) {
    return registers[(type.getRows() == 1 ? 0 : row) * perRow(type) +
                     (type.getColumns() == 1 ? 0 : index)];
  }
  llvm::MutableArrayRef<Val> piece(int row, int piece) {
    return {&at(row, piece * perPiece(type)), static_cast<size_t>(perPiece(type))};
  }
  /// The places of a warp's 16 rows of f32, in the order of wgmma's registers.
  std::vector<Val *> accumulatorOrder();
};

class Lowering : public Emitter {
public:
  using Emitter::Emitter;

  void bind(mlir::Value source, Registers lowered) { values_[source] = std::move(lowered); }
  void bind(mlir::Value source, Val lowered) { values_[source] = {lowered}; }
  Registers registers(mlir::Value source) const { return values_.at(source); }
  /// A scalar; or the address of a shared tile, a ring or a tensor map.
  Val scalar(mlir::Value source) const { return values_.at(source).front(); }
  ThreadTile tile(mlir::Value source) const {
    return {mlir::cast<tile::RegsType>(source.getType()), registers(source)};
  }

  /// The first row and column that this thread holds.
  Val firstRow(tile::RegsType type);
  Val firstColumn(tile::RegsType type);
  /// Whether this is the one thread that writes elements which several threads hold.
  Val isOwner(tile::RegsType type);

private:
  llvm::DenseMap<mlir::Value, Registers> values_;
};

/// An op with scalar operands and one scalar result.
Val lowerScalarOp(Emitter &e, mlir::Operation &op, llvm::ArrayRef<Val> operands);

/// Each lowers the ops of its kind, and returns false for any other.
bool lowerRegisterOp(Lowering &l, mlir::Operation &op);
bool lowerWarpProduct(Lowering &l, mlir::Operation &op);
bool lowerWarpgroupProduct(Lowering &l, mlir::Operation &op);
bool lowerSharedOp(Lowering &l, mlir::Operation &op);
bool lowerGlobalOp(Lowering &l, mlir::Operation &op);
bool lowerSyncOp(Lowering &l, mlir::Operation &op);

/// Calls `lower` if `op` is one of `Ops`.
template <typename... Ops>
bool dispatch(mlir::Operation &op, auto lower) {
  return ((mlir::isa<Ops>(op) && (lower(mlir::cast<Ops>(op)), true)) || ...);
}

} // namespace treadle::lowering
