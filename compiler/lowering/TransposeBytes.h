#pragma once

#include "compiler/lowering/Lowering.h"

namespace treadle::lowering {

void transposeBytes(Lowering &l, tile::TransposeBytesOp op);

} // namespace treadle::lowering
