#include "templates/attention/parts/StagedTables.h"

#include "dialect/attn/Queries.h"
#include "templates/attention/parts/LongMask.h"

namespace treadle::templates {
namespace {

using attn::Coordinate;

bool isByKeyAlone(attn::ReadOp read) {
  return attn::variesBy(read, attn::ByKey) && !attn::variesBy(read, attn::ByQuery);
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
    if (region != &problem.op.getKeep() || !takesMaskAsBits(problem))
      llvm::copy_if(region->getOps<attn::ReadOp>(), std::back_inserter(reads), isByKeyAlone);
  return reads;
}

StagedTables::StagedTables(KernelBuilder &b, llvm::ArrayRef<attn::ReadOp> reads, int keys)
    : b_(b), keys_(keys) {
  for (const attn::ReadOp read : reads)
    buffers_.emplace_back(read, b.alloc(stagedType(read), slots, stagedColumns(keys)));
}

void StagedTables::fill(Bindings bindings, Val firstKey, Val slot) const {
  bindings.coordinates[Coordinate::KPos] =
      b_.columnIndices(firstKey, stagedColumns(keys_), columnPerLane);
  for (auto [read, buffer] : buffers_) {
    Expression expression(b_, *read->getParentRegion());
    expression.hoist(bindings);
    const tile::RegsType type = b_.regs(stagedType(read), 1, stagedColumns(keys_), columnPerLane);
    b_.store(b_.broadcast(cast(expression.hoisted(read), type.getElement()), type),
             row(buffer, slot));
  }
}

void StagedTables::supply(Expression &expression, Val slot) const {
  for (auto [read, buffer] : buffers_) {
    if (!expression.holds(read))
      continue;
    const Val entries = b_.load(b_.viewColumns(row(buffer, slot), 0, keys_), fragment);
    expression.assume(read, cast(entries, read.getType()));
  }
}

} // namespace treadle::templates
