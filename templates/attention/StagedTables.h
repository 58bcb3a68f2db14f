// Table entries that depend on the key and not on the query, read by one warp for the whole block.
#pragma once

#include "templates/Expression.h"
#include "templates/attention/Problem.h"

namespace treadle {

/// The reads of `score` and `keep` that can be staged.
std::vector<attn::ReadOp> readsByKey(const AttentionProblem &problem);

/// A buffer in shared memory for each read, with a row for each slot. The caller orders the
/// accesses with a ring of as many slots.
class StagedTables {
public:
  static constexpr int slots = 8;

  StagedTables(KernelBuilder &b, llvm::ArrayRef<attn::ReadOp> reads, int keys);
  static int sharedBytes(llvm::ArrayRef<attn::ReadOp> reads, int keys);

  bool empty() const { return buffers_.empty(); }
  /// Done by one warp. `bindings` are those of the request and the KV head.
  void fill(Bindings bindings, Val firstKey, Val step) const;
  /// Lets `expression` take its reads from the step's slot, as rows of a fragment.
  void supply(Expression &expression, Val step) const;

private:
  Val row(Val buffer, Val step) const { return b_.viewRows(buffer, step % slots, 1); }

  KernelBuilder &b_;
  int keys_;
  std::vector<std::pair<attn::ReadOp, Val>> buffers_;
};

} // namespace treadle
