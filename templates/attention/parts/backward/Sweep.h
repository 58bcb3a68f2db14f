// A backward pass is a few sweeps. Each holds a tile of one side's two tensors, A1 and A2, and
// streams blocks of the other side's, B1 and B2, past it:
//
//   side      A1, A2   B1, B2   S = A1 B1^T   dP = A2 B2^T   sum of dS B1   sum of P B2
//   queries   Q, dO    K, V     S             dP             dQ             O
//   keys      K, V     Q, dO    S^T           dP^T           dK             dV
//
// with P = exp(logit(S) - LSE) and dS = P (dP - delta) logit'(S). So S and dP are computed twice,
// but each gradient is summed by one warp in one order, with no atomics. Where the order may vary,
// the sweep of the keys can instead add dS K to dQ, and the other sweep is not needed.
#pragma once

#include "templates/attention/parts/Problem.h"

namespace treadle::templates {

/// The side of a square of dQ, which is what one warpgroup computes in a step.
inline constexpr int pieceOfDQ = 64;

struct BackwardProblem : AttentionProblem {
  static bool isFor(mlir::Operation *kernel) {
    return mlir::isa<Op>(kernel) && kernel->hasAttr("gradients");
  }
  explicit BackwardProblem(const Job &job);

  bool wants(llvm::StringRef tensor) const;
  /// Whether the gradient of Q, K or V is needed as the tensor cores take it, after any clause.
  bool needsDQ() const { return needs("q", op.getQuery(), op.getDQuery()); }
  bool needsDK() const { return needs("k", op.getKey(), op.getDKey()); }
  bool needsDV() const { return needs(valuesInKeys() ? "k" : "v", op.getValue(), op.getDValue()); }
  /// Whether the `weights` region has a part in the gradients.
  bool differentiatesWeights() const { return !op.getDWeights().empty(); }
  /// Whether the outer factor of the score's derivative varies by query. If so, a sweep of the keys
  /// puts it in dS. If not, it goes on the finished sums.
  bool outerFactorVariesByQuery() const;
  /// The most columns for which the copies of the score's derivative compile quickly.
  int mostColumnsOfScore() const;
  /// The queries in a block if the sweep of the keys adds to dQ, or 0 if it cannot.
  int fusedColumns() const;
  std::vector<std::string> notes() const;

  bool deterministic, keysMayOverlap;

private:
  bool needs(llvm::StringRef tensor, mlir::Region &clause, mlir::Region &derivative) const {
    return clause.empty() ? wants(tensor) : !derivative.empty();
  }
};

struct Sweep {
  /// Ends the name of its launch.
  std::string name;
  Side side;
  /// Whether it sums dS B1, and P B2.
  bool sumsDots = false, sumsWeights = false;
  /// Whether it adds to the gradients of the tables of `score` and `weights`.
  bool sumsTables = false;
  /// Of the keys: whether it adds to dQ too.
  bool addsToQueries = false;
  /// Of the queries: whether it runs only in a call that has a huge LSE.
  bool isRare = false;

  bool needsDP() const { return sumsDots || sumsTables; }
  bool streamsBoth() const { return needsDP() || sumsWeights; }
  /// The sweep of the queries that has delta tells those of the keys how each row is weighed.
  bool describesRows() const { return side == Side::Queries && !sumsWeights; }
};

/// How a sweep is cut up.
struct SweepTiling {
  /// Tokens in a tile, and in a block.
  int rows, columns;
  /// Blocks, and tiles, in shared memory.
  int stages, buffers;
};

struct BackwardSchedule {
  int dqRows = 128, dqColumns = 0, dqStages = 2, dqBuffers = 1;
  int dkRows = 128, dkColumns = 0, dkStages = 2, dkBuffers = 1;
  /// If not 0, dV has a sweep of its own, which is otherwise like dK's.
  int dvColumns = 0;
  int cacheMegabytes = 16;
  /// Asks that the sweep of the keys adds to dQ.
  bool fuseDQ = false;

  /// Changes to five products, and gives the sweep of the keys. The problem must allow them.
  Sweep fuse(const BackwardProblem &problem);
  /// Whether it is asked to, and can.
  bool fusesDQ(const BackwardProblem &problem) const;
  SweepTiling tilingOf(const Sweep &sweep) const;
  /// In order.
  std::vector<Sweep> sweeps(const BackwardProblem &problem) const;
  /// Takes the widest blocks, up to `mostColumns`, with which every sweep `fits`.
  void chooseColumns(const BackwardProblem &problem, int mostColumns,
                     llvm::function_ref<bool(const Sweep &, const SweepTiling &)> fits);
  bool checkColumns(Rules &rules) const;
};

/// About how many registers a thread needs for its sums and for one step.
int registersOf(const BackwardProblem &problem, const Sweep &sweep, int columns);

/// A sweep's tiles in shared memory. Each pair lacks its second if the sweep does not need it.
struct SweepBuffers {
  SweepBuffers(KernelBuilder &b, const BackwardProblem &problem, const Sweep &sweep,
               const SweepTiling &tiling);

  llvm::SmallVector<Val, 2> held, streamed;
};

} // namespace treadle::templates
