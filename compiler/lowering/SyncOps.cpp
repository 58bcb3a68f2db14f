// Rings, barriers, warp collectives and the TMA copies that complete on a ring.
#include "compiler/lowering/Access.h"

#include <fmt/format.h>

using namespace mlir;
using namespace treadle::tile;

namespace treadle::lowering {
namespace {

/// One step's slot of a ring.
struct Slot {
  Val full;
  Val empty;
  Val message;
  /// Of the barrier phase that this step completes.
  Val parity;

  template <typename Op>
  Slot(Lowering &l, Op op) {
    const RingType ring = op.getRing().getType();
    const Val step = l.scalar(op.getStep());
    full = l.scalar(op.getRing()) + step % ring.getSlots() * ring.slotBytes();
    empty = full + 8;
    message = full + 16;
    parity = (step / ring.getSlots()) & 1;
  }
};

void waitForPhase(Lowering &l, Val barrier, Val parity) {
  l.ptx("{ .reg .pred done; WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; "
        "@!done bra WAIT; }",
        {barrier, parity});
}

void arrive(Lowering &l, Val barrier, Val condition) {
  l.ptx("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", {barrier, condition});
}

void lower(Lowering &l, RingOp op) {
  const Val base = l.sharedBase() + l.i32(op.getOffset());
  l.when(l.threadId() == 0, [&] {
    for (int slot = 0; slot < op.getType().getSlots(); ++slot)
      l.ptx(fmt::format("mbarrier.init.shared::cta.b64 [$0], 1; "
                        "mbarrier.init.shared::cta.b64 [$0+8], {};",
                        op.getReaders() * op.getType().getBlocks()),
            base + slot * op.getType().slotBytes());
    l.ptx(op.getType().getBlocks() == 1 ? "fence.proxy.async.shared::cta;"
                                        : "fence.mbarrier_init.release.cluster;",
          {});
  });
  l.bind(op, base);
}

void lower(Lowering &l, AcquireOp op) {
  const Slot slot(l, op);
  // The phase before the first counts as complete, so the first round does not wait.
  waitForPhase(l, slot.empty, slot.parity ^ 1);
  // A lane that lagged behind the commit could miss the phase.
  l.syncWarp();
}

void lower(Lowering &l, CommitOp op) {
  const Slot slot(l, op);
  l.when(l.lane() == 0, [&] {
    for (auto [index, word] : llvm::enumerate(op.getMessage()))
      storeVector(l, "shared", slot.message + static_cast<int>(4 * index), l.boolean(true), 4,
                  l.scalar(word));
    if (op.getBytes() == 0)
      arrive(l, slot.full, l.boolean(true));
    else
      l.ptx(fmt::format("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {};", op.getBytes()),
            slot.full);
  });
}

void lower(Lowering &l, WaitOp op) {
  const Slot slot(l, op);
  waitForPhase(l, slot.full, slot.parity);
  for (auto [index, word] : llvm::enumerate(op.getMessage()))
    l.bind(word, loadVector(l, "shared", slot.message + static_cast<int>(4 * index),
                            l.boolean(true), 4, l.i32Type()));
}

void lower(Lowering &l, ReleaseOp op) {
  if (op.getThreads() == warpSize)
    l.syncWarp();
  const Val member = l.threadId() % l.i32(op.getThreads());
  const int blocks = op.getRing().getType().getBlocks();
  if (blocks == 1)
    arrive(l, Slot(l, op).empty, member == 0);
  else
    l.ptx("{ .reg .b32 mapped; @$2 mapa.shared::cluster.u32 mapped, $0, $1; "
          "@$2 mbarrier.arrive.shared::cluster.b64 _, [mapped]; }",
          {Slot(l, op).empty, member, member < blocks});
}

void lower(Lowering &l, CopyBoxOp op) {
  const SharedType target = op.getTarget().getType();
  Registers inputs{l.scalar(op.getTarget()), l.scalar(op.getMap()), Slot(l, op).full};
  const size_t rank = op.getMap().getDefiningOp<TensorMapOp>().getBox().size();
  std::string setColumn = "mov.b32 column,";
  if (op.getCoordinates().size() == rank) {
    setColumn = fmt::format("add.s32 column, ${},", inputs.size());
    inputs.push_back(l.scalar(op.getCoordinates().front()));
  }
  std::string coordinates;
  for (const Value coordinate : op.getCoordinates().take_back(rank - 1)) {
    coordinates += fmt::format(", ${}", inputs.size());
    inputs.push_back(l.scalar(coordinate));
  }
  std::string text = "{ .reg .pred leader; .reg .b32 column; .reg .b64 policy; "
                     "elect.sync _|leader, 0xffffffff;";
  std::string modifiers;
  std::string extras;
  if (const int blocks = op.getRing().getType().getBlocks(); blocks > 1) {
    text += fmt::format(" .reg .b16 blocks; mov.b16 blocks, {};", (1 << blocks) - 1);
    modifiers += ".multicast::cluster";
    extras += ", blocks";
  }
  if (op.getReadOnce()) {
    text += fmt::format(" mov.b64 policy, {:#x};", evictFirstPolicy);
    modifiers += ".L2::cache_hint";
    extras += ", policy";
  }
  for (int panel = 0; panel < target.panels(); ++panel)
    text +=
        fmt::format("\n\t{} {}; @leader cp.async.bulk.tensor.{}d.shared::cluster."
                    "global.mbarrier::complete_tx::bytes{} [$0+{}], [$1, {{column{}}}], [$2]{};",
                    setColumn, panel * panelWidthBytes / bytesOf(target.getElement()), rank,
                    modifiers, panel * target.panelBytes(), coordinates, extras);
  l.ptx(text + " }", inputs);
}

void lower(Lowering &l, FenceOp /*op*/) { l.ptx("fence.proxy.async.shared::cta;", {}); }

void lower(Lowering &l, BarrierOp op) {
  if (op.getThreads() == warpSize) {
    l.syncWarp();
    return;
  }
  l.ptx(fmt::format("bar.{} $0, {};", op.getArriveOnly() ? "arrive" : "sync", op.getThreads()),
        l.scalar(op.getId()));
}

void lower(Lowering &l, ClusterBarrierOp /*op*/) {
  l.ptx("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;", {});
}

void lower(Lowering &l, ShuffleOp op) {
  l.bind(op, l.shuffleFrom(l.scalar(op.getValue()), l.scalar(op.getLane())));
}

void lower(Lowering &l, SwapOp op) {
  l.bind(op, l.shuffleXor(l.scalar(op.getValue()), static_cast<int>(op.getMask())));
}

void lower(Lowering &l, BallotOp op) { l.bind(op, l.ballot(l.scalar(op.getValue()))); }

void lower(Lowering &l, SetRegistersOp op) {
  constexpr unsigned registersPerSm = 65536;
  auto kernel = op->getParentOfType<KernelOp>();
  l.setRegisters(static_cast<int>(op.getCount()),
                 op.getCount() * kernel.getThreads() * kernel.getBlocksPerSm() > registersPerSm);
}

} // namespace

bool lowerSyncOp(Lowering &l, Operation &op) {
  return dispatch<RingOp, AcquireOp, CommitOp, WaitOp, ReleaseOp, CopyBoxOp, FenceOp, BarrierOp,
                  ClusterBarrierOp, ShuffleOp, SwapOp, BallotOp, SetRegistersOp>(
      op, [&](auto typed) { lower(l, typed); });
}

} // namespace treadle::lowering
