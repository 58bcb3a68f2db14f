// Q, K and V rounded to 8 bits in the workspace, for `precision "8bit"`. Three launches make them:
//
//   prepare           decides from the lengths and the mask whether copies pay, and finds K's means
//   quantize_queries  a step for each row
//   quantize_keys     K less its mean, with a step for each key or block; V with one for each block
//
// With q = a q' and k = b k' + mean, a dot product is a b (q' . k') + q . mean. The last term is
// the row's shift. A call for which copies do not pay runs the exact kernel, which is launched too.
#pragma once

#include "templates/attention/parts/KeyBlocks.h"
#include "templates/attention/parts/Operands.h"
#include "templates/attention/parts/PrefillTiles.h"
#include "templates/attention/parts/Scoring.h"

namespace treadle::templates {

class QuantizedCopies {
public:
  /// A block's steps lie in rows of this many: those of its keys, and then a row that starts with
  /// V's. From `evenStepColumn` on that row has the step that all the keys share, or else 0.
  static constexpr int stepColumns = 64, evenStepColumn = 32;
  static int stepRows(int keys) { return keys / stepColumns + 1; }

  QuantizedCopies(Plan &plan, const AttentionProblem &problem, const Tiling &tiling,
                  const TileOrder &order);

  /// Whether this call makes copies, as `prepare` has decided.
  Val areMade(KernelBuilder &b) const;
  /// The index on the outer axis of `k` and `v`, which have a row for each key of a block.
  Val outerOf(KernelBuilder &b, Val request, Val kvStart, Val block) const;
  Val blockStepsAddress(KernelBuilder &b, Val outer, Val head) const;
  Val meanAddress(KernelBuilder &b, Val request, Val head) const;
  /// Of the step and the shift of each row.
  Val rowStepsAddress(KernelBuilder &b, const QueryTile &tile, const QueryRows &rows) const;
  RowSteps rowSteps(KernelBuilder &b, const QueryTile &tile, const QueryRows &rows) const;

  Plan &plan;
  const AttentionProblem &problem;
  Operands operands;
  Tiling tiling;
  TileOrder order;
  /// Where the shapes alone rule them out, the call has none of these launches and no copies.
  Formula mayPay;
  Formula decision;
  /// `k` and `v` are the arguments themselves if only Q is copied.
  HeadsTensor q, k, v;

private:
  Formula isPacked() const;
  Formula blocksPerRequest() const { return ceilDiv(problem.mostKeys(), tiling.keys); }
  Formula blockCount() const;
  Formula isSmallEnough() const;
  Formula reserve(const std::string &name, const Formula &bytes) const;
  HeadsTensor copyOfQueries(const std::string &name, mlir::Type element, int dim) const;
  HeadsTensor copyInBlocks(const std::string &name, mlir::Type element, int dim) const;

  HeadsTensor rowSteps_;
  Formula blockSteps_ = 0, means_ = 0;
};

/// Copies pay if a row sees at least `ofRow + ofKeys * keys / rows` keys, in a request with so many
/// keys, and so many rows for each KV head.
struct CopyCosts {
  explicit CopyCosts(const AttentionProblem &problem);

  int ofRow = 0, ofKeys = 0;
};

void emitPreparation(const QuantizedCopies &copies, const TableRanges &tables);
void emitQuantizing(const QuantizedCopies &copies);

} // namespace treadle::templates
