#include "compiler/lowering/Access.h"

#include <fmt/format.h>

using namespace mlir;
using namespace treadle::tile;

namespace treadle::lowering {
namespace {

size_t registersIn(int bytes, Type registerType) {
  return std::max(1, bytes / bytesOf(registerType));
}

std::string vectorType(int bytes, size_t count) {
  if (count == 1)
    return fmt::format("{}{}", bytes < 4 ? 'u' : 'b', 8 * bytes);
  return fmt::format("v{}.b{}", count, 8 * bytes / count);
}

std::string vectorOperand(size_t count) { return count == 1 ? "$0" : operandList(0, count); }

} // namespace

SharedAddress sharedAddress(Lowering &l, Value tile) {
  if (auto alloc = tile.getDefiningOp<AllocOp>())
    return {alloc.getShift() ? l.sharedBase() + l.scalar(alloc.getShift()) : l.sharedBase(),
            static_cast<int>(alloc.getOffset())};
  auto view = tile.getDefiningOp<ViewOp>();
  if (!view)
    return {l.scalar(tile)};
  const SharedType source = view.getSource().getType();
  const int size = bytesOf(source.getElement());
  const Val column = l.scalar(view.getColumn()), panel = column / (panelWidthBytes / size);
  const bool mayStartInside = llvm::is_contained({16, 32, 64}, view.getType().getColumns() * size);
  SharedAddress address = sharedAddress(l, view.getSource());
  for (const Val &term :
       {l.scalar(view.getSlot()) * source.bytes(), l.scalar(view.getRow()) * panelWidthBytes,
        panel * source.panelBytes(), mayStartInside ? column * size % panelWidthBytes : l.i32(0)}) {
    if (const std::optional<int64_t> bytes = term.constant())
      address.fixed += static_cast<int>(*bytes);
    else
      address.varying = address.varying + term;
  }
  return address;
}

SwizzledAddresses::SwizzledAddresses(Lowering &l, Value tile, Val row, Val byte)
    : panelBytes_(mlir::cast<SharedType>(tile.getType()).panelBytes()) {
  constexpr int period = 8 * panelWidthBytes;
  const SharedAddress start = sharedAddress(l, tile);
  beyond_ = start.fixed / period * period;
  unswizzled_ =
      start.varying + start.fixed % period +
      (row * panelWidthBytes + byte / panelWidthBytes * panelBytes_ + byte % panelWidthBytes);
}

Val SwizzledAddresses::at(int row, int byte) const {
  const Val address = unswizzled_ + row % 8 * panelWidthBytes;
  // Nothing but a constant may be added after the swizzle. For sm_90, ptxas before 13.4 would keep
  // a uniform term in a register of its own, and then misassemble a cp.async that has a cache hint.
  const Val swizzled = address ^ ((address >> 3) & 0x70) ^ (byte % panelWidthBytes);
  return swizzled +
         (beyond_ + row / 8 * 8 * panelWidthBytes + byte / panelWidthBytes * panelBytes_);
}

SwizzledAddresses matrixAddresses(Lowering &l, Value tile, bool rowsFirst) {
  const Val lane = l.lane();
  // A tile of 16 bytes may end its panel, so it is read twice.
  const auto type = mlir::cast<SharedType>(tile.getType());
  const bool isOnePiece = type.getColumns() * bytesOf(type.getElement()) == 16;
  if (rowsFirst)
    return {l, tile, lane % 16, isOnePiece ? l.i32(0) : lane / 16 * 16};
  return {l, tile, lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16};
}

Registers loadMatrices(Lowering &l, const SwizzledAddresses &addresses, int row, int byte,
                       bool transpose) {
  return l.ptx(fmt::format("ldmatrix.sync.aligned.m8n8.x4{}.shared.b16 {}, [$4];",
                           transpose ? ".trans" : "", operandList(0, 4)),
               SmallVector<Type>(4, l.i32Type()), addresses.at(row, byte));
}

bool isMatrices(RegsType type) {
  return type.isFragment() && bytesOf(type.getElement()) == 2 && type.getRun() == 2 &&
         type.getRows() % 16 == 0 && type.getColumns() % 16 == 0;
}

Registers loadShared(Lowering &l, Value tile, RegsType type) {
  const int elementBytes = bytesOf(type.getElement());
  ThreadTile result(type);
  if (isMatrices(type)) {
    const SwizzledAddresses addresses = matrixAddresses(l, tile, true);
    for (int word = 0; word < ThreadTile::perRow(type); word += 2) {
      for (int row = 0; row < type.rowsPerThread(); row += 2) {
        const Registers words = loadMatrices(l, addresses, 8 * row, 16 * word, false);
        for (int i = 0; i < 4; ++i)
          result.at(row + i % 2, word + i / 2) = words[i];
      }
    }
    return result.registers;
  }
  const SwizzledAddresses addresses(l, tile, l.firstRow(type), l.firstColumn(type) * elementBytes);
  forEachVector(result, [&](int row, int byte, int bytes, MutableArrayRef<Val> values) {
    llvm::copy(loadVector(l, "shared", addresses.at(row * type.rowStep(), byte), l.boolean(true),
                          bytes, ThreadTile::registerType(type)),
               values.begin());
  });
  return result.registers;
}

Registers loadVector(Lowering &l, const char *space, Val address, Val valid, int bytes,
                     Type registerType) {
  const size_t count = registersIn(bytes, registerType);
  const std::string load = fmt::format("ld.{}.{} {}, [${}];", space, vectorType(bytes, count),
                                       vectorOperand(count), count);
  if (valid.constant() == 1)
    return l.ptx(load, SmallVector<Type>(count, registerType), address);
  Registers zeros(count, l.materialize(0, registerType));
  if (valid.constant() == 0)
    return zeros;
  return l.ptxUpdate(fmt::format("@${} {}", count + 1, load), zeros, {address, valid});
}

void storeVector(Lowering &l, const char *space, Val address, Val valid, int bytes,
                 ArrayRef<Val> values) {
  if (valid.constant() == 0)
    return;
  const size_t count = values.size();
  Registers inputs = values;
  inputs.insert(inputs.end(), {address, valid});
  l.ptx(fmt::format("@${} st.{}.{} [${}], {};", count + 1, space, vectorType(bytes, count), count,
                    vectorOperand(count)),
        inputs);
}

void forEachVector(ThreadTile &tile,
                   function_ref<void(int, int, int, MutableArrayRef<Val>)> access) {
  const RegsType type = tile.type;
  const int pieceBytes = type.getRun() * bytesOf(type.getElement());
  const int bytes = std::min(pieceBytes, 16);
  const size_t count = registersIn(bytes, ThreadTile::registerType(type));
  for (int row = 0; row < type.rowsPerThread(); ++row)
    for (int piece = 0; piece < type.piecesPerRow(); ++piece)
      for (int part = 0; part < pieceBytes / bytes; ++part)
        access(row, piece * type.getLanes() * pieceBytes + part * bytes, bytes,
               tile.piece(row, piece).slice(part * count, count));
}

} // namespace treadle::lowering
