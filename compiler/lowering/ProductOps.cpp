// Matrix products: mma.sync for a warp, and wgmma for a warpgroup.
#include "compiler/lowering/Access.h"
#include "compiler/lowering/Conversions.h"

#include <fmt/format.h>

#include <map>

using namespace mlir;
using namespace treadle::tile;

namespace treadle::lowering {
namespace {

/// Both instructions take 16 of the shared axis at a time.
constexpr int stepDepth = 16;

template <typename Op>
int stepsOf(Op op) {
  const SharedType b = op.getB().getType();
  return (op.getTransposeB() ? b.getColumns() : b.getRows()) / stepDepth;
}

Type elementOf(Type matrix) {
  const auto regs = dyn_cast<RegsType>(matrix);
  return regs ? regs.getElement() : mlir::cast<SharedType>(matrix).getElement();
}

const char *ptxName(Type element) { return element.isF16() ? "f16" : "bf16"; }

/// The A operand for the 16 rows that are the thread's rows `row` and `row + 1`.
Registers operandA(ThreadTile &a, int row, int step) {
  return {a.at(row, 2 * step), a.at(row + 1, 2 * step), a.at(row, 2 * step + 1),
          a.at(row + 1, 2 * step + 1)};
}

/// `type` is that of the shared tile's transpose.
Registers loadTransposed(Lowering &l, Value tile, RegsType type) {
  const SwizzledAddresses addresses = matrixAddresses(l, tile, false);
  ThreadTile result(type);
  for (int word = 0; word < ThreadTile::perRow(type); word += 2)
    for (int row = 0; row < type.rowsPerThread(); row += 2) {
      const Registers words = loadMatrices(l, addresses, 8 * word, 16 * row, true);
      for (int i = 0; i < 4; ++i)
        result.at(row + i % 2, word + i / 2) = words[i];
    }
  return result.registers;
}

/// Reads mma.sync's B operands, 16 x 16 at a time: two registers for each of two products.
class OperandB {
public:
  OperandB(Lowering &l, MmaOp op)
      : l_(l), stored_(op.getB().getType().getElement()), wide_(elementOf(op.getA().getType())),
        transposed_(op.getTransposeB()),
        addresses_(matrixAddresses(l, op.getB(), isNarrow() || !transposed_)) {}

  /// If so, the two products give the even and the odd columns, not the first and the last 8.
  bool interleaves() const { return isNarrow() && !transposed_; }

  Registers load(int step, int block) {
    const int row = 16 * (transposed_ ? block : step);
    const int chunk = transposed_ ? step : block;
    if (!isNarrow())
      return loadMatrices(l_, addresses_, row, 32 * chunk, !transposed_);

    Registers &bytes = loaded_[{row, chunk / 2}];
    if (bytes.empty())
      bytes = loadMatrices(l_, addresses_, row, chunk / 2 * 32, !transposed_);
    const auto widen = [&](int half) {
      const Val word = bytes[chunk % 2 * 2 + half];
      return widenBytes(l_, transposed_ ? word : permuteBytes(l_, word, word, 0x3120), stored_,
                        wide_);
    };
    const auto [first, second] = std::pair{widen(0), widen(1)};
    if (transposed_)
      return {first[0], first[1], second[0], second[1]};
    return {first[0], second[0], first[1], second[1]};
  }

private:
  bool isNarrow() const { return stored_ != wide_; }

  Lowering &l_;
  Type stored_;
  Type wide_;
  bool transposed_;
  SwizzledAddresses addresses_;
  std::map<std::pair<int, int>, Registers> loaded_;
};

void lower(Lowering &l, MmaOp op) {
  const RegsType type = op.getType();
  const Type element = elementOf(op.getA().getType());
  ThreadTile sum(type, op.getAddend() ? l.registers(op.getAddend())
                                      : Registers(ThreadTile::size(type), l.f32(0)));
  OperandB b(l, op);
  const bool narrow = op.getB().getType().getElement() != element;
  const RegsType aType = type.withElement(element).withColumns(
      stepsOf(op) * stepDepth, narrow && op.getTransposeB() ? 4 : 2);
  ThreadTile a(aType, isa<RegsType>(op.getA().getType()) ? l.registers(op.getA())
                      : op.getTransposeA()               ? loadTransposed(l, op.getA(), aType)
                                                         : loadShared(l, op.getA(), aType));
  const std::string text = fmt::format(
      "mma.sync.aligned.m16n8k16.row.col.f32.{0}.{0}.f32 {1}, {2}, {3}, {4};", ptxName(element),
      operandList(0, 4), operandList(4, 4), operandList(8, 2), operandList(10, 4));
  const SmallVector<Type> results(4, l.f32Type());

  for (int step = 0; step < stepsOf(op); ++step) {
    for (int block = 0; block < type.getColumns() / 16; ++block) {
      const Registers operands = b.load(step, block);
      for (int row = 0; row < type.rowsPerThread(); row += 2) {
        for (int half = 0; half < 2; ++half) {
          const auto element = [&](int i) -> Val & {
            const int column = b.interleaves() ? i % 2 * 2 + half : half * 2 + i % 2;
            return sum.at(row + i / 2, 4 * block + column);
          };
          Registers inputs = operandA(a, row, step);
          llvm::append_range(inputs, ArrayRef(operands).slice(half == 0 ? 0 : 2, 2));
          inputs.insert(inputs.end(), {element(0), element(1), element(2), element(3)});
          const Registers product = l.ptx(text, results, inputs);
          for (int i = 0; i < 4; ++i)
            element(i) = product[i];
        }
      }
    }
  }
  l.bind(op, sum.registers);
}

/// A shared operand of wgmma. `depthIsColumns` is the ISA's "K-major".
struct Descriptor {
  SharedType type;
  bool depthIsColumns;

