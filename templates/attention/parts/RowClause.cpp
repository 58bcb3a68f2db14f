#include "templates/attention/parts/RowClause.h"

namespace treadle::templates {

Val applyRowClause(KernelBuilder &b, Expression clause, Bindings bindings, const GlobalRows &source,
                   mlir::Type stored, Val channels, Layout layout) {
  bindings.storedElement = [&](Val channel) {
    return b.read(source.addresses + channel * source.step.value_or(tile::bytesOf(stored)),
                  source.valid && inRange(channel, source.width), stored, b.f32Type());
  };
  return applyRowClause(b, std::move(clause), bindings, source.valid, source.width, channels,
                        layout);
}

Val applyRowClause(KernelBuilder &b, Expression clause, const Bindings &bindings, Val valid,
                   int dim, Val channels, Layout layout) {
  if (clause.empty())
    return b.map([&] { return bindings.storedElement(channels); });
  const auto bindingsAt = [&](Val some) {
    Bindings at = bindings;
    at.coordinates[attn::Coordinate::Channel] = some;
    return at;
  };
  clause.reduceRows(valid.regs().getRows(), dim, layout.columnStep(), layout, bindingsAt);
  const Bindings own = bindingsAt(channels);
  return b.map([&] { return select(valid && channels < dim, clause.evaluate(own), 0); });
}

} // namespace treadle::templates
