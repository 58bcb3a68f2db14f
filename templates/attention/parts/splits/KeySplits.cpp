#include "templates/attention/parts/splits/KeySplits.h"

namespace treadle::templates {
namespace {

constexpr int pieceBytes = 32;

Formula isWorthPlanning(const KeySplits &splits, const Formula &tiles) {
  const AttentionProblem &problem = splits.problem;
  const Formula keys = problem.mostKeys(), least = splits.leastBlocks * splits.keys;
  const Formula hasFewTiles = splits.workers > tiles;
  // Otherwise a request with many keys likely has many tiles too.
  const Formula hasHistory = keys > problem.q.rowCount();
  // With no mask, tiles run in waves, and the last one leaves these SMs idle for a whole tile.
  const Formula idle = ceilDiv(tiles, splits.workers) * splits.workers - tiles;
  const Formula hasLongTail = problem.op.getKeep().empty() && !problem.q.isRagged()
                                  ? 8 * least * splits.workers <= idle * keys
                                  : 0;
  return problem.batch() > 0 &&
         select(AttentionProblem::isBatchInvariant(),
                splits.cutsSegments() && keys > splits.segmentBlocks() * splits.keys,
                select(8 * least <= keys, hasFewTiles || hasHistory || hasLongTail,
                       2 * least <= keys && hasFewTiles && hasHistory));
}

Val readWord(KernelBuilder &b, Val address, Val valid) {
  return b.read(address, valid, b.i32Type(), b.i32Type());
}

/// Each lane has its own.
void writeWord(KernelBuilder &b, Val address, Val word, Val valid) {
  b.scatter(b.splat(word, tile::warpSize, 1, {tile::warpSize, 1, 1}), {address, valid, 1});
}

} // namespace

KeySplits::KeySplits(Plan &plan, const AttentionProblem &problem, const Tiling &tiling,
                     const TileOrder &order, const Formula &workers, int leastBlocks)
    : plan(plan), problem(problem), grid(problem, tiling.rows, order), keys(tiling.keys),
      leastBlocks(leastBlocks), workers(workers),
      isPlanned(isWorthPlanning(*this, PrefillTiles::mostTiles(problem, tiling.rows, order))),
      hasRoom(2 * leastBlocks * keys <= problem.mostKeys()),
      // Fixed points make more pieces, most of them with a decode's few rows.
      mostPieces(workers * select(cutsSegments(), 16 * waves, waves)),
      pieces_(plan.spareWorkspace("pieces", select(hasRoom, (1 + mostPieces) * pieceBytes, 0))),
      splitTiles_(plan.spareWorkspace("split tiles", select(hasRoom, 4 * mostRequests, 0))) {}

Destination KeySplits::ofSegment(KernelBuilder &b, Val isFirst, Val isLast) const {
  const auto kind = [&](Destination::Kind kind) { return b.i32(kind); };
  return Destination::make(
      b.param32(select(hasRoom, plannedRows(), 0)) +
          (2 * b.blockId() + toI32(!isFirst)) * grid.rows,
      select(isFirst,
             select(isLast, kind(Destination::OnlySegment), kind(Destination::FirstSegment)),
             select(isLast, kind(Destination::LastSegment), kind(Destination::LaterSegment))));
}

Val KeySplits::pieceCount(KernelBuilder &b) const {
  const Val hasPlan = b.param32(isPlanned) != 0;
  return readWord(b, b.param64(pieces_), standsDown ? hasPlan && !standsDown(b) : hasPlan);
}

Piece KeySplits::piece(KernelBuilder &b, Val number) const {
  const Val address = b.param64(pieces_) + (1 + number) * pieceBytes;
  Piece piece;
  int offset = 0;
  for (Val *word : piece.variables().all())
    *word = readWord(b, address + std::exchange(offset, offset + 4), b.boolean(true));
  return piece;
}

Val KeySplits::isSplit(KernelBuilder &b, const QueryTile &tile) const {
  const Val request = tile.request.index;
  return grid.numberOf(tile) < readWord(b, b.param64(splitTiles_) + 4 * request,
                                        pieceCount(b) != 0 && request < mostRequests);
}

void KeySplits::setPieceCount(KernelBuilder &b, Val count, Val valid) const {
  writeWord(b, b.param64(pieces_), count, valid);
}

void KeySplits::setPiece(KernelBuilder &b, Val number, Piece piece, Val valid) const {
  const Val address = b.param64(pieces_) + (1 + number) * pieceBytes;
  int offset = 0;
  for (const Val *word : piece.variables().all())
    writeWord(b, address + std::exchange(offset, offset + 4), *word, valid);
}

void KeySplits::setSplitTiles(KernelBuilder &b, Val request, Val count, Val valid) const {
  writeWord(b, b.param64(splitTiles_) + 4 * request, count, valid && request < mostRequests);
}

} // namespace treadle::templates
