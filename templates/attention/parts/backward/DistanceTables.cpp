#include "templates/attention/parts/backward/DistanceTables.h"

#include "templates/attention/parts/StagedDistances.h"

namespace treadle::templates {

using attn::Coordinate;

bool isIndexedByDistance(attn::AccumulateOp op) { return dependOnDistance(op.getIndices()); }

void addByDistance(KernelBuilder &b, const Sums &sums, attn::AccumulateOp op,
                   const Bindings &corner, Val terms) {
  const Val diagonals = b.sumDiagonals(terms);
  Bindings along = corner;
  for (const Coordinate which : {Coordinate::QRow, Coordinate::QPos})
    along.coordinates[which] =
        b.columnIndices(corner.coordinates.at(which), diagonals.regs().getColumns(), columnPerLane);

  const Expression expression(b, *op->getParentRegion());
  std::vector<Val> each, first;
  Val differ = b.boolean(false);
  for (const mlir::Value index : op.getIndices()) {
    each.push_back(expression.evaluate(index, along));
    first.push_back(expression.evaluate(index, corner));
    differ = differ || b.any(each.back() != first.back());
  }
  // Far distances often share an entry, at which the additions would queue.
  const std::string table = op.getTensor().str();
  b.when(
      differ, [&] { sums.add(b, table, each, diagonals); },
      [&] { sums.add(b, table, first, diagonals); });
}

} // namespace treadle::templates
