#include "templates/attention/StagedTables.h"

#include "dialect/attn/Queries.h"

namespace treadle {
namespace {

using attn::Coordinate;

bool isCoordinate(mlir::Operation *op, std::initializer_list<Coordinate> choices) {
  auto coord = mlir::dyn_cast<attn::CoordOp>(op);
  return coord && llvm::is_contained(choices, coord.getWhich());
}

bool isByKeyAlone(attn::ReadOp read) {
  const auto isKey = [](mlir::Operation *op) { return isCoordinate(op, {Coordinate::KPos}); };
  const auto isQuery = [](mlir::Operation *op) {
    return mlir::isa<attn::DotOp>(op) ||
           isCoordinate(op, {Coordinate::QHead, Coordinate::QRow, Coordinate::QPos});
  };
  const auto slice = attn::sliceOf(read->getResults());
  return llvm::any_of(slice, isKey) && llvm::none_of(slice, isQuery);
}

/// A boolean takes a word.
mlir::Type stagedType(attn::ReadOp read) {
  return read.getType().isInteger(1) ? mlir::IntegerType::get(read.getContext(), 32)
                                     : read.getType();
}

int stagedColumns(int keys) { return roundUp(keys, tile::warpSize); }

} // namespace

std::vector<attn::ReadOp> readsByKey(const AttentionProblem &problem) {
  std::vector<attn::ReadOp> reads;
  for (mlir::Region *region : {&problem.op.getScore(), &problem.op.getKeep()})
    llvm::copy_if(region->getOps<attn::ReadOp>(), std::back_inserter(reads), isByKeyAlone);
  return reads;
}

StagedTables::StagedTables(KernelBuilder &b, llvm::ArrayRef<attn::ReadOp> reads, int keys)
    : b_(b), keys_(keys) {
  for (const attn::ReadOp read : reads)
    buffers_.emplace_back(read, b.alloc(stagedType(read), slots, stagedColumns(keys)));
}

int StagedTables::sharedBytes(llvm::ArrayRef<attn::ReadOp> reads, int keys) {
  int bytes = 0;
  for (const attn::ReadOp read : reads)
    bytes += sharedBytesOf(slots, stagedColumns(keys), tile::bytesOf(stagedType(read)));
  return bytes;
}

void StagedTables::fill(Bindings bindings, Val firstKey, Val step) const {
  bindings.coordinates[Coordinate::KPos] =
      b_.columnIndices(firstKey, stagedColumns(keys_), columnPerLane);
  for (auto [read, buffer] : buffers_) {
    Expression expression(b_, *read->getParentRegion());
    expression.hoist(bindings);
    const tile::RegsType type = b_.regs(stagedType(read), 1, stagedColumns(keys_), columnPerLane);
    b_.store(b_.broadcast(cast(expression.hoisted(read), type.getElement()), type),
             row(buffer, step));
  }
}

void StagedTables::supply(Expression &expression, Val step) const {
  for (auto [read, buffer] : buffers_) {
    if (!expression.holds(read))
      continue;
    const Val entries = b_.load(b_.viewColumns(row(buffer, step), 0, keys_), fragment);
    expression.assume(read, cast(entries, read.getType()));
  }
}

} // namespace treadle
