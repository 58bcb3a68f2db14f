// A warpgroup's matrix products, by wgmma.
#include "compiler/lowering/Products.h"

#include <fmt/format.h>

using namespace mlir;
using namespace treadle::tile;

namespace treadle::lowering {
namespace {

/// One instruction takes 32 bytes of the shared axis.
int stepDepth(SharedType operand) { return 32 / bytesOf(operand.getElement()); }

int stepsOf(MmaAsyncOp op) {
  const SharedType b = op.getB().getType();
  return (op.getTransposeB() ? b.getColumns() : b.getRows()) / stepDepth(b);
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
    const int offset =
        depthIsColumns ? step % 4 * 32 + step / 4 * type.panelBytes() + first * panelWidthBytes
                       : step * stepDepth(type) * panelWidthBytes + first / 64 * type.panelBytes();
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

/// The operands' signs, which integers do not have, and their major axes, which 8 bits do not.
std::string trailingOperands(const Descriptor &a, const Descriptor &b) {
  if (bytesOf(b.type.getElement()) == 1)
    return b.type.getElement().isInteger() ? "" : ", 1, 1";
  return fmt::format(", 1, 1, {}{:d}", a.type ? fmt::format("{:d}, ", !a.depthIsColumns) : "",
                     !b.depthIsColumns);
}

/// The last product that ends before `op` in its block, if it is as large and nothing needs it any
/// more. ptxas would not give its registers to `op` by itself, and would spill.
MmaWaitOp spentProductBefore(MmaAsyncOp op) {
  Operation *earlier = op->getPrevNode();
  while (earlier && !isa<MmaWaitOp, MmaAsyncOp>(earlier))
    earlier = earlier->getPrevNode();
  auto wait = dyn_cast_or_null<MmaWaitOp>(earlier);
  const auto comesBefore = [&](Operation *user) {
    return user->getBlock() == op->getBlock() && user->isBeforeInBlock(op);
  };
  const bool isSpent = wait && wait.getType().getColumns() == op.getType().getTile().getColumns() &&
                       llvm::all_of(wait->getUsers(), comesBefore);
  return isSpent ? wait : nullptr;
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
  const std::string types =
      fmt::format("k{}.{}.{}.{}", stepDepth(b.type), ptxName(type.getElement()),
                  ptxName(elementOf(op.getA().getType())), ptxName(b.type.getElement()));
  const int width = instructionColumns(op);
  for (int step = 0; step < stepsOf(op); ++step)
    for (int first = 0; first < type.getColumns(); first += width) {
      const int columns = std::min(width, type.getColumns() - first);
      text += fmt::format(
          "\n\t{0}{1}\n\twgmma.mma_async.sync.aligned.m64n{2}{3} {4}, {5}, b, {6}{7};",
          b.advance("b", count, step, first), a.type ? a.advance("a", count + 1, step) : "",
          columns, types, operandList(first / 2, columns / 2),
          a.type ? "a" : operandList(count + 1 + 4 * static_cast<size_t>(step), 4),
          step > 0 || op.getAddend() ? "yes" : "no", trailingOperands(a, b));
    }
  text += "\n\twgmma.commit_group.sync.aligned; }";

  Registers pending;
  Value before = op.getAddend();
  if (MmaWaitOp spent = spentProductBefore(op);
      spent && bytesOf(b.type.getElement()) == 1 && !before)
    before = spent;
  if (before) {
    ThreadTile old = l.tile(before);
    for (const Val *element : old.accumulatorOrder())
      pending.push_back(
          element->type() == type.getElement() ? *element : bitcast(*element, type.getElement()));
    pending = l.ptxUpdate(text, pending, inputs);
  } else {
    pending = l.ptx(text, SmallVector<Type>(count, type.getElement()), inputs);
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

bool lowerWarpgroupProduct(Lowering &l, Operation &op) {
  return dispatch<MmaAsyncOp, MmaWaitOp>(op, [&](auto typed) { lower(l, typed); });
}

} // namespace treadle::lowering
