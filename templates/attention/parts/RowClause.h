// Applies a `query`, `key` or `value` clause to rows in global memory.
#pragma once

#include "templates/regions/Expression.h"

namespace treadle::templates {

/// The clause's result at `channels`, a row of `layout`, and 0 outside `source`. `bindings` has the
/// coordinates of its rows, which hold `stored`.
Val applyRowClause(KernelBuilder &b, Expression clause, Bindings bindings, const GlobalRows &source,
                   mlir::Type stored, Val channels, Layout layout);
/// The same for rows of `dim` channels that `bindings.storedElement` reads. The clause may be
/// empty.
Val applyRowClause(KernelBuilder &b, Expression clause, const Bindings &bindings, Val valid,
                   int dim, Val channels, Layout layout);

} // namespace treadle::templates
