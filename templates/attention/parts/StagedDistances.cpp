#include "templates/attention/parts/StagedDistances.h"

#include "dialect/attn/Queries.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

#include <numeric>

namespace treadle::templates {

using attn::Coordinate;

bool dependOnDistance(mlir::ValueRange values) {
  using namespace mlir::arith;
  // How far each value moves when the query and the key both move by one.
  llvm::DenseMap<mlir::Value, int> moves;
  const auto stays = [&](mlir::Value value) { return moves.lookup(value) == 0; };
  for (mlir::Operation *step : attn::sliceOf(values)) {
    const auto moveOf = [&](int operand) { return moves.lookup(step->getOperand(operand)); };
    int move = 0;
    if (auto coordinate = mlir::dyn_cast<attn::CoordOp>(step))
      move = llvm::is_contained({Coordinate::QRow, Coordinate::QPos, Coordinate::KPos},
                                coordinate.getWhich())
                 ? 1
                 : 0;
    else if (mlir::isa<AddIOp, SubIOp>(step))
      move = moveOf(0) + (mlir::isa<AddIOp>(step) ? moveOf(1) : -moveOf(1));
    else if (mlir::isa<TruncIOp>(step) ||
             (mlir::isa<ExtSIOp>(step) && step->getOperand(0).getDefiningOp<attn::CoordOp>()))
      move = moveOf(0);
    else if (mlir::isa<attn::DotOp>(step) || !llvm::all_of(step->getOperands(), stays))
      return false;
    constexpr int most = 1 << 16;
    if (std::abs(move) > most)
      return false;
    moves[step->getResult(0)] = move;
  }
  const auto variesByKey = [](mlir::Value value) { return attn::variesBy(value, attn::ByKey); };
  return llvm::all_of(values, stays) && llvm::any_of(values, variesByKey);
}

std::vector<mlir::Value> termsByDistance(const AttentionProblem &problem) {
  llvm::SetVector<mlir::Value> terms;
  for (attn::ReadOp read : problem.op.getScore().getOps<attn::ReadOp>()) {
    mlir::Value term;
    for (mlir::Value value = read; dependOnDistance(value);) {
      if (value.getType().isF32() || value.getType().isInteger(32))
        term = value;
      if (!value.hasOneUse() || value.user_begin()->getNumResults() != 1)
        break;
      value = value.user_begin()->getResult(0);
    }
    if (term)
      terms.insert(term);
  }
  // An index, such as a bucket, may have several uses on its way to another term.
  std::vector<mlir::Value> last;
  for (const mlir::Value term : terms)
    if (llvm::none_of(terms, [&](mlir::Value other) {
          return other != term && llvm::is_contained(attn::sliceOf(other), term.getDefiningOp());
        }))
      last.push_back(term);
  return last;
}

StagedDistances::StagedDistances(KernelBuilder &b, const AttentionProblem &problem,
                                 llvm::ArrayRef<mlir::Value> terms, int tokens, int pack, int keys)
    : b_(b), problem_(problem), tokens_(tokens), pack_(pack), keys_(keys) {
  const auto isQueryHead = [](mlir::Operation *op) {
    auto coord = mlir::dyn_cast<attn::CoordOp>(op);
    return coord && coord.getWhich() == Coordinate::QHead;
  };
  for (const mlir::Value term : terms) {
    const int heads = llvm::any_of(attn::sliceOf(term), isQueryHead) ? pack : 1;
    constexpr int leastRows = 8;
    buffers_.push_back(
        {term, heads,
         b.alloc(term.getType(), leastRows, ceilDiv(slots * heads * lineLength(), leastRows))});
  }
}

void StagedDistances::fill(const QueryTile &tile, Val firstKey, Val slot) const {
  // Each diagonal is taken where it meets the last token's row.
  const QueryTile last{tile.request, tile.firstHead, tile.firstToken + (tokens_ - 1), b_.i32(0), 1};
  Bindings bindings = last.rows(problem_, b_.i32(0)).bindings;
  bindings.coordinates[Coordinate::KPos] = b_.columnIndices(firstKey, diagonals(), columnPerLane);
  const Expression score(b_, problem_.op.getScore());
  for (const Buffer &buffer : buffers_) {
    const int together = std::gcd(buffer.heads, 2);
    b_.forRange(0, b_.i32(buffer.heads), together, {}, [&](Val first) {
      const Val heads = together == 1 ? first : b_.rowIndices(first, together, columnPerLane);
      Bindings ofHeads = bindings;
      ofHeads.coordinates[Coordinate::QHead] = tile.firstHead + heads;
      b_.storeWindows(score.evaluate(buffer.term, ofHeads), buffer.lines,
                      (slot * buffer.heads + heads) * lineLength());
    });
    b_.keepRolled();
  }
}

void StagedDistances::supply(Expression &expression, Val slot, Val rows) const {
  for (const Buffer &buffer : buffers_) {
    if (!expression.holds(buffer.term.getDefiningOp()))
      continue;
    const Val starts = b_.map([&] {
      return (slot * buffer.heads + rows % buffer.heads) * lineLength() + (tokens_ - 1) -
             rows / pack_;
    });
    expression.assume(buffer.term, b_.loadWindows(buffer.lines, starts, keys_, fragment));
  }
}

} // namespace treadle::templates
