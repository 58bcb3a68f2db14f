// ldmatrix transposes pairs of bytes. From two matrices, lane 4g + t gets rows 2t, 2t + 1, 2t + 8
// and 2t + 9 of the columns 2g and 2g + 1. Sorted by column, that is a word for each of two target
// rows.
#include "compiler/lowering/TransposeBytes.h"

#include "compiler/lowering/Access.h"

namespace treadle::lowering {

void transposeBytes(Lowering &l, tile::TransposeBytesOp op) {
  constexpr int pieceRows = 32, pieceColumns = 16, evenBytes = 0x6420, oddBytes = 0x7531;
  const tile::SharedType type = op.getSource().getType();
  const Val lane = l.lane(), firstRow = l.scalar(op.getPart()) * pieceRows;
  // Eight even rows would meet in the same banks. So the upper lanes store their odd column first.
  const Val firstSelector = select(lane < 16, l.i32(evenBytes), l.i32(oddBytes));
  const Val secondSelector = firstSelector ^ (evenBytes ^ oddBytes);
  const SwizzledAddresses source(l, op.getSource(), firstRow + lane, l.i32(0));
  const SwizzledAddresses target(l, op.getTarget(), lane % 8 * 2 + ((lane / 4 ^ lane / 8) & 1),
                                 firstRow + lane / 16 * 16);

  std::vector<std::pair<int, int>> pieces;
  for (int column = 0; column < type.getColumns(); column += pieceColumns)
    for (int row = 0; row < type.getRows(); row += pieceRows * static_cast<int>(op.getParts()))
      pieces.emplace_back(row, column);

  // ptxas moves no load above a store, so the loads run ahead here.
  constexpr size_t ahead = 3;
  std::vector<Registers> loaded;
  for (const auto [index, piece] : llvm::enumerate(pieces)) {
    while (loaded.size() < std::min(index + ahead, pieces.size())) {
      const auto [row, column] = pieces[loaded.size()];
      loaded.push_back(loadMatrices(l, source, row, column, true));
    }
    Registers operands{target.at(piece.second, piece.first)};
    for (const size_t word : {0, 2})
      for (const Val &selector : {firstSelector, secondSelector})
        operands.push_back(l.purePtx("prmt.b32 $0, $1, $2, $3;", l.i32Type(),
                                     {loaded[index][word], loaded[index][word + 1], selector}));
    l.ptx("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};", operands);
  }
}

} // namespace treadle::lowering
