// The parts of tiles whose keys are split: where they lie, and how they are folded.
#pragma once

#include "templates/attention/parts/PartRows.h"
#include "templates/attention/parts/splits/KeySplits.h"

namespace treadle::templates {

class Parts {
public:
  Parts(KernelBuilder &b, const KeySplits &splits);

  /// A warp's 16 rows from `firstRow`. As in `writeResult`, they may be only some channels.
  void store(const QueryTile &tile, Destination destination, const Partial &part, Val firstRow,
             int firstChannel = 0) const;
  /// If what was stored is a segment, a warp folds `rows` of it into those before. `sync` orders it
  /// among the warps that store those rows.
  void foldSegment(const QueryTile &tile, Destination destination, Val firstRow, int rows,
                   llvm::function_ref<void()> sync) const;
  /// Writes the result of a row, which counts from the tile's first that is valid.
  void mergePieces(const QueryTile &tile, const Piece &piece, Val row) const;

private:
  Val addressOf(Val rows) const;
  /// Of `count` parts, `stride` rows apart, of which `atOnce` are read together.
  Partial fold(Val addresses, Val valid, int rows, Val stride, Val count, int atOnce) const;

  KernelBuilder &b_;
  const KeySplits &splits_;
  const AttentionProblem &problem_;
  PartRows format_;
  int columns_;
  Formula address_;
};

} // namespace treadle::templates
