// Builds one tile.kernel. Each method is the op of the same name in dialect/tile.
#pragma once

#include "dialect/tile/Builder.h"
#include "runtime/plan/Plan.h"

#include "mlir/IR/BuiltinOps.h"

namespace treadle {

using tile::Val;
using tile::Variables;

constexpr int ceilDiv(int a, int b) { return (a + b - 1) / b; }
constexpr int roundUp(int a, int b) { return ceilDiv(a, b) * b; }

/// How a tile is spread over threads. See !tile.regs.
struct Layout {
  int threads;
  int lanes;
  int run;

  int rowStep() const { return threads / lanes; }
  int columnStep() const { return lanes * run; }
};

inline constexpr Layout fragment{tile::warpSize, 4, 2};
inline constexpr Layout columnPerLane{tile::warpSize, tile::warpSize, 1};

/// That of `copyRows` to this shared tile: eight lanes move the 128 bytes of a panel's row.
inline Layout copyLayout(Val target) {
  return {tile::warpSize, 8, 16 / tile::bytesOf(target.shared().getElement())};
}

/// Rows in global memory.
struct GlobalRows {
  Val addresses;
  Val valid;
  int width;
  /// Bytes between columns, unless the rows are contiguous and aligned.
  std::optional<Val> step;
};

class KernelBuilder : public tile::Builder {
public:
  KernelBuilder(mlir::ModuleOp module, llvm::StringRef name, int threads, int blocksPerSm,
                const Formula &blocks);

  tile::KernelOp kernel() { return kernel_; }
  int threads() { return static_cast<int>(kernel_.getThreads()); }

  Val param(const Formula &formula, mlir::Type type);
  Val param32(const Formula &formula) { return param(formula, i32Type()); }
  Val param64(const Formula &formula) { return param(formula, i64Type()); }
  Val tensorMap(const TensorMapRecipe &recipe);
  Val threadId();
  Val lane() { return threadId() % tile::warpSize; }
  /// The warp's index in the block, known to ptxas as uniform.
  Val warp() { return shuffle(threadId() / tile::warpSize, 0); }
  Val blockId();
  Val blockCount() { return param32(kernel_.getBlocks().str()); }
  Val shuffle(Val value, Val lane);
  Val swap(Val value, int mask);
  Val ballot(Val value);
  /// Combines a scalar over the lanes of the warp. Every lane gets the result.
  Val overLanes(Val value, Val (*combine)(Val, Val));
  void setRegisters(int count);

  tile::RegsType regs(mlir::Type element, int rows, int columns, Layout layout);
  Val splat(Val value, int rows, int columns, Layout layout);
  /// A column that counts rows from `start`, and a row that counts columns.
  Val rowIndices(Val start, int rows, Layout layout);
  Val columnIndices(Val start, int columns, Layout layout);
  /// Broadcasts a scalar, a row or a column to the shape and layout of `like`.
  Val broadcast(Val value, tile::RegsType like);
  Val reduce(tile::Reduction kind, Val input);
  /// To one column for each lane.
  Val reduceInThread(tile::Reduction kind, Val input);
  std::array<Val, 2> unzip(Val input);
  Val zip(Val even, Val odd);
  /// Of a tile, or of a scalar that is the same in the whole warp.
  Val any(Val input);
  Val spread(Val input, int columns, Layout layout);
  Val element(Val input);
  /// Between any two of f32 and the narrow types.
  Val convert(Val input, mlir::Type element);

  /// a * b^T, and a * b + addend.
  Val mmaTransposed(Val a, Val b);
  Val mma(Val a, Val b, Val addend);
  Val mmaAsyncTransposed(Val a, Val b);
  Val mmaAsync(Val a, Val b, Val addend);
  Val mmaWait(Val pending);

  /// Allocations follow each other. Those after `reuseShared(sharedMark())` overlay the later ones.
  Val alloc(mlir::Type element, int rows, int columns, int slots = 1, Val shift = {});
  int sharedMark() const { return sharedEnd_; }
  void reuseShared(int mark) { sharedEnd_ = mark; }
  Val slot(Val source, Val index);
  Val viewRows(Val source, Val first, int rows);
  Val viewColumns(Val source, Val first, int columns);
  Val load(Val source, Layout layout);
  void store(Val value, Val target, Val valid = {});

  Val read(Val address, Val valid, mlir::Type stored, mlir::Type result);
  void prefetch(Val address, Val valid);
  Val gather(const GlobalRows &source, tile::RegsType type);
  void scatter(Val value, const GlobalRows &target);
  void copyRows(const GlobalRows &source, Val target, Val readOnce = {});
  void copyCommit();
  void copyWait(int pending);
  void copyBox(Val map, llvm::ArrayRef<Val> coordinates, Val target, Val ring, Val step,
               bool readOnce);
  Val count(Val address, Val period, bool ordered);

  Val ring(int slots, int words, int readers, int blocks = 1);
  void acquire(Val ring, Val step);
  void commit(Val ring, Val step, int bytes, llvm::ArrayRef<Val> message = {});
  std::vector<Val> wait(Val ring, Val step);
  void release(Val ring, Val step, int threads);
  void fence();
  void barrier(Val id, int threads, bool arriveOnly = false);
  void syncWarp() { barrier(0, tile::warpSize); }
  void syncBlock() { barrier(0, threads()); }
  void syncCluster();

private:
  template <typename Op, typename... Args>
  Op create(Args &&...args) {
    return Op::create(ir(), loc(), std::forward<Args>(args)...);
  }
  mlir::Value operand(Val value) { return materialize(value).value(); }
  llvm::SmallVector<mlir::Value> operands(llvm::ArrayRef<Val> values);
  Val view(Val source, Val slot, Val row, Val column, int rows, int columns);
  int reserveShared(int bytes, int alignment);

  tile::KernelOp kernel_;
  int sharedEnd_ = 0;
};

} // namespace treadle
