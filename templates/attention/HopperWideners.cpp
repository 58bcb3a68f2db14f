// wgmma multiplies operands of one width, so 8-bit K and V are widened in shared memory.
#include "templates/attention/HopperPipeline.h"

namespace treadle {
namespace {

/// Converts a warp's share of the rows, in passes that fit its few registers.
void widenRows(KernelBuilder &b, Val source, Val target, Val warp, int warps) {
  const int panels = target.shared().panels();
  const int columns = panels * panelColumns;
  // Sixteen lanes read a whole row of a narrow panel, and so meet no bank conflict.
  const Layout layout{tile::warpSize, panels % 2 == 0 ? 16 : 8, 8};
  const int share = target.shared().getRows() / warps;
  constexpr int mostElements = 64 * tile::warpSize;
  int rows = mostElements / columns / 4 * 4;
  while (share % rows != 0)
    rows -= 4;
  b.forRange(warp * share, (warp + 1) * share, rows, {}, [&](Val first) {
    const Val narrow = b.load(b.viewColumns(b.viewRows(source, first, rows), 0, columns), layout);
    b.store(b.convert(narrow, target.shared().getElement()), b.viewRows(target, first, rows));
  });
  b.keepRolled();
}

/// `warp` counts among the stream's `warps`.
void widenStream(const HopperPipeline &pipeline, const Stream &stream, Val warp, int warps) {
  KernelBuilder &b = pipeline.b;
  const int stages = pipeline.schedule.stages;
  const int ahead = stream.isKeys ? 0 : pipeline.emptySteps();
  Val step = b.i32(0);
  if (!stream.isKeys)
    b.when(warp == 0, [&] { pipeline.passEmptySlots(stream, step); });
  b.doWhile(step, [&] {
    const KeyBlock block{b.wait(stream.landed, step).front()};
    b.when(block.exists(), step, [&] {
      b.acquire(stream.ready, step + ahead);
      widenRows(b, b.slot(stream.landing, step % stages),
                b.slot(stream.buffer, (step + ahead) % stages), warp, warps);
      b.release(stream.landed, step, tile::warpSize);
      b.fence();
      b.barrier(firstWidenerBarrier + (stream.isKeys ? 0 : 1), warps * tile::warpSize);
      b.when(warp == 0,
             [&] { b.commit(stream.ready, step + ahead, 0, messageOn(stream.ready, block)); });
      step = step + 1;
    });
    return block.exists();
  });
  if (stream.isKeys)
    b.when(warp == 0, [&] { pipeline.passEmptySlots(stream, step); });
}

} // namespace

void emitWideners(const HopperPipeline &pipeline, Val warp) {
  const int warps = widenersPerStream(pipeline.problem);
  if (warps == warpsPerGroup)
    widenStream(pipeline, pipeline.k.isWidened() ? pipeline.k : pipeline.v, warp, warps);
  else
    pipeline.b.when(
        warp < warps, [&] { widenStream(pipeline, pipeline.k, warp, warps); },
        [&] { widenStream(pipeline, pipeline.v, warp - warps, warps); });
}

} // namespace treadle
