// The facts about an attention spec and its traits that schedules and templates work from.
#pragma once

#include "dialect/attn/Attn.h"
#include "templates/KernelBuilder.h"

namespace treadle {

/// Q, K, V, the output or the LSE. Every kind of storage has the axes (outer, row, head, channel):
/// the outer one counts requests or pages, and a ragged tensor has only one of it.
struct HeadsTensor {
  std::string name;
  attn::Storage storage;
  mlir::Type element;
  int heads;
  int dim;

  bool isRagged() const { return storage == attn::Storage::Ragged; }
  bool isPaged() const { return storage == attn::Storage::Paged; }
  int elementBytes() const { return tile::bytesOf(element); }
  /// The tensor cores take 16 channels at a time.
  int paddedDim() const { return roundUp(dim, 16); }

  Formula address() const { return name + ".address"; }
  Formula outerCount() const { return isRagged() ? "1" : name + ".shape[0]"; }
  Formula rowCount() const { return ofAxis("shape", 1); }
  Formula outerStride() const { return isRagged() ? "0" : name + ".stride[0]"; }
  Formula rowStride() const { return ofAxis("stride", 1); }
  Formula headStride() const { return ofAxis("stride", 2); }
  Formula channelStride() const { return ofAxis("stride", 3); }

  Val rowAddress(KernelBuilder &b, Val outer, Val row, Val head) const;

private:
  Formula ofAxis(const char *property, int axis) const;
};

struct AttentionProblem {
  /// `pageSize` is ignored if the spec pins one.
  AttentionProblem(attn::AttentionOp op, bool aligned, int pageSize);

  mutable attn::AttentionOp op;
  HeadsTensor q, k, v, out, lse;
  /// Whether rows are contiguous, and start and end on 16-byte boundaries.
  bool aligned;
  /// 0 unless K and V are paged.
  int pageSize = 0;
  /// The 16-bit type that the tensor cores multiply.
  mlir::Type operandType;

  int groupSize() const { return q.heads / k.heads; }
  bool valuesInKeys() const { return op.getValuesInKeys(); }
  int bytesPerKey() const {
    return k.dim * k.elementBytes() + (valuesInKeys() ? 0 : v.dim * v.elementBytes());
  }
  bool hasNarrowCache() const { return k.elementBytes() == 1 || v.elementBytes() == 1; }
  Formula batch() const;
  /// Whether Q reaches the tensor cores as it is stored.
  bool copiesQuery() const { return aligned && q.element == operandType && op.getQuery().empty(); }

  GlobalRows rows(KernelBuilder &b, const HeadsTensor &tensor, Val outer, Val row, Val head,
                  Val valid) const;
};

/// The shared memory that a tile takes, in whole panels.
int sharedBytesOf(int rows, int columns, int elementBytes);

} // namespace treadle
