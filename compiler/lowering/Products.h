// What mma.sync and wgmma have in common.
#pragma once

#include "compiler/lowering/Lowering.h"

namespace treadle::lowering {

inline mlir::Type elementOf(mlir::Type matrix) {
  const auto regs = mlir::dyn_cast<tile::RegsType>(matrix);
  return regs ? regs.getElement() : mlir::cast<tile::SharedType>(matrix).getElement();
}

inline const char *ptxName(mlir::Type element) {
  if (element.isInteger())
    return element.isInteger(8) ? "s8" : "s32";
  if (tile::bytesOf(element) == 1)
    return mlir::isa<mlir::Float8E4M3FNType>(element) ? "e4m3" : "e5m2";
  return element.isF32() ? "f32" : element.isF16() ? "f16" : "bf16";
}

/// The A operand for the 16 rows that are the thread's rows `row` and `row + 1`.
inline Registers operandA(ThreadTile &a, int row, int step) {
  return {a.at(row, 2 * step), a.at(row + 1, 2 * step), a.at(row, 2 * step + 1),
          a.at(row + 1, 2 * step + 1)};
}

} // namespace treadle::lowering
