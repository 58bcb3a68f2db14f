#include "templates/attention/parts/Epilogue.h"

#include "templates/attention/parts/KeyTerms.h"

#include <numbers>

namespace treadle::templates {

void writeResult(KernelBuilder &b, const AttentionProblem &problem, const QueryTile &tile,
                 const QueryRows &rows, const Partial &whole, int firstChannel) {
  // Here `values` is only the factor on the weighted sum, which is applied once, below.
  Partial total{b.f32(1), whole.top, whole.sum};
  if (const Expression sink(b, problem.op.getSink()); !sink.empty()) {
    const Val logit = sink.evaluate(rows.bindings);
    total = merge({total, {0.0, logit, toF32(logit != -std::numeric_limits<double>::infinity())}});
  }
  Val factor = b.f32(1);
  if (problem.op.hasSoftmax())
    factor = b.map([&] { return select(total.sum == 0, 0, total.values / total.sum); });
  Bindings ofRow = rows.bindings;
  for (const auto [kind, term] : llvm::zip_equal(problem.op.keyReductions(), whole.terms))
    ofRow.rowValues.push_back(reweigh(kind, term, factor));
  if (const Expression dropout(b, problem.op.getDropout()); !dropout.empty())
    factor = factor * dropout.evaluate(dropout.result(1), rows.bindings);

  const tile::RegsType type = whole.values.regs();
  Val result = whole.values * factor;
  if (Expression output(b, problem.op.getOutput()); !output.empty()) {
    const Layout layout{type.getThreads(), type.getLanes(), type.getRun()};
    Bindings bindings = ofRow;
    bindings.subject = result;
    bindings.coordinates[attn::Coordinate::Channel] =
        b.columnIndices(firstChannel, type.getColumns(), layout);
    output.reduceRows(type.getRows(), problem.v.dim, type.getColumns(), layout,
                      [&](Val) { return bindings; });
    result = b.broadcast(output.evaluate(bindings), type);
  }
  GlobalRows target = tile.in(b, problem, problem.out, rows);
  target.addresses = target.addresses + firstChannel * problem.out.elementBytes();
  target.width = std::min(target.width - firstChannel, type.getColumns());
  b.scatter(b.convert(result, problem.out.element), target);
  if (firstChannel != 0)
    return;

  const auto rowsIn = [&](const std::string &name) {
    HeadsTensor tensor = problem.lse;
    tensor.argument = TensorArgument(name);
    return GlobalRows{
        tensor.rowAddress(b, tile.request.index, tile.request.qStart + rows.token, rows.head),
        rows.valid, 1};
  };
  if (problem.op.hasSoftmax())
    b.when(b.param32(problem.lse.argument.given()) != 0, [&] {
      const GlobalRows lse = rowsIn("lse");
      b.scatter(fma(log2(total.sum), std::numbers::ln2, total.top), lse);
    });
  const Expression results(b, problem.op.getRowResults());
  for (const auto [index, name] : llvm::enumerate(problem.op.rowResultNames()))
    b.scatter(b.broadcast(results.evaluate(results.result(index), ofRow), whole.top.regs()),
              rowsIn(name));
}

} // namespace treadle::templates
