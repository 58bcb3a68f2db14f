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
  return (op.getTransposeB() ? b.getColumns() * (op.getNibbles() ? 2 : 1) : b.getRows()) /
         stepDepth;
}

/// Pairs each of a piece's first four columns with the one four further on, as `widenNibbles` does.
void pairLikeNibbles(Lowering &l, ThreadTile &a) {
  for (size_t first = 0; first < a.registers.size(); first += 4) {
    const Registers words = ArrayRef(a.registers).slice(first, 4).vec();
    for (size_t i = 0; i < 4; ++i)
      a.registers[first + i] =
          permuteBytes(l, words[i / 2], words[i / 2 + 2], i % 2 == 0 ? 0x5410 : 0x7632);
  }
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
        transposed_(op.getTransposeB()), hasNibbles_(op.getNibbles()),
        addresses_(matrixAddresses(l, op.getB(), isNarrow() || !transposed_)) {}

  /// Which of a thread's columns of the result is the first or the second of one product. A
  /// product takes one element from each 16 bits that ldmatrix has transposed.
  int columnOf(int block, int product, int which) const {
    const int perHalf = transposed_ || !isNarrow() ? 1 : hasNibbles_ ? 4 : 2;
    const int number = 2 * block + product;
    return (number / perHalf * 2 + which) * perHalf + number % perHalf;
  }

  Registers load(int step, int block) {
    const int row = 16 * (transposed_ ? block : step);
    const int chunk = transposed_ ? step : block;
    if (!isNarrow())
      return loadMatrices(l_, addresses_, row, 32 * chunk, !transposed_);

    const int piece = hasNibbles_ ? chunk / 2 : chunk;
    Registers &bytes = loaded_[{row, piece / 2}];
    if (bytes.empty())
      bytes = loadMatrices(l_, addresses_, row, piece / 2 * 32, !transposed_);
    const auto widen = [&](int half) {
      const Val word = bytes[piece % 2 * 2 + half];
      if (hasNibbles_)
        return std::array{widenNibbles(l_, word, chunk % 2 * 2, wide_),
                          widenNibbles(l_, word, chunk % 2 * 2 + 1, wide_)};
      return (transposed_ ? widenBytes : widenAlternateBytes)(l_, word, stored_, wide_);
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
  bool transposed_, hasNibbles_;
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
  const int run = !narrow || !op.getTransposeB() ? 2 : op.getNibbles() ? 8 : 4;
  const RegsType aType = type.withElement(element).withColumns(stepsOf(op) * stepDepth, run);
  ThreadTile a(aType, isa<RegsType>(op.getA().getType()) ? l.registers(op.getA())
                      : op.getTransposeA()               ? loadTransposed(l, op.getA(), aType)
                                                         : loadShared(l, op.getA(), aType));
  if (op.getNibbles() && op.getTransposeB())
    pairLikeNibbles(l, a);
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
            return sum.at(row + i / 2, b.columnOf(block, half, i % 2));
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
