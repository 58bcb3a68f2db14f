#include "compiler/lowering/AssemblerFaults.h"
#include "compiler/lowering/Conversions.h"
#include "compiler/lowering/Lowering.h"
#include "compiler/lowering/Offsets.h"

#include <fmt/format.h>

using namespace mlir;
using namespace treadle::tile;

namespace treadle::lowering {
namespace {

void lower(Lowering &l, SplatOp op) {
  l.bind(op, Registers(ThreadTile::size(op.getType()), l.scalar(op.getValue())));
}

void lower(Lowering &l, IotaOp op) {
  const RegsType type = op.getType();
  const Val first = l.scalar(op.getStart()) + l.firstRow(type) + l.firstColumn(type);
  ThreadTile result(type);
  for (int row = 0; row < type.rowsPerThread(); ++row)
    for (int index = 0; index < type.columnsPerThread(); ++index)
      result.at(row, index) =
          withOffset(first, row * type.rowStep() + index / type.getRun() * type.columnStep() +
                                index % type.getRun());
  l.bind(op, result.registers);
}

void lower(Lowering &l, MapOp op) {
  // Every value of the body gets the smallest tile that its operands broadcast to.
  const RegsType type = op.getType();
  const auto single = RegsType::get(op.getContext(), type.getElement(), 1, 1, type.getThreads(),
                                    type.getLanes(), 1);
  llvm::DenseMap<Value, ThreadTile> tiles;
  for (auto [argument, input] : llvm::zip_equal(op.getBody()->getArguments(), op.getInputs()))
    tiles.try_emplace(argument, l.tile(input));
  for (Operation &scalar : *op.getBody()) {
    if (auto param = dyn_cast<ParamOp>(scalar))
      tiles.try_emplace(param, single, l.registers(param));
    SmallVector<Type> shapes{single};
    for (const Value operand : scalar.getOperands()) {
      if (!tiles.contains(operand))
        tiles.try_emplace(operand, single, l.registers(operand));
      shapes.push_back(tiles.at(operand).type);
    }
    for (const Value value : scalar.getResults())
      tiles.try_emplace(value, broadcast(shapes, value.getType()));
  }

  ThreadTile result(type);
  const auto evaluate = [&](int row, int index) {
    const auto element = [&](Value value) -> Val & { return tiles.at(value).at(row, index); };
    for (Operation &scalar : op.getBody()->without_terminator())
      if (Val &value = element(scalar.getResult(0)); value.isAbsent())
        value = lowerScalarOp(l, scalar, llvm::map_to_vector(scalar.getOperands(), element));
    result.at(row, index) = element(op.getBody()->getTerminator()->getOperand(0));
  };
  // In the order of an accumulator's registers.
  for (int first = 0; first < type.columnsPerThread(); first += type.getRun())
    for (int row = 0; row < type.rowsPerThread(); ++row)
      for (int index = first; index < first + type.getRun(); ++index)
        evaluate(row, index);
  l.bind(op, result.registers);
}

void lower(Lowering &l, ReduceOp op) {
  const auto combine = [&](Val a, Val b) {
    // ptxas fuses two of these into one instruction.
    if (a.type().isInteger())
      return l.purePtx(
          fmt::format("{{ .reg .s32 {0}; max.s32 {0}, $1, $2; mov.b32 $0, {0}; }}", maxOfProducts),
          a.type(), {a, b});
    return op.getKind() == Reduction::Max ? max(a, b) : a + b;
  };
  ThreadTile input = l.tile(op.getInput());
  const int count = input.type.columnsPerThread();
  Registers result;
  for (int row = 0; row < input.type.rowsPerThread(); ++row) {
    // Two chains, so that a row does not wait on the latency of each step.
    Registers chains;
    for (int index = 0; index < count; ++index) {
      if (index < 2)
        chains.push_back(input.at(row, index));
      else
        chains[index % 2] = combine(chains[index % 2], input.at(row, index));
    }
    Val total = count == 1 ? chains[0] : combine(chains[0], chains[1]);
    if (op.getType().getColumns() == 1)
      for (int distance = 1; distance < input.type.getLanes(); distance *= 2)
        total = combine(total, l.shuffleXor(total, distance));
    result.push_back(total);
  }
  l.bind(op, result);
}

void lower(Lowering &l, SumRowsOp op) {
  ThreadTile input = l.tile(op.getInput());
  Registers result;
  for (int index = 0; index < input.type.columnsPerThread(); ++index) {
    Val total = input.at(0, index);
    for (int row = 1; row < input.type.rowsPerThread(); ++row)
      total = total + input.at(row, index);
    for (int distance = input.type.getLanes(); distance < warpSize; distance *= 2)
      total = total + l.shuffleXor(total, distance);
    result.push_back(total);
  }
  l.bind(op, result);
}

/// Row r + 8 joins row r in its thread. That row then moves right by 7 - r within its quad, which
/// turns diagonals into columns. Gives a thread's `count` first elements of it.
Registers skewedRows(Lowering &l, ThreadTile &input, int count) {
  const auto at = [&](int row, int index) {
    return 0 <= index && index < ThreadTile::perRow(input.type) ? input.at(row, index) : l.f32(0);
  };
  Registers joined;
  for (int index = 0; index < count; ++index)
    joined.push_back(at(1, index) + at(0, index - 2));

  const Val lane = l.lane(), shift = 7 - lane / 4, column = lane % 4 * 2;
  Registers skewed(count);
  for (int half = 0; half < 2; ++half) {
    const Val sent = (shift + half) & 1;
    const Val source = (lane & ~3) | ((column + half - shift) & 7) >> 1;
    Val previous = l.f32(0);
    for (int index = 0; index < count; index += 2) {
      const Val own = select(sent == 1, joined[index + 1], joined[index]);
      skewed[index + half] =
          l.shuffleFrom(select(column + sent + shift >= 8, previous, own), source);
      previous = own;
    }
  }
  return skewed;
}

void lower(Lowering &l, SumDiagonalsOp op) {
  ThreadTile input = l.tile(op.getInput());
  const Registers skewed = skewedRows(l, input, op.getType().getColumns() / 4);
  const Val lane = l.lane();
  Registers result;
  for (size_t first = 0; first < skewed.size(); first += 8) {
    // Each exchange halves a thread's elements, until quad r has the sums of element r.
    Registers sums = ArrayRef(skewed).slice(first, 8).vec();
    for (int half = 4; half > 0; half /= 2) {
      const Val isUpper = (lane & 4 * half) != 0;
      for (int i = 0; i < half; ++i)
        sums[i] = select(isUpper, sums[i + half], sums[i]) +
                  l.shuffleXor(select(isUpper, sums[i], sums[i + half]), 4 * half);
    }
    result.push_back(l.shuffleFrom(sums.front(), (lane & 24) | (lane & 1) << 2 | (lane & 6) >> 1));
  }
  l.bind(op, result);
}

void lower(Lowering &l, UnzipOp op) {
  std::array<Registers, 2> parts;
  const Registers input = l.registers(op.getInput());
  for (size_t i = 0; i < input.size(); ++i)
    parts[i % 2].push_back(input[i]);
  l.bind(op.getEven(), parts[0]);
  l.bind(op.getOdd(), parts[1]);
}

void lower(Lowering &l, ZipOp op) {
  Registers result;
  for (auto [even, odd] : llvm::zip_equal(l.registers(op.getEven()), l.registers(op.getOdd())))
    result.insert(result.end(), {even, odd});
  l.bind(op, result);
}

void lower(Lowering &l, ColumnsOp op) {
  ThreadTile input = l.tile(op.getInput());
  const RegsType type = op.getType();
  const int firstPiece = static_cast<int>(op.getFirst()) / type.columnStep();
  Registers result;
  for (int row = 0; row < type.rowsPerThread(); ++row)
    for (int piece = 0; piece < type.piecesPerRow(); ++piece)
      llvm::append_range(result, input.piece(row, firstPiece + piece));
  l.bind(op, result);
}

void lower(Lowering &l, JoinOp op) {
  Registers result;
  for (int row = 0; row < op.getType().rowsPerThread(); ++row)
    for (const Value value : op.getInputs()) {
      ThreadTile input = l.tile(value);
      llvm::append_range(result, ArrayRef(&input.at(row, 0), ThreadTile::perRow(input.type)));
    }
  l.bind(op, result);
}

void lower(Lowering &l, RegroupOp op) { l.bind(op, l.registers(op.getInput())); }

void lower(Lowering &l, AnyOp op) {
  Val any = l.boolean(false);
  for (const Val &element : l.registers(op.getInput()))
    any = any || element;
  l.bind(op, l.anyLane(any));
}

void lower(Lowering &l, HoldsFiniteOp op) {
  const bool isF16 = op.getInput().getType().getElement().isF16();
  // a * 0 + b is finite only if both are.
  const std::string combine = fmt::format(
      "{{ .reg .b32 z; mov.b32 z, 0; fma.rn.{}x2 $0, $1, z, $2; }}", isF16 ? "f16" : "bf16");
  Registers words = l.registers(op.getInput());
  for (size_t i = 0; i + 1 < words.size(); i += 2)
    words.push_back(l.purePtx(combine, l.i32Type(), {words[i], words[i + 1]}));
  // An exponent of all ones carries into the sign.
  const Val exponents = words.back() & (isF16 ? 0x7c007c00 : 0x7f807f80);
  l.bind(op, ((exponents + (isF16 ? 0x04000400 : 0x00800080)) & l.i32(0x80008000)) == 0);
}

void lower(Lowering &l, UnpackBitsOp op) {
  ThreadTile words = l.tile(op.getInput());
  ThreadTile result(op.getType());
  const RegsType type = result.type;
  const int lanes = type.getLanes();
  const Val firstLane = l.lane() & -lanes;
  for (int row = 0; row < type.rowsPerThread(); ++row) {
    Val bits;
    for (int index = 0; index < type.columnsPerThread(); ++index) {
      const int column = index / type.getRun() * type.columnStep() + index % type.getRun();
      if (const int word = column / 32; column % 32 == 0)
        bits = l.shuffleFrom(words.at(row, word / lanes), firstLane + word % lanes) >>
               l.firstColumn(type);
      // LLVM would shift the bit down first, which takes one more instruction.
      result.at(row, index) = l.purePtx(fmt::format("and.b32 $0, $1, {:#x};", 1U << column % 32),
                                        l.i32Type(), bits) != 0;
    }
  }
  l.bind(op, result.registers);
}

void lower(Lowering &l, SpreadOp op) {
  const RegsType type = op.getType();
  const Registers input = l.registers(op.getInput());
  Registers result;
  for (int index = 0; index < type.columnsPerThread(); ++index) {
    const int column = index / type.getRun() * type.columnStep() + index % type.getRun();
    result.push_back(
        l.shuffleFrom(input[column / warpSize], l.firstColumn(type) + column % warpSize));
  }
  l.bind(op, result);
}

void lower(Lowering &l, ElementOp op) { l.bind(op, l.registers(op.getInput())); }

void lower(Lowering &l, ConvertOp op) {
  const Type from = op.getInput().getType().getElement();
  const Type to = op.getType().getElement();
  const int perWord = std::min(op.getType().getRun(), 4 / bytesOf(to.isF32() ? from : to));
  const Registers input = l.registers(op.getInput());
  Registers result;
  if (to.isF32()) {
    for (const Val &word : input)
      llvm::append_range(result, unpack(l, word, from, perWord));
  } else if (op.getType().getColumns() != op.getInput().getType().getColumns()) {
    for (const Val &word : input) {
      const Val upper = word >> 4;
      for (int byte = 0; byte < 4; ++byte)
        result.push_back(
            widenNibbles(l, permuteBytes(l, word, upper, 0x400 + 0x101 * byte), 0, to));
    }
  } else if (!from.isF32()) {
    for (const Val &word : input)
      llvm::append_range(result, widenBytes(l, word, from, to));
  } else {
    for (size_t first = 0; first < input.size(); first += perWord)
      result.push_back(pack(l, ArrayRef(input).slice(first, perWord), to));
  }
  l.bind(op, result);
}

} // namespace

bool lowerRegisterOp(Lowering &l, Operation &op) {
  return dispatch<SplatOp, SpreadOp, ElementOp, IotaOp, MapOp, ReduceOp, SumRowsOp, SumDiagonalsOp,
                  UnzipOp, ZipOp, ColumnsOp, JoinOp, RegroupOp, AnyOp, HoldsFiniteOp, UnpackBitsOp,
                  ConvertOp>(op, [&](auto typed) { lower(l, typed); });
}

} // namespace treadle::lowering
