// A Partial in the workspace. A row is its values, then its top, its sum and its terms, padded.
#pragma once

#include "templates/attention/parts/Softmax.h"

namespace treadle::templates {

class PartRows {
public:
  /// A warp holds whole rows.
  static constexpr Layout layout{tile::warpSize, tile::warpSize, 4};

  PartRows(KernelBuilder &b, const AttentionProblem &problem)
      : b_(b), dim_(problem.v.dim), kinds_(problem.op.keyReductions()) {}

  int topOffset() const { return 4 * roundUp(dim_, layout.run); }
  int sumOffset() const { return topOffset() + 4; }
  int termOffset(size_t term) const { return topOffset() + 8 + 4 * static_cast<int>(term); }
  int bytes() const { return roundUp(termOffset(kinds_.size()), 32); }

  /// As in `writeResult`, the values may be only some channels.
  void store(const Partial &part, Val addresses, Val valid, int firstChannel = 0) const;
  /// A row that is not `valid` is attention over no key.
  Partial load(Val addresses, Val valid, int rows, int columns) const;

private:
  KernelBuilder &b_;
  int dim_;
  llvm::SmallVector<attn::KeyReduction> kinds_;
};

} // namespace treadle::templates
