// The template for attn.transform. It streams: every element is read once and written once.
//
// A block works on one token. Each of its warps takes some heads of one assignment and issues all
// its loads at once. Meanwhile one more warp computes the token's cosines and sines for them all.
#pragma once

#include "dialect/attn/Attn.h"

#include "mlir/IR/BuiltinOps.h"

namespace treadle {

struct TransformSchedule {
  /// How many elements a thread aims to have in flight.
  int elements = 32;
  /// The most warps of a block that move rows. A token that needs more takes several blocks.
  int warps = 8;
  int blocksPerSm = 1;
};

void emitRowTransform(mlir::ModuleOp module, attn::TransformOp transform, bool aligned,
                      const TransformSchedule &schedule);

/// Why some rows are not moved in wide pieces, a sentence each.
std::vector<std::string> slowPathsOf(attn::TransformOp transform, bool aligned);

} // namespace treadle
