#include "compiler/lowering/Access.h"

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

void lower(Lowering &l, StoreOp op) {
  ThreadTile value = l.tile(op.getValue());
  const RegsType type = value.type;
  const SwizzledAddresses addresses(l, op.getTarget(), l.firstRow(type),
                                    l.firstColumn(type) * bytesOf(type.getElement()));
  const Val owner = l.isOwner(type);
  forEachVector(value, [&](int row, int byte, int bytes, MutableArrayRef<Val> values) {
    const Val writes = op.getValid() ? owner && l.tile(op.getValid()).at(row, 0) : owner;
    storeVector(l, "shared", addresses.at(row * type.rowStep(), byte), writes, bytes, values);
  });
}

} // namespace

bool lowerSharedOp(Lowering &l, Operation &op) {
  return dispatch<AllocOp, ViewOp, LoadOp, StoreOp>(op, [&](auto typed) { lower(l, typed); });
}

} // namespace treadle::lowering
