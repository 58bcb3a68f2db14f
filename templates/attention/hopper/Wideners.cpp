// wgmma multiplies operands of one width, so 8-bit K and V are widened in shared memory.
#include "templates/attention/hopper/HopperPrefill.h"

namespace treadle::templates {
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
void widenStream(KernelBuilder &b, const Stream &stream, Val warp, int warps) {
  const int barrier = b.reserveBarriers(1);
  Cursor cursor(b);
  b.when(warp == 0, [&] { stream.ready.open(); });
  b.doWhile(cursor.variables(), [&] {
    const auto narrow = stream.landed()[cursor];
    const KeyBlock block = narrow.wait().block;
    b.when(block.exists(), cursor.variables(), [&] {
      const auto wide = stream.ready[cursor];
      wide.acquire();
      widenRows(b, narrow.tile(), wide.tile(), warp, warps);
      narrow.release(tile::warpSize);
      b.fence();
      b.barrier(barrier, warps * tile::warpSize);
      b.when(warp == 0, [&] { wide.commit({block, stream.ready.filler().isSent}); });
      cursor.advance();
    });
    return block.exists();
  });
  b.when(warp == 0, [&] { stream.ready.close(cursor); });
}

} // namespace

void emitWideners(const Pipeline &pipeline, Val warp) {
  const int warps = widenersPerStream(pipeline.problem);
  if (warps == warpsPerGroup)
    widenStream(pipeline.b, pipeline.k.narrow ? pipeline.k : pipeline.v, warp, warps);
  else
    pipeline.b.when(
        warp < warps, [&] { widenStream(pipeline.b, pipeline.k, warp, warps); },
        [&] { widenStream(pipeline.b, pipeline.v, warp - warps, warps); });
}

} // namespace treadle::templates
