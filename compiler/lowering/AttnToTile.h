#pragma once

#include "compiler/Compile.h"

namespace mlir {
class Operation;
class Pass;
} // namespace mlir

namespace treadle {

/// `attn-to-tile`: replaces each kernel by the tile.kernel ops of its schedule. A trait that the
/// request leaves out is that of a long, aligned call on pages of 16.
std::unique_ptr<mlir::Pass> createAttnToTilePass(const CompileRequest &request);

/// The schedule that the pass gives this kernel. Throws if the request's changes are not valid.
ScheduleReport reportSchedule(mlir::Operation *kernel, const CompileRequest &request);

std::vector<std::string> candidateChanges(mlir::Operation *kernel, const CompileRequest &request);

} // namespace treadle
