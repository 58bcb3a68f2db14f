#include "templates/attention/parts/backward/SweepTiles.h"

#include "templates/attention/parts/UnseenKeys.h"

#include <numbers>

namespace treadle::templates {
namespace {

using attn::Coordinate;
using tile::warpSize;

TileLine::Shape shapeOf(const AttentionProblem &problem, Side side, int rows, int cacheMegabytes) {
  return {side, rows, problem.tensorOf(side).heads, cacheMegabytes};
}

Bindings boxOf(const AttentionProblem &problem, const SweepTile &tile, int rows) {
  if (tile.side == Side::Queries)
    return tile.queries().box(problem, rows);
  // A tile of a padded cache may lie past the request's end, and then meets no query.
  Request request = tile.request;
  request.qLen = select(tile.first < request.kvLen, request.qLen, 0);
  Bindings box = bindingsOf(request);
  box.coordinates[Coordinate::KHead] = tile.head;
  const Val firstHead = tile.head * problem.groupSize();
  box.ranges = {{Coordinate::QHead, {firstHead, firstHead + (problem.groupSize() - 1)}},
                {Coordinate::KPos, {tile.first, min(tile.first + rows, request.kvLen) - 1}}};
  return box;
}

/// Clears row i of a shared tile if bit i of the words is set.
void clearRows(KernelBuilder &b, Val tile, llvm::ArrayRef<Val> words) {
  const Layout layout = copyLayout(tile);
  const int rows = layout.rowStep();
  const int columns = roundUp(tile.shared().getColumns(), layout.columnStep());
  Val any = b.i32(0);
  for (const Val &word : words)
    any = any | word;
  b.forRange(0, select(any == 0, 0, b.i32(tile.shared().getRows())), rows, {}, [&](Val row) {
    Val bits = b.i32(0);
    for (const auto [index, word] : llvm::enumerate(words))
      bits = select(row / warpSize == static_cast<int>(index), word, bits);
    b.store(b.convert(b.splat(0.0, rows, columns, layout), tile.shared().getElement()),
            b.viewRows(tile, row, rows),
            (bits >> b.rowIndices(row % warpSize, rows, layout) & 1) != 0);
  });
  b.keepRolled();
}

} // namespace

Val SweepTile::read(KernelBuilder &b, const HeadsTensor &tensor, Val rows) const {
  return b.map([&] {
    return b.read(tensor.rowAddress(b, request.index, request.startOf(side) + first + rows, head),
                  holds(rows), b.f32Type(), b.f32Type());
  });
}

void SweepTile::write(KernelBuilder &b, const HeadsTensor &tensor, Val rows, Val values) const {
  Table(b, tensor.argument, b.f32Type()).write(indicesIn(tensor, rows), values, holds(rows));
}

void SweepTile::describe(KernelBuilder &b, const Backward &pass, Val rows, Val lse, Val seesKey,
                         Val total) const {
  write(b, pass.offset, rows,
        select(seesKey, select(isHuge(lse), infinity, lse * -std::numbers::log2e), -infinity));
  write(b, pass.excess, rows, select(isHuge(lse), log2(total), 0));
}

SweepTiles::SweepTiles(KernelBuilder &b, const AttentionProblem &problem, Side side, int rows,
                       int cacheMegabytes)
    : TileLine(b, problem, shapeOf(problem, side, rows, cacheMegabytes)), side_(side), rows_(rows) {
}

Formula SweepTiles::mostTiles(const AttentionProblem &problem, Side side, int rows) {
  return TileLine::mostTiles(problem, shapeOf(problem, side, rows, 0));
}

Formula SweepTiles::blocksFor(const AttentionProblem &problem, Side side, int rows) {
  // The blocks of a ragged batch each walk its requests, so their number is limited.
  const Formula tiles = mostTiles(problem, side, rows);
  return problem.tensorOf(side).isRagged() ? min(tiles, 64 * Formula::sms()) : tiles;
}

SweepTile SweepTiles::at(Val number) {
  const auto [request, head, rank, height] = placeOf(number);
  return {side_, request, head, (side_ == Side::Queries ? height - 1 - rank : rank) * rows_};
}

SweepWalk::SweepWalk(KernelBuilder &b, const Backward &pass, const SweepTile &tile,
                     const SweepTiling &tiling)
    : b_(b), heads_(tile.side == Side::Keys ? pass.problem.groupSize() : 1),
      head_(tile.side == Side::Keys ? tile.head * heads_ : tile.head / pass.problem.groupSize()),
      lastHead_(head_ + (heads_ - 1)), box_(boxOf(pass.problem, tile, tiling.rows)),
      walk_(KeyBlockWalk::whole(b, pass.problem, box_, {tiling.columns, opposite(tile.side)},
                                pass.tables)) {}

SweepBlock SweepWalk::next() {
  if (heads_ == 1)
    return {walk_.next(), head_};
  KeyBlock block{b_.i32(-1)};
  b_.doWhile({variables(), block.word}, [&] {
    Bindings ofHead = box_;
    ofHead.ranges[Coordinate::QHead] = {head_, head_};
    block = walk_.next(ofHead);
    const Val goesOn = !block.exists() && head_ < lastHead_;
    b_.when(goesOn, variables(), [&] {
      head_ = head_ + 1;
      walk_.restart();
    });
    return goesOn;
  });
  return {block, head_};
}

BlockSurvey::BlockSurvey(KernelBuilder &b, const Backward &pass, const Sweep &sweep,
                         const SweepTiling &tiling, const SweepTile &tile, const SweepBlock &block)
    : block(block.block), isExtreme(b.boolean(false)), needsClearing(isExtreme), b_(b), pass_(pass),
      sweep_(sweep), tiling_(tiling), tile_(tile), tokens_(block.tokens(tile, tiling.columns)),
      mayHaveUnseenKeys_(isExtreme) {
  const BackwardProblem &problem = pass.problem;
  const Side side = tokens_.side;
  const int columns = roundUp(tiling.columns, warpSize);
  const Val indices = b.columnIndices(0, columns, columnPerLane);
  const auto offsetsOf = [&](Val tokens) {
    return select(tokens_.holds(tokens), tokens_.read(b, pass.offset, tokens), -infinity);
  };
  if (side == Side::Queries) {
    offset = offsetsOf(indices);
    delta = select(offset == -infinity, 0, tokens_.read(b, pass.delta, indices));
    isExtreme = b.any(offset == infinity);
    this->block.word =
        block.block.word | toI32(b.any(offset == -infinity && indices < tiling.columns)) << 1;
  }
  if (side == Side::Keys && !sweep.sumsDots && !sweep.sumsWeights)
    return;

  // Copies give zeros past the tensor's end.
  const Val stored =
      b.param32(problem.tensorOf(side).rowCount()) - tile.request.startOf(side) - tokens_.first;
  for (int first = 0; first < columns; first += warpSize) {
    const Val token = first + b.lane();
    const Val isIdle =
        side == Side::Queries
            ? b.element(offsetsOf(b.columnIndices(first, warpSize, columnPerLane))) == -infinity
            : !tokens_.holds(token);
    idle_.push_back(b.ballot(isIdle && token < min(stored, tiling.columns)));
    needsClearing = needsClearing || idle_.back() != 0;
  }
  if (side == Side::Keys && mayMeetUnseenKeys(problem)) {
    b.when(block.block.masked(), mayHaveUnseenKeys_, [&] {
      mayHaveUnseenKeys_ =
          !nearestQueriesSee(b, problem, tile.queries(), tokens_.first, tiling.columns);
    });
    needsClearing = needsClearing || mayHaveUnseenKeys_;
  }
}

void BlockSurvey::clear(llvm::ArrayRef<Val> streamed) const {
  for (const auto [index, tile] : llvm::enumerate(streamed)) {
    if (!(index == 0 ? sweep_.sumsDots : sweep_.sumsWeights))
      continue;
    clearRows(b_, tile, idle_);
    const HeadsTensor &tensor = *pass_.operandsOf(tokens_.side)[index];
    b_.when(mayHaveUnseenKeys_, [&, &values = tile] {
      clearUnseenKeys(b_, pass_.problem, tile_.queries(), tiling_.rows, tokens_.first, tensor,
                      values);
    });
  }
}

} // namespace treadle::templates
