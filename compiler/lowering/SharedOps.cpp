#include "compiler/lowering/Access.h"
#include "compiler/lowering/TransposeBytes.h"

using namespace mlir;
using namespace treadle::tile;

namespace treadle::lowering {
namespace {

void bindAddress(Lowering &l, Value tile) {
  const SharedAddress address = sharedAddress(l, tile);
  l.bind(tile, address.varying + address.fixed);
}

void lower(Lowering &l, AllocOp op) { bindAddress(l, op); }

void lower(Lowering &l, ViewOp op) { bindAddress(l, op); }

void lower(Lowering &l, LoadOp op) { l.bind(op, loadShared(l, op.getSource(), op.getType())); }

void storeMatrices(Lowering &l, ThreadTile &value, Value target) {
  const SwizzledAddresses addresses = matrixAddresses(l, target, true);
  for (int word = 0; word < ThreadTile::perRow(value.type); word += 2)
    for (int row = 0; row < value.type.rowsPerThread(); row += 2)
      l.ptx("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};",
            {addresses.at(8 * row, 16 * word), value.at(row, word), value.at(row + 1, word),
             value.at(row, word + 1), value.at(row + 1, word + 1)});
}

void lower(Lowering &l, StoreOp op) {
  ThreadTile value = l.tile(op.getValue());
  const RegsType type = value.type;
  if (l.target().isHopper && !op.getValid() && isMatrices(type)) {
    storeMatrices(l, value, op.getTarget());
    return;
  }
  const SwizzledAddresses addresses(l, op.getTarget(), l.firstRow(type),
                                    l.firstColumn(type) * bytesOf(type.getElement()));
  const Val owner = l.isOwner(type);
  forEachVector(value, [&](int row, int byte, int bytes, MutableArrayRef<Val> values) {
    const Val writes = op.getValid() ? owner && l.tile(op.getValid()).at(row, 0) : owner;
    storeVector(l, "shared", addresses.at(row * type.rowStep(), byte), writes, bytes, values);
  });
}

void lower(Lowering &l, TransposeBytesOp op) { transposeBytes(l, op); }

/// Calls `access` for each of a thread's elements, in the order of an accumulator's registers.
void forEachInWindows(Lowering &l, Value line, Value starts, ThreadTile &tile,
                      function_ref<void(Val address, Val &element)> access) {
  const RegsType type = tile.type;
  Registers rows;
  for (const Val &start : l.registers(starts))
    rows.push_back(l.scalar(line) + (start + l.firstColumn(type)) * 4);
  for (int first = 0; first < type.columnsPerThread(); first += type.getRun())
    for (int row = 0; row < type.rowsPerThread(); ++row)
      for (int i = 0; i < type.getRun(); ++i)
        access(rows[row] + (first * type.getLanes() + i) * 4, tile.at(row, first + i));
}

void lower(Lowering &l, LoadWindowsOp op) {
  ThreadTile result(op.getType());
  forEachInWindows(l, op.getSource(), op.getStarts(), result, [&](Val address, Val &element) {
    element = loadVector(l, "shared", address, l.boolean(true), 4, result.type.getElement())[0];
  });
  l.bind(op, result.registers);
}

void lower(Lowering &l, StoreWindowsOp op) {
  ThreadTile value = l.tile(op.getValue());
  const Val owner = l.isOwner(value.type);
  forEachInWindows(l, op.getTarget(), op.getStarts(), value, [&](Val address, Val &element) {
    storeVector(l, "shared", address, owner, 4, element);
  });
}

} // namespace

bool lowerSharedOp(Lowering &l, Operation &op) {
  return dispatch<AllocOp, ViewOp, LoadOp, StoreOp, TransposeBytesOp, LoadWindowsOp,
                  StoreWindowsOp>(op, [&](auto typed) { lower(l, typed); });
}

} // namespace treadle::lowering
