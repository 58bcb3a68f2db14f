#include "templates/attention/Epilogue.h"
#include "templates/attention/PrefillTiles.h"
#include "templates/attention/Templates.h"
#include "templates/attention/WarpAttention.h"

#include <fmt/format.h>

namespace treadle {

void emitPortablePrefill(mlir::ModuleOp module, const AttentionProblem &problem,
                         const PortableSchedule &schedule, int skipTokens) {
  // A block for each tile lets the hardware balance the load. Blocks of a ragged batch each walk
  // its requests, so their number is limited.
  Formula blocks = PrefillTiles::mostTiles(problem, schedule.rows, schedule);
  if (problem.q.isRagged())
    blocks = fmt::format("min({}, 64 * $sms)", blocks);
  const TableRanges tables(module, problem.op);
  KernelBuilder b(module, problem.op.getName().str() + "_prefill",
                  schedule.warps() * tile::warpSize, schedule.blocksPerSm, blocks);
  WarpAttention attention(b, Team(b), problem, schedule);
  PrefillTiles tiles(b, problem, schedule.rows, schedule, skipTokens);

  const auto work = [&](Val number) {
    const QueryTile tile = tiles.at(number);
    KeyBlockWalk walk =
        KeyBlockWalk::whole(b, problem, tile.box(problem, schedule.rows), schedule.keys, tables);
    const Partial whole = attention.attend(tile, walk, attention.start(tile, walk));
    writeResult(b, problem, tile, attention.rowsOf(tile), whole);
  };
  if (problem.q.isRagged())
    b.forRange(b.blockId(), tiles.count(), b.blockCount(), tiles.variables(), work);
  else
    work(b.blockId());
}

} // namespace treadle
