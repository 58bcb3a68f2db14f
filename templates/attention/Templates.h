// The attention templates. Each adds one tile.kernel to a module.
#pragma once

#include "templates/attention/Problem.h"
#include "templates/attention/Schedule.h"

namespace treadle {

/// Ragged requests with at most `skipTokens` query tokens are left to the decode template.
void emitHopperPrefill(mlir::ModuleOp module, const AttentionProblem &problem,
                       const HopperSchedule &schedule, int skipTokens);
void emitPortablePrefill(mlir::ModuleOp module, const AttentionProblem &problem,
                         const PortableSchedule &schedule, int skipTokens);
/// Takes the requests with at most `mostTokens` query tokens.
void emitDecode(mlir::ModuleOp module, const AttentionProblem &problem,
                const DecodeSchedule &schedule, int mostTokens);

/// The shared memory of a block of each template.
int sharedBytes(const AttentionProblem &problem, const HopperSchedule &schedule);
int sharedBytes(const AttentionProblem &problem, const WarpTiling &schedule);
int sharedBytes(const AttentionProblem &problem, const DecodeSchedule &schedule);

/// The registers of a Hopper consumer's thread that its tiles take.
int tileRegisters(const AttentionProblem &problem, const HopperSchedule &schedule);

/// Whether the Hopper template loads K and V in TMA boxes, whose swizzle has a period of 8 rows.
bool loadsByTma(const AttentionProblem &problem);
/// The rows of one TMA box of K or V. A box must not cross a page.
int boxRows(const AttentionProblem &problem, const HopperSchedule &schedule);

/// The channels of V that one warp accumulates.
int channelsPerWarp(const AttentionProblem &problem, const WarpTiling &schedule);

} // namespace treadle
