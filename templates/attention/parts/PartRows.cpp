#include "templates/attention/parts/PartRows.h"

#include "templates/attention/parts/KeyTerms.h"

namespace treadle::templates {

void PartRows::store(const Partial &part, Val addresses, Val valid, int firstChannel) const {
  const int width = std::min(topOffset() / 4 - firstChannel, part.values.regs().getColumns());
  b_.scatter(part.values, {addresses + 4 * firstChannel, valid, width});
  if (firstChannel != 0)
    return;
  b_.scatter(part.top, {addresses + topOffset(), valid, 1});
  b_.scatter(part.sum, {addresses + sumOffset(), valid, 1});
  for (const auto [term, value] : llvm::enumerate(part.terms))
    b_.scatter(value, {addresses + termOffset(term), valid, 1});
}

Partial PartRows::load(Val addresses, Val valid, int rows, int columns) const {
  const tile::RegsType values = b_.regs(b_.f32Type(), rows, columns, layout);
  const auto word = [&](int offset) {
    return b_.gather({addresses + offset, valid, 1}, values.withColumns(1, 1));
  };
  Partial part{b_.gather({addresses, valid, topOffset() / 4}, values),
               select(valid, word(topOffset()), hidden), word(sumOffset())};
  for (const auto [term, kind] : llvm::enumerate(kinds_))
    part.terms.push_back(select(valid, word(termOffset(term)), identityOf(kind)));
  return part;
}

} // namespace treadle::templates
