#include "templates/attention/parts/splits/Parts.h"

#include "templates/attention/parts/Epilogue.h"
#include "templates/attention/parts/KeyTerms.h"

namespace treadle::templates {
namespace {

using tile::warpSize;

Val firstValidRow(const QueryTile &tile) { return max(-tile.firstToken, 0) * tile.pack; }

} // namespace

Parts::Parts(KernelBuilder &b, const KeySplits &splits)
    : b_(b), splits_(splits), problem_(splits.problem), format_(b, problem_),
      columns_(roundUp(problem_.v.dim, PartRows::layout.columnStep())),
      address_(splits.plan.spareWorkspace(
          "parts of tiles",
          (select(splits.hasRoom, splits.plannedRows(), 0) +
           select(splits.cutsSegments(), splits.workers * (2 * splits.grid.rows), 0)) *
              format_.bytes())) {}

Val Parts::addressOf(Val rows) const {
  return b_.param64(address_) + toI64(rows) * format_.bytes();
}

void Parts::store(const QueryTile &tile, Destination destination, const Partial &part, Val firstRow,
                  int firstChannel) const {
  const Val rows = b_.rowIndices(firstRow, part.values.regs().getRows(), fragment);
  // A piece's part starts with the first row that is valid. Segments reuse their place, so there
  // each warp must keep to the same rows of it in every tile.
  const Val first =
      destination.row() - select(destination.is(Destination::Part), firstValidRow(tile), 0);
  format_.store(part, addressOf(first + rows), tile.rows(problem_, rows).valid, firstChannel);
}

Partial Parts::fold(Val addresses, Val valid, int rows, Val stride, Val count, int atOnce) const {
  const auto kinds = problem_.op.keyReductions();
  const auto column = [&](double value) { return b_.splat(value, rows, 1, PartRows::layout); };
  Partial all{b_.splat(0.0, rows, columns_, PartRows::layout), column(hidden), column(0)};
  for (const attn::KeyReduction kind : kinds)
    all.terms.push_back(column(identityOf(kind)));
  b_.forRange(0, count, atOnce, all.variables(), [&](Val first) {
    std::vector<Partial> parts;
    parts.reserve(atOnce);
    for (int i = 0; i < atOnce; ++i)
      parts.push_back(format_.load(addresses + (first + i) * stride * format_.bytes(),
                                   valid && first + i < count, rows, columns_));
    // One at a time, so that the bits do not depend on `atOnce`.
    for (const Partial &part : parts)
      all = merge({all, part}, kinds);
  });
  b_.keepRolled();
  return all;
}

void Parts::foldSegment(const QueryTile &tile, Destination destination, Val firstRow, int rows,
                        llvm::function_ref<void()> sync) const {
  using enum Destination::Kind;
  if (!splits_.canCutSegments())
    return;
  // Three warpgroups have fewer registers each.
  const int atOnce = std::max((splits_.grid.rows > 128 ? 256 : 512) / columns_, 1);
  const Val isAlone = destination.is(OnlySegment);
  const Val first = destination.row() - select(isAlone, 0, b_.i32(splits_.grid.rows));
  const Val validRows = (tile.endToken(problem_) - tile.firstToken) * tile.pack;
  b_.when(!destination.is(Part) && !destination.is(FirstSegment), [&] {
    sync();
    b_.forRange(firstRow, min(firstRow + rows, validRows), atOnce, {}, [&](Val row) {
      const Val indices = b_.rowIndices(row, atOnce, PartRows::layout);
      const QueryRows own = tile.rows(problem_, indices);
      const Val addresses = addressOf(first + indices);
      const Partial all = fold(addresses, own.valid, atOnce, b_.i32(splits_.grid.rows),
                               select(isAlone, 1, b_.i32(2)), 2);
      b_.syncWarp();
      b_.when(
          destination.is(LaterSegment), [&] { format_.store(all, addresses, own.valid); },
          [&] { writeResult(b_, problem_, tile, own, all); });
    });
    b_.keepRolled();
    sync();
  });
}

void Parts::mergePieces(const QueryTile &tile, const Piece &piece, Val row) const {
  const Val stride = splits_.rowsOfPart(tile.request);
  const QueryRows own = tile.rows(problem_, firstValidRow(tile) + row);
  b_.when(own.valid, [&] {
    const Val first = addressOf(piece.destination.row() - piece.index * stride + row);
    const int atOnce = columns_ > 256 ? 4 : 8;
    writeResult(b_, problem_, tile, own, fold(first, own.valid, 1, stride, piece.count, atOnce));
  });
}

/// The pieces of a tile share out its rows, and each piece has some warps for its share.
void emitMerge(const KeySplits &splits) {
  constexpr int warps = 8, warpsOfPiece = 32;
  const AttentionProblem &problem = splits.problem;
  KernelBuilder b(splits.plan, problem.op.getName().str() + "_merge", warps * warpSize, 2,
                  select(splits.isPlanned, splits.workers * (warpsOfPiece / warps), 0));
  b.kernel().setStartsEarly(true);
  const Parts parts(b, splits);
  b.forRange(b.blockId() * warps + b.warp(), splits.pieceCount(b) * warpsOfPiece,
             b.blockCount() * warps, {}, [&](Val number) {
               const Piece piece = splits.piece(b, number / warpsOfPiece);
               b.when(piece.count > 1, [&] {
                 const QueryTile tile = splits.grid.startingAt(
                     Request::load(b, problem, piece.request), piece.firstHead, piece.firstToken);
                 b.forRange(number % warpsOfPiece * piece.count + piece.index,
                            splits.grid.rows - firstValidRow(tile), warpsOfPiece * piece.count, {},
                            [&](Val row) { parts.mergePieces(tile, piece, row); });
                 b.keepRolled();
               });
             });
  b.keepRolled();
}

} // namespace treadle::templates
