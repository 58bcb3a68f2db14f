#include "compiler/lowering/Access.h"

#include <fmt/format.h>

using namespace mlir;
using namespace treadle::tile;

namespace treadle::lowering {
namespace {

/// Where a thread's elements of some rows lie in global memory, and which of them exist.
class Rows {
public:
  /// The thread's first column is `first`, which is below `period`.
  template <typename Op>
  Rows(Lowering &l, Op op, Val first, int period, Val step)
      : l_(l), addresses_(l.tile(op.getAddresses())), valid_(l.tile(op.getValid())), first_(first),
        step_(step), period_(period), width_(static_cast<int>(op.getWidth())) {}

  /// `column` counts from the thread's first.
  Val address(int row, int column) {
    return addresses_.at(row, 0) + toI64(first_) * step_ + l_.i64(column) * step_;
  }
  Val valid(int row, int column) {
    if (column >= width_)
      return l_.boolean(false);
    if ((column / period_ + 1) * period_ <= width_)
      return valid_.at(row, 0);
    return valid_.at(row, 0) && first_ < width_ - column;
  }

private:
  Lowering &l_;
  ThreadTile addresses_;
  ThreadTile valid_;
  Val first_;
  Val step_;
  int period_;
  int width_;
};

template <typename Op>
Rows rowsOf(Lowering &l, Op op, RegsType type) {
  const Val step = op.getStep() ? l.scalar(op.getStep()) : l.i64(bytesOf(type.getElement()));
  return {l, op, l.firstColumn(type), type.getColumns() == 1 ? 1 : type.columnStep(), step};
}

void lower(Lowering &l, GatherOp op) {
  ThreadTile result(op.getType());
  const Type registerType = ThreadTile::registerType(result.type);
  const int size = bytesOf(result.type.getElement());
  const int perRegister = bytesOf(registerType) / size;
  Rows rows = rowsOf(l, op, result.type);
  forEachVector(result, [&](int row, int byte, int bytes, MutableArrayRef<Val> values) {
    const auto load = [&](int column, int width) {
      return loadVector(l, "global", rows.address(row, column), rows.valid(row, column), width,
                        registerType);
    };
    if (!op.getStep()) {
      llvm::copy(load(byte / size, bytes), values.begin());
      return;
    }
    for (int i = 0; i < bytes / size; ++i) {
      const Val element = load(byte / size + i, size).front();
      Val &value = values[i / perRegister];
      value = i % perRegister == 0 ? element : value | element << (i % perRegister * 8 * size);
    }
  });
  l.bind(op, result.registers);
}

/// A quad holds only 16 neighbouring bytes of a row, half a sector. Neighbouring lanes swap pieces
/// so that each store fills whole sectors.
void scatterFragment(Lowering &l, ScatterOp op, ThreadTile &value) {
  const Val lane = l.lane();
  const Val odd = (lane & 1) == 1;
  Rows rows(l, op, (lane & 1) * 8 + (lane & 2) * 2, 16, l.i64(2));
  for (int row = 0; row < value.type.rowsPerThread(); ++row) {
    for (int piece = 0; piece < value.type.piecesPerRow(); piece += 2) {
      const Val left = value.at(row, piece);
      const Val right = value.at(row, piece + 1);
      const Val received = l.shuffleXor(select(odd, left, right), 1);
      storeVector(l, "global", rows.address(row, 8 * piece), rows.valid(row, 8 * piece), 8,
                  {select(odd, received, left), select(odd, right, received)});
    }
  }
}

void lower(Lowering &l, ScatterOp op) {
  ThreadTile value = l.tile(op.getValue());
  const RegsType type = value.type;
  const int size = bytesOf(type.getElement());
  if (!op.getStep() && type.isFragment() && size == 2 && type.getRun() == 2 && type.getRows() > 1 &&
      type.getColumns() % 16 == 0) {
    scatterFragment(l, op, value);
    return;
  }
  const int perRegister = bytesOf(ThreadTile::registerType(type)) / size;
  const Val owner = l.isOwner(type);
  Rows rows = rowsOf(l, op, type);
  forEachVector(value, [&](int row, int byte, int bytes, MutableArrayRef<Val> values) {
    const auto store = [&](int column, int width, ArrayRef<Val> registers) {
      storeVector(l, "global", rows.address(row, column), owner && rows.valid(row, column), width,
                  registers);
    };
    if (!op.getStep()) {
      store(byte / size, bytes, values);
      return;
    }
    for (int i = 0; i < bytes / size; ++i) {
      const Val holder = values[i / perRegister];
      store(byte / size + i, size,
            i % perRegister == 0 ? holder : holder >> (i % perRegister * 8 * size));
    }
  });
}

void lower(Lowering &l, AddOp op) {
  const RegsType type = op.getValue().getType();
  const Val owner = l.isOwner(type);
  const std::string text =
      fmt::format("@$2 red.global.add.{} [$0], $1;", type.getElement().isF32() ? "f32" : "u64");
  for (const auto [address, value, valid] : llvm::zip_equal(
           l.registers(op.getAddresses()), l.registers(op.getValue()), l.registers(op.getValid())))
    l.ptx(text, {address, value, owner && valid});
}

/// Calls `access` for each run of a thread's elements in a fragment at `start`. TMA adds whole
/// fragments, and so Hopper's runs are 16 bytes. Elsewhere an addition takes one element.
void forEachRun(Lowering &l, Val start, ThreadTile &tile,
                llvm::function_ref<void(Val address, ArrayRef<Val *>)> access) {
  const int run = l.target().isHopper ? 4 : 1;
  const Val own = start + l.lane() * (4 * run);
  const std::vector<Val *> order = tile.accumulatorOrder();
  for (int first = 0; first < std::ssize(order); first += run)
    access(own + 4 * warpSize * first, ArrayRef(order).slice(first, run));
}

void awaitStaging(Lowering &l) {
  l.ptx("cp.async.bulk.wait_group.read 0;", {});
  l.syncWarp();
}

void lower(Lowering &l, AddFragmentOp op) {
  ThreadTile value = l.tile(op.getValue());
  if (!op.getStaging()) {
    forEachRun(l, l.scalar(op.getAddress()), value, [&](Val address, ArrayRef<Val *> run) {
      for (const auto [index, term] : llvm::enumerate(run))
        l.ptx("red.global.add.f32 [$0], $1;", {address + static_cast<int>(4 * index), *term});
    });
    return;
  }
  const Val staging = l.scalar(op.getStaging());
  awaitStaging(l);
  forEachRun(l, staging, value, [&](Val address, ArrayRef<Val *> run) {
    storeVector(l, "shared", address, l.boolean(true), 16, {*run[0], *run[1], *run[2], *run[3]});
  });
  l.ptx("fence.proxy.async.shared::cta;", {});
  l.syncWarp();
  l.ptx(fmt::format("{{ .reg .pred leader; elect.sync _|leader, 0xffffffff; @leader "
                    "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$0], [$1], {}; "
                    "cp.async.bulk.commit_group; }}",
                    4 * warpSize * value.registers.size()),
        {l.scalar(op.getAddress()), staging});
}

void lower(Lowering &l, AddWaitOp /*op*/) { awaitStaging(l); }

void lower(Lowering &l, ReadFragmentOp op) {
  ThreadTile result(op.getType());
  forEachRun(l, l.scalar(op.getAddress()), result, [&](Val address, ArrayRef<Val *> run) {
    const Registers sums = loadVector(l, "global", address, l.boolean(true),
                                      static_cast<int>(4 * run.size()), l.f32Type());
    for (const auto [place, sum] : llvm::zip_equal(run, sums))
      *place = sum;
  });
  l.bind(op, result.registers);
}

void lower(Lowering &l, CopyRowsOp op) {
  const SharedType target = op.getTarget().getType();
  const int size = bytesOf(target.getElement());
  const int perPanel = op.getAddresses().getType().getLanes() * 16 / size;
  const RegsType type = op.getAddresses().getType().withColumns(perPanel, 16 / size);
  const Val first = l.firstColumn(type);
  Rows rows(l, op, first, perPanel, l.i64(size));
  const SwizzledAddresses addresses(l, op.getTarget(), l.firstRow(type), first * size);
  for (int row = 0; row < type.rowsPerThread(); ++row) {
    for (int column = 0; column < target.getColumns(); column += perPanel) {
      Registers inputs{addresses.at(row * type.rowStep(), column * size), rows.address(row, column),
                       select(rows.valid(row, column), 16, 0)};
      if (!op.getReadOnce()) {
        l.ptx("cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;", inputs);
        continue;
      }
      inputs.push_back(
          select(l.scalar(op.getReadOnce()), l.i64(evictFirstPolicy), l.i64(usualPolicy)));
      l.ptx("cp.async.cg.shared.global.L2::cache_hint.L2::128B [$0], [$1], 16, $2, $3;", inputs);
    }
  }
}

void lower(Lowering &l, CopyWordsOp op) {
  const int columns = op.getTarget().getType().getColumns();
  const Val lane = l.lane();
  const SwizzledAddresses target(l, op.getTarget(), l.i32(0), lane * 4);
  const Registers addresses = l.registers(op.getAddresses()), valid = l.registers(op.getValid());
  for (int first = 0; first < columns; first += warpSize)
    l.ptx("@$3 cp.async.ca.shared.global [$0], [$1], 4, $2;",
          {target.at(0, first * 4), addresses[first / warpSize],
           select(valid[first / warpSize], 4, 0), lane < columns - first});
}

void lower(Lowering &l, PrefetchOp op) {
  l.ptx("@$1 prefetch.global.L2 [$0];", {l.scalar(op.getAddress()), l.scalar(op.getValid())});
}

void lower(Lowering &l, CopyCommitOp /*op*/) { l.copyCommit(); }

void lower(Lowering &l, CopyWaitOp op) { l.copyWait(static_cast<int>(op.getPending())); }

void lower(Lowering &l, CountOp op) {
  // The warp's barriers extend one lane's release and acquire to the others.
  l.syncWarp();
  const Registers old = l.ptxUpdate(
      fmt::format("@$3 atom{}.global.inc.u32 $0, [$1], $2;", op.getOrdered() ? ".acq_rel.gpu" : ""),
      l.i32(0), {l.scalar(op.getAddress()), l.scalar(op.getPeriod()) - 1, l.lane() == 0});
  l.syncWarp();
  l.bind(op, l.shuffleFrom(old.front(), 0));
}

} // namespace

bool lowerGlobalOp(Lowering &l, Operation &op) {
  return dispatch<PrefetchOp, GatherOp, ScatterOp, AddOp, AddFragmentOp, AddWaitOp, ReadFragmentOp,
                  CopyRowsOp, CopyWordsOp, CopyCommitOp, CopyWaitOp, CountOp>(
      op, [&](auto typed) { lower(l, typed); });
}

} // namespace treadle::lowering
