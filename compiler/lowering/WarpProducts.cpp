// A warp's matrix products, by mma.sync.
#include "compiler/lowering/Access.h"
#include "compiler/lowering/Conversions.h"
#include "compiler/lowering/Products.h"

#include <fmt/format.h>

#include <map>

using namespace mlir;
using namespace treadle::tile;

namespace treadle::lowering {
namespace {

/// One instruction takes this much of the shared axis.
constexpr int stepDepth = 16;

int stepsOf(MmaOp op) {
  const SharedType b = op.getB().getType();
  return (op.getTransposeB() ? b.getColumns() : b.getRows()) / stepDepth;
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

} // namespace

bool lowerWarpProduct(Lowering &l, Operation &op) {
  return dispatch<MmaOp>(op, [&](auto typed) { lower(l, typed); });
}

} // namespace treadle::lowering
