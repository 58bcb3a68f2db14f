#include "templates/transform/RowTransform.h"

#include "templates/transform/WarpRows.h"

#include <fmt/format.h>

namespace treadle::templates {

bool RowTransform::applies(const Problem & /*problem*/) { return true; }

TransformSchedule RowTransform::choose(const Problem & /*problem*/) { return {}; }

void RowTransform::check(const Problem & /*problem*/, const Schedule &s, Rules &rules) {
  const auto within = [](int value, int most) { return value >= 1 && value <= most; };
  rules.require(within(s.elements, 256) && within(s.warps, 31) && within(s.blocksPerSm, 16),
                "it needs 1 to 256 elements, 1 to 31 warps and 1 to 16 blocks");
}

Axes RowTransform::candidates(const Problem & /*problem*/, const Schedule & /*s*/) {
  return {{"transform.elements=16", "transform.elements=32", "transform.elements=64"},
          {"transform.warps=4", "transform.warps=8", "transform.warps=16"}};
}

namespace {

void emitRows(const TransformProblem &problem, const TransformSchedule &s, Plan &plan,
              const Sums &sums) {
  attn::TransformOp transform = problem.op;
  std::vector<RowLayout> assignments;
  int warpsPerToken = 0;
  for (mlir::Operation &op : transform.getOps())
    if (mlir::isa<attn::StoreOp, attn::AccumulateOp>(op))
      warpsPerToken += assignments.emplace_back(&op, problem.aligned, s.elements).warps();
  if (assignments.empty())
    return;
  const int blocksPerToken = ceilDiv(warpsPerToken, s.warps);
  const int rowWarps = ceilDiv(warpsPerToken, blocksPerToken);

  const attn::ParameterAttr leader = attn::leaderOf(transform);
  Formula blocks = blocksPerToken * TensorArgument(leader.getName().strref()).shape(0);
  if (leader.getKind() == attn::ParameterKind::Dense)
    blocks = blocks * TensorArgument(leader.getName().strref()).shape(1);
  KernelBuilder b(plan, transform.getName().str() + "_transform", rowWarps * tile::warpSize,
                  s.blocksPerSm, blocks);
  b.kernel().setStartsEarly(problem.target.isHopper);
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
             [&] { emitWarpRows(scope, angles, sums, rows, (item - first) * rows.headsPerWarp); });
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

} // namespace

void RowTransform::emit(const Problem &problem, const Schedule &s, Plan &plan) {
  // A table among the results is a gradient.
  Sums sums(plan, problem.deterministic);
  for (const auto result : problem.op.getOutputs().getAsRange<attn::ParameterAttr>())
    if (result.getKind() == attn::ParameterKind::Table)
      sums.declare(result.getName().str(),
                   TensorArgument(result.getName().strref()).leadingShape(result.getShape().size()),
                   result.getElement());
  emitElementwise(plan, problem.op.getName().str() + "_clear", sums.clearing());
  emitRows(problem, s, plan, sums);
  emitElementwise(plan, problem.op.getName().str() + "_finish", sums.finishing());
}

Description RowTransform::describe(const Problem &problem, const Schedule & /*s*/) {
  if (!problem.aligned)
    return {.notes = {"Rows are moved an element at a time: not all of them are contiguous, and "
                      "start and end on 16-byte boundaries."}};
  std::vector<std::string> notes;
  for (auto store : problem.op.getOps<attn::StoreOp>()) {
    const RowLayout rows(store, problem.aligned, 1);
    if (llvm::any_of(rows.segments, [](const Segment &segment) { return segment.first % 8 != 0; }))
      notes.push_back(
          fmt::format("The rows of '{}' are moved in narrow pieces: a rope starts, ends "
                      "or has its middle at a channel that is not a multiple of 8.",
                      store.getTensor().str()));
  }
  return {.notes = notes};
}

} // namespace treadle::templates
