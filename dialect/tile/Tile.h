#pragma once

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpDefinition.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "dialect/tile/TileDialect.h.inc"
#include "dialect/tile/TileEnums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialect/tile/TileAttrs.h.inc"
#define GET_TYPEDEF_CLASSES
#include "dialect/tile/TileTypes.h.inc"
#define GET_OP_CLASSES
#include "dialect/tile/TileOps.h.inc"

namespace treadle::tile {

inline constexpr int warpSize = 32;
inline constexpr int warpgroupSize = 128;
inline constexpr int panelWidthBytes = 128;

/// The size in memory. A boolean takes a byte.
int bytesOf(mlir::Type element);

/// Whether registers hold several such elements in one 32-bit word.
bool isPacked(mlir::Type element);

/// Whether one `tile.convert` takes this 8-bit tile to a 16-bit float type, with no f32 between.
bool widensDirectly(RegsType tile, mlir::Type element);

/// The tile of `element` that the tiles broadcast to, or null if their layouts or shapes differ.
RegsType broadcast(mlir::TypeRange tiles, mlir::Type element);

} // namespace treadle::tile