  Val lowWord(Val address) const {
    const int leadingOffset = depthIsColumns ? 16 : type.panelBytes();
    return ((address & 0x3ffff) >> 4) | (leadingOffset >> 4 << 16);
  }

  /// Sets the register `name` for a step, from the low word in operand `operand`. `first` is a
  /// column of the product, and a multiple of 64.
  std::string advance(const char *name, size_t operand, int step, int first = 0) const {
    constexpr int swizzle128 = 1 << 30;
    constexpr int eightRows = 8 * panelWidthBytes >> 4;
    const int offset = depthIsColumns
                           ? step % 4 * 32 + step / 4 * type.panelBytes() + first * panelWidthBytes
                           : step * stepDepth * panelWidthBytes + first / 64 * type.panelBytes();
    return fmt::format("add.s32 low, ${}, {}; mov.b32 high, {}; mov.b64 {}, {{low, high}}; ",
                       operand, offset >> 4, swizzle128 | eightRows, name);
  }
};

/// ptxas wants one instruction to fit in the registers that a thread has at launch, with 30 to
/// spare, however many `tile.set_registers` gives it later.
int instructionColumns(MmaAsyncOp op) {
  const int columns = op.getType().getTile().getColumns();
  const int atLaunch = 65536 / static_cast<int>(op->getParentOfType<KernelOp>().getThreads());
  return columns / 2 + 30 <= atLaunch ? columns : 128;
}

/// The fence, the steps and the commit are one piece of inline PTX, so LLVM can put nothing between
/// them. (NVVM's own op cannot take A from registers.)
void lower(Lowering &l, MmaAsyncOp op) {
  const RegsType type = op.getType().getTile();
  const auto count = static_cast<size_t>(ThreadTile::size(type));
  const Descriptor b{op.getB().getType(), op.getTransposeB()};
  const Descriptor a{dyn_cast<SharedType>(op.getA().getType()), !op.getTransposeA()};
  Registers inputs{b.lowWord(l.scalar(op.getB()))};
  Registers inFlight;
  if (a.type) {
    inputs.push_back(a.lowWord(l.scalar(op.getA())));
  } else {
    ThreadTile tile = l.tile(op.getA());
    for (int step = 0; step < stepsOf(op); ++step)
      llvm::append_range(inFlight, operandA(tile, 0, step));
    llvm::append_range(inputs, inFlight);
  }

  std::string text = "{ .reg .b32 low, high; .reg .b64 a, b; .reg .pred yes, no; "
                     "setp.eq.s32 yes, 0, 0; setp.ne.s32 no, 0, 0;\n\twgmma.fence.sync.aligned;";
  const int width = instructionColumns(op);
  for (int step = 0; step < stepsOf(op); ++step)
    for (int first = 0; first < type.getColumns(); first += width) {
      const int columns = std::min(width, type.getColumns() - first);
      text += fmt::format(
          "\n\t{0}{1}\n\twgmma.mma_async.sync.aligned.m64n{2}k16.f32.{3}.{3} {4}, {5}, b, {6}, "
          "1, 1, {7}{8:d};",
          b.advance("b", count, step, first), a.type ? a.advance("a", count + 1, step) : "",
          columns, ptxName(b.type.getElement()), operandList(first / 2, columns / 2),
          a.type ? "a" : operandList(count + 1 + 4 * static_cast<size_t>(step), 4),
          step > 0 || op.getAddend() ? "yes" : "no",
          a.type ? fmt::format("{:d}, ", !a.depthIsColumns) : "", !b.depthIsColumns);
    }
  text += "\n\twgmma.commit_group.sync.aligned; }";

  Registers pending;
  if (op.getAddend()) {
    ThreadTile addend = l.tile(op.getAddend());
    for (const Val *element : addend.accumulatorOrder())
      pending.push_back(*element);
    pending = l.ptxUpdate(text, pending, inputs);
  } else {
    pending = l.ptx(text, SmallVector<Type>(count, l.f32Type()), inputs);
  }
  llvm::append_range(pending, inFlight);
  l.bind(op, pending);
}

/// LLVM does not know that wgmma is asynchronous. Passing its registers through the wait keeps
/// readers of the result, and writers of A, below it.
void lower(Lowering &l, MmaWaitOp op) {
  int startedLater = 0;
  for (Operation *next = op.getPending().getDefiningOp()->getNextNode(); next != op;
       next = next->getNextNode())
    startedLater += isa<MmaAsyncOp>(next) ? 1 : 0;

  ThreadTile result(op.getType());
  const Registers pending = l.registers(op.getPending());
  const size_t count = result.registers.size();
  const Registers done =
      l.ptxUpdate(fmt::format("wgmma.wait_group.sync.aligned {};", startedLater),
                  ArrayRef(pending).take_front(count), ArrayRef(pending).drop_front(count));
  for (auto [place, value] : llvm::zip_equal(result.accumulatorOrder(), done))
    *place = value;
  l.bind(op, result.registers);
}

} // namespace

bool lowerProductOp(Lowering &l, Operation &op) {
  return dispatch<MmaOp, MmaAsyncOp, MmaWaitOp>(op, [&](auto typed) { lower(l, typed); });
}

} // namespace treadle::lowering
