// How precisely a spec's reals are computed. Kernels, the reference and the tolerance all read it.
#pragma once

#include "dialect/attn/Attn.h"

namespace treadle::attn {

using OpSet = llvm::DenseSet<mlir::Operation *>;

/// The ops that depend on a sum over channels or keys. A kernel adds in an order of its own, so
/// their last bits mean nothing.
OpSet opsAfterSums(mlir::Block &block);

/// The other ops on reals that something is rounded or compared from. Their last bit may decide a
/// bucket or a mask, so each gives its exact result rounded once to its type, as written.
OpSet exactOps(mlir::Block &block);

/// Marks those ops, once they leave their block for a kernel.
inline constexpr llvm::StringLiteral exactAttribute = "attn.exact";

/// The 16-bit type that the tensor cores multiply, and that softmax weights are rounded to.
mlir::Type operandTypeOf(AttentionOp kernel);

/// Whether Q and K are stored in 8-bit types that the tensor cores multiply with each other, and no
/// clause changes Q.
bool multipliesAsStored(AttentionOp kernel);

/// The most that `precision "8bit"` lets a kernel round.
struct EightBitProducts {
  explicit EightBitProducts(AttentionOp kernel);

  /// To `q`, with a step for each row.
  bool roundsQueries;
  /// K, less a mean of its request's keys, to i8 with a step for each key; and V to e4m3, with a
  /// step for each block of keys.
  bool roundsKeysAndValues;
  mlir::Type q, k;
  /// If not null, the weights are rounded to e4m3, with a step for each row and block of keys.
  mlir::Type v;
};

/// The greatest of some weights or values is scaled to this before they are rounded to e4m3.
inline constexpr double largestE4M3 = 448;

/// A sum of products of 8-bit floats cuts each term off at this part of the largest.
inline constexpr double narrowSumError = 0x1p-13;

/// The relative error of `tanh`; and what it may be in a score, far less than weights round by.
inline constexpr double tanhError = 0x1p-18;
double tanhErrorInScore(AttentionOp kernel);

} // namespace treadle::attn
