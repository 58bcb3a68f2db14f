#include "compiler/lowering/Access.h"

using namespace mlir;
using namespace treadle::tile;

namespace treadle::lowering {
namespace {

void lower(Lowering &l, AllocOp op) { l.bind(op, l.sharedBase() + l.i32(op.getOffset())); }

void lower(Lowering &l, ViewOp op) {
  const SharedType source = op.getSource().getType();
  const Val panel = l.scalar(op.getColumn()) / (panelWidthBytes / bytesOf(source.getElement()));
  l.bind(op, l.scalar(op.getSource()) + l.scalar(op.getSlot()) * source.bytes() +
                 l.scalar(op.getRow()) * panelWidthBytes + panel * source.panelBytes());
}

void lower(Lowering &l, LoadOp op) { l.bind(op, loadShared(l, op.getSource(), op.getType())); }

void lower(Lowering &l, StoreOp op) {
  ThreadTile value = l.tile(op.getValue());
  const RegsType type = value.type;
  const SwizzledAddresses addresses(l, op.getTarget(), l.firstRow(type),
                                    l.firstColumn(type) * bytesOf(type.getElement()));
  const Val owner = l.isOwner(type);
  forEachVector(value, [&](int row, int byte, int bytes, MutableArrayRef<Val> values) {
    storeVector(l, "shared", addresses.at(row * type.rowStep(), byte), owner, bytes, values);
  });
}

} // namespace

bool lowerSharedOp(Lowering &l, Operation &op) {
  return dispatch<AllocOp, ViewOp, LoadOp, StoreOp>(op, [&](auto typed) { lower(l, typed); });
}

} // namespace treadle::lowering
