#include "templates/attention/parts/LoadQuery.h"

#include "templates/attention/parts/RowClause.h"

namespace treadle::templates {

void loadQuery(KernelBuilder &b, const AttentionProblem &problem, const QueryTile &tile,
               const RowPasses &passes, Val buffer) {
  const HeadsTensor &q = problem.q;
  const Layout layout = passes.layout;
  const int columns = roundUp(q.dim, layout.columnStep());
  const auto forEachPass = [&](llvm::function_ref<void(const QueryRows &, Val target)> pass) {
    b.forRange(passes.first, passes.end, passes.stride, {}, [&](Val first) {
      pass(tile.rows(problem, b.rowIndices(first, passes.rows, layout)),
           b.viewRows(buffer, first, passes.rows));
    });
  };
  if (problem.op.getQuery().empty()) {
    forEachPass([&](const QueryRows &rows, Val all) {
      for (const auto &[part, firstChannel] : problem.queryParts()) {
        const GlobalRows source = tile.in(b, problem, part, rows);
        const Val target = b.viewColumns(all, firstChannel, part.paddedDim());
        const auto type =
            b.regs(q.element, passes.rows, roundUp(part.dim, layout.columnStep()), layout);
        if (problem.copiesQuery())
          b.copyRows(source, target);
        else
          b.store(b.convert(b.gather(source, type), problem.operandType), target);
      }
    });
    return;
  }

  // Columns are the outer loop, so that RoPE's frequencies are computed once.
  b.forRange(0, b.i32(columns), layout.columnStep(), {}, [&](Val first) {
    const Val channels = b.columnIndices(first, layout.columnStep(), layout);
    Expression query(b, problem.op.getQuery());
    // A function of the whole row evaluates its terms at other channels.
    if (problem.op.getQuery().getOps<attn::ReduceOp>().empty())
      query.hoist({{{attn::Coordinate::Channel, channels}}});
    forEachPass([&](const QueryRows &rows, Val target) {
      const Val elements = applyRowClause(b, query, rows.bindings, tile.in(b, problem, q, rows),
                                          q.element, channels, layout);
      b.store(b.convert(elements, problem.operandType),
              b.viewColumns(target, first, layout.columnStep()));
    });
    b.keepRolled();
  });
  b.keepRolled();
}

} // namespace treadle::templates
