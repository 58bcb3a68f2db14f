// Builds one tile.kernel. Each method is the op of the same name in dialect/tile.
#pragma once

#include "dialect/tile/Builder.h"
#include "templates/kit/Plan.h"

#include <source_location>

namespace treadle::templates {

using tile::Val;
using tile::Variables;

constexpr int ceilDiv(int a, int b) { return (a + b - 1) / b; }
constexpr int roundUp(int a, int b) { return ceilDiv(a, b) * b; }

/// The most registers that each of an SM's threads can have.
constexpr int registersPerThread(int threads) { return std::min(65536 / threads / 8 * 8, 255); }

/// The line of a template that asks for an op. The simulator names it when the op faults.
using Here = std::source_location;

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

/// What TMA needs to copy boxes of a tensor. Axes are innermost first, and the first has no stride.
struct TensorMapShape {
  int elementBytes;
  Formula address;
  std::vector<Formula> extents, strides;
  std::vector<int> box;
};

class KernelBuilder : public tile::Builder {
public:
  KernelBuilder(Plan &plan, llvm::StringRef name, int threads, int blocksPerSm,
                const Formula &blocks);

  Plan &plan() { return plan_; }
  tile::KernelOp kernel() { return kernel_; }
  int threads() { return static_cast<int>(kernel_.getThreads()); }

  Val param(const Formula &formula, mlir::Type type);
  Val param32(const Formula &formula) { return param(formula, i32Type()); }
  Val param64(const Formula &formula) { return param(formula, i64Type()); }
  Val tensorMap(const TensorMapShape &shape);
  Val threadId();
  Val lane() { return threadId() % tile::warpSize; }
  /// The warp's index in the block, known to ptxas as uniform.
  Val warp() { return shuffle(threadId() / tile::warpSize, 0); }
  Val blockId();
  const Formula &blocks() const { return blocks_; }
  Val blockCount() { return param32(blocks_); }
  Val shuffle(Val value, Val lane);
  Val swap(Val value, int mask);
  Val ballot(Val value);
  /// Combines a scalar over the lanes of the warp. Every lane gets the result.
  Val overLanes(Val value, Val (*combine)(Val, Val));
  /// The sum of a scalar over this lane and those below it.
  Val runningSum(Val value);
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
  Val sumRows(Val input);
  Val sumDiagonals(Val input);
  std::array<Val, 2> unzip(Val input);
  Val zip(Val even, Val odd);
  Val columns(Val input, int first, int count);
  Val join(llvm::ArrayRef<Val> inputs);
  Val regroup(Val input);
  /// Of a tile, or of a scalar that is the same in the whole warp.
  Val any(Val input);
  Val holdsFinite(Val input);
  Val unpackBits(Val input, int columns, Layout layout);
  Val spread(Val input, int columns, Layout layout);
  Val element(Val input);
  /// Between any two of f32 and the narrow types.
  Val convert(Val input, mlir::Type element);
  /// From bytes that hold two i4 to twice the columns of f16 or bf16.
  Val convertNibbles(Val input, mlir::Type element);

  /// a * b^T, and a * b + addend.
  Val mmaTransposed(Val a, Val b, Here here = Here::current());
  Val mma(Val a, Val b, Val addend, Here here = Here::current());
  /// The same two, where each byte of `b` holds two columns.
  Val mmaTransposedNibbles(Val a, Val b, Here here = Here::current());
  Val mmaNibbles(Val a, Val b, Val addend, Here here = Here::current());
  Val mmaAsyncTransposed(Val a, Val b, Here here = Here::current());
  Val mmaAsync(Val a, Val b, Val addend, Here here = Here::current());
  /// a^T * b, both in shared memory.
  Val mmaOfTransposed(Val a, Val b, Here here = Here::current());
  Val mmaAsyncOfTransposed(Val a, Val b, Here here = Here::current());
  Val mmaWait(Val pending, Here here = Here::current());

  /// Allocations follow each other. Those after `reuseShared(sharedMark())` overlay the later ones.
  Val alloc(mlir::Type element, int rows, int columns, int slots = 1, Val shift = {});
  int sharedMark() const { return sharedEnd_; }
  void reuseShared(int mark) { sharedEnd_ = mark; }
  Val slot(Val source, Val index);
  Val viewRows(Val source, Val first, int rows);
  Val viewColumns(Val source, Val first, int columns);
  Val load(Val source, Layout layout, Here here = Here::current());
  void store(Val value, Val target, Val valid = {}, Here here = Here::current());
  void transposeBytes(Val source, Val target, Val part, int parts, Here here = Here::current());
  Val loadWindows(Val source, Val starts, int columns, Layout layout, Here here = Here::current());
  void storeWindows(Val value, Val target, Val starts, Here here = Here::current());

  Val read(Val address, Val valid, mlir::Type stored, mlir::Type result);
  void prefetch(Val address, Val valid);
  Val gather(const GlobalRows &source, tile::RegsType type, Here here = Here::current());
  void scatter(Val value, const GlobalRows &target, Here here = Here::current());
  void add(Val value, Val addresses, Val valid, Here here = Here::current());
  void addFragment(Val value, Val address, Val staging = {}, Here here = Here::current());
  void addWait();
  Val readFragment(Val address, int columns, Here here = Here::current());
  void copyRows(const GlobalRows &source, Val target, Val readOnce = {},
                Here here = Here::current());
  void copyWords(Val addresses, Val valid, Val target, Here here = Here::current());
  void copyCommit();
  void copyWait(int pending);
  void copyBox(Val map, llvm::ArrayRef<Val> coordinates, Val target, Val ring, Val step,
               bool readOnce, Here here = Here::current());
  Val count(Val address, Val period, bool ordered, Here here = Here::current());

  Val ring(int slots, size_t words, int readers, Here here = Here::current());
  void acquire(Val ring, Val step, Here here = Here::current());
  void commit(Val ring, Val step, int bytes, const Variables &message, Here here = Here::current());
  void wait(Val ring, Val step, const Variables &message, Here here = Here::current());
  void release(Val ring, Val step, int threads, Here here = Here::current());
  void fence();
  /// The first of `count` named barriers that nothing else uses. Number 0 is the whole block's.
  int reserveBarriers(int count);
  void barrier(Val id, int threads, bool arriveOnly = false, Here here = Here::current());
  void syncWarp() { barrier(0, tile::warpSize); }
  void syncBlock(Here here = Here::current()) { barrier(0, threads(), false, here); }

private:
  template <typename Op, typename... Args>
  Op create(Args &&...args) {
    return Op::create(ir(), loc(), std::forward<Args>(args)...);
  }
  template <typename Op, typename... Args>
  Op createAt(Here here, Args &&...args) {
    return Op::create(ir(), locationOf(here), std::forward<Args>(args)...);
  }
  mlir::Location locationOf(Here here);
  mlir::Value operand(Val value) { return materialize(value).value(); }
  llvm::SmallVector<mlir::Value> operands(llvm::ArrayRef<Val> values);
  Val view(Val source, Val slot, Val row, Val column, int rows, int columns);
  int reserveShared(int bytes, int alignment);

  Plan &plan_;
  Formula blocks_;
  tile::KernelOp kernel_;
  int sharedEnd_ = 0;
  int barriers_ = 1;
};

/// The shared memory of a block in which `allocate` runs. A template asks this of the code that
/// makes its buffers, to learn whether a schedule fits.
int sharedBytesAfter(mlir::MLIRContext *context, int threads,
                     llvm::function_ref<void(KernelBuilder &)> allocate);

} // namespace treadle::templates
