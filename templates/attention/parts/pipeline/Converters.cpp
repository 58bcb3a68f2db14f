// wgmma multiplies operands of one width, and takes 8-bit ones only with the summed axis innermost.
// So in shared memory, 8-bit K and V are widened for a 16-bit product, and V is transposed for an
// 8-bit one.
#include "templates/attention/parts/pipeline/Pipeline.h"

namespace treadle::templates {
namespace {

/// Converts a warp's share of the rows, in passes that fit its few registers.
void widenRows(KernelBuilder &b, Val source, Val target, Val warp, int warps) {
  const int panels = target.shared().panels();
  const int columns = panels * panelColumns;
  // Sixteen lanes read a whole row of a narrow panel, and so meet no bank conflict.
  const int perByte = target.shared().getColumns() / source.shared().getColumns();
  const Layout layout{tile::warpSize, panels % 2 == 0 ? 16 : 8, 8 / perByte};
  const int share = target.shared().getRows() / warps;
  constexpr int mostElements = 64 * tile::warpSize;
  int rows = mostElements / columns / 4 * 4;
  while (share % rows != 0)
    rows -= 4;
  b.forRange(warp * share, (warp + 1) * share, rows, {}, [&](Val first) {
    const Val narrow =
        b.load(b.viewColumns(b.viewRows(source, first, rows), 0, columns / perByte), layout);
    const mlir::Type wide = target.shared().getElement();
    b.store(perByte == 2 ? b.convertNibbles(narrow, wide) : b.convert(narrow, wide),
            b.viewRows(target, first, rows));
  });
  b.keepRolled();
}

} // namespace

void emitConverter(const Pipeline &pipeline, const Stream &stream, Val warp) {
  KernelBuilder &b = pipeline.b;
  const int warps = pipeline.convertersPerStream();
  const int barrier = b.reserveBarriers(1);
  Cursor cursor(b);
  b.when(warp == 0, [&] { stream.ready.open(); });
  b.doWhile(cursor.variables(), [&] {
    const auto narrow = stream.landed()[cursor];
    const KeyBlock block = narrow.wait().block;
    b.when(block.exists(), cursor.variables(), [&] {
      const auto ready = stream.ready[cursor];
      ready.acquire();
      if (pipeline.operands.weighsBytes())
        b.transposeBytes(narrow.tile(), ready.tile(), warp, warps);
      else
        widenRows(b, narrow.tile(), ready.tile(), warp, warps);
      narrow.release(tile::warpSize);
      b.fence();
      b.barrier(barrier, warps * tile::warpSize);
      b.when(warp == 0, [&] { ready.commit({block, stream.ready.filler().isSent}); });
      cursor.advance();
    });
    return block.exists();
  });
  b.when(warp == 0, [&] { stream.ready.close(cursor); });
}

} // namespace treadle::templates
