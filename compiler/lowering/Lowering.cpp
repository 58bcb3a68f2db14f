#include "compiler/lowering/Lowering.h"

using namespace mlir;
using namespace treadle::tile;

namespace treadle::lowering {

int ThreadTile::perPiece(RegsType type) {
  if (!isPacked(type.getElement()))
    return type.getRun();
  return (type.getRun() * bytesOf(type.getElement()) + 3) / 4;
}

Type ThreadTile::registerType(RegsType type) {
  return isPacked(type.getElement()) ? IntegerType::get(type.getContext(), 32) : type.getElement();
}

std::vector<Val *> ThreadTile::accumulatorOrder() {
  std::vector<Val *> order;
  order.reserve(registers.size());
  for (int i = 0; i < std::ssize(registers); ++i)
    order.push_back(&at(i / 2 % 2, i / 4 * 2 + i % 2));
  return order;
}

Val Lowering::firstRow(RegsType type) {
  return type.getRows() == 1 ? i32(0) : threadId() % type.getThreads() / type.getLanes();
}

Val Lowering::firstColumn(RegsType type) {
  return type.getColumns() == 1 ? i32(0) : threadId() % type.getLanes() * type.getRun();
}

Val Lowering::isOwner(RegsType type) {
  Val owner = boolean(true);
  if (type.getColumns() == 1)
    owner = owner && threadId() % type.getLanes() == 0;
  if (type.getRows() == 1 && type.rowStep() > 1)
    owner = owner && threadId() % type.getThreads() < type.getLanes();
  return owner;
}

} // namespace treadle::lowering
