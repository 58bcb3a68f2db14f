#include "templates/transform/RowTransform.h"

#include "templates/transform/WarpRows.h"

#include <fmt/format.h>

namespace treadle {

void emitRowTransform(mlir::ModuleOp module, attn::TransformOp transform, bool aligned,
                      const TransformSchedule &schedule) {
  std::vector<RowLayout> assignments;
  int warpsPerToken = 0;
  for (auto store : transform.getOps<attn::StoreOp>())
    warpsPerToken += assignments.emplace_back(store, aligned, schedule.elements).warps();
  const int blocksPerToken = ceilDiv(warpsPerToken, schedule.warps);
  const int rowWarps = ceilDiv(warpsPerToken, blocksPerToken);

  const attn::ParameterAttr leader = attn::leaderOf(transform);
  Formula blocks = fmt::format("{} * {}.shape[0]", blocksPerToken, leader.getName().str());
  if (leader.getKind() == attn::ParameterKind::Dense)
    blocks += fmt::format(" * {}.shape[1]", leader.getName().str());
  KernelBuilder b(module, transform.getName().str() + "_transform", rowWarps * tile::warpSize,
                  schedule.blocksPerSm, blocks);
  const TokenScope scope(b, transform, b.blockId() / blocksPerToken);
  const SharedAngles angles(scope, assignments);
  const int angleWarps = angles.empty() ? 0 : 1;
  b.kernel().setThreads((angleWarps + rowWarps) * tile::warpSize);

  const Val warp = b.warp() - angleWarps;
  const auto moveRows = [&] {
    const Val item = b.blockId() % blocksPerToken * rowWarps + warp;
    int first = 0;
    for (const RowLayout &rows : assignments) {
      b.when(inRange(item - first, rows.warps()),
             [&] { emitWarpRows(scope, angles, rows, (item - first) * rows.headsPerWarp); });
      first += rows.warps();
    }
    if (!angles.empty() && first < blocksPerToken * rowWarps)
      b.when(item >= first, [&] { b.barrier(0, b.threads(), /*arriveOnly=*/true); });
  };
  const auto shareAngles = [&] {
    angles.compute();
    b.barrier(0, b.threads(), /*arriveOnly=*/true);
  };
  b.when(angles.empty() ? b.boolean(false) : warp < 0, shareAngles, moveRows);
}

std::vector<std::string> slowPathsOf(attn::TransformOp transform, bool aligned) {
  if (!aligned)
    return {"Rows are moved an element at a time: not all of them are contiguous, and start and "
            "end on 16-byte boundaries."};
  std::vector<std::string> notes;
  for (auto store : transform.getOps<attn::StoreOp>()) {
    const RowLayout rows(store, aligned, 1);
    if (llvm::any_of(rows.segments, [](const Segment &segment) { return segment.first % 8 != 0; }))
      notes.push_back(
          fmt::format("The rows of '{}' are moved in narrow pieces: a rope starts, ends "
                      "or has its middle at a channel that is not a multiple of 8.",
                      store.getTensor().str()));
  }
  return notes;
}

} // namespace treadle
