#include "dialect/tile/Tile.h"

using namespace mlir;

namespace treadle::tile {
namespace {

LogicalResult require(Operation *op, bool holds, const char *message) {
  return holds ? success() : op->emitOpError(message);
}

LogicalResult verifyPlacement(Operation *op, int64_t offset, int64_t bytes, int alignment) {
  auto kernel = op->getParentOfType<KernelOp>();
  if (offset % alignment != 0)
    return op->emitOpError("needs an offset that is a multiple of ") << alignment;
  return require(op, kernel && offset + bytes <= kernel.getSharedBytes(),
                 "must lie within its kernel's shared memory");
}

/// Registers may be wider than the shared tile, up to the end of its last panel.
LogicalResult verifyTransfer(Operation *op, RegsType regs, SharedType shared) {
  return require(op,
                 regs.getElement() == shared.getElement() && regs.getRows() == shared.getRows() &&
                     regs.getColumns() >= shared.getColumns() &&
                     regs.getColumns() * bytesOf(regs.getElement()) <=
                         shared.panels() * panelWidthBytes,
                 "needs tiles of the same element type and shape");
}

LogicalResult verifyWindows(Operation *op, RegsType regs, SharedType shared, RegsType starts) {
  return require(op,
                 regs.getElement() == shared.getElement() && bytesOf(regs.getElement()) == 4 &&
                     starts ==
                         regs.withColumns(1, 1).withElement(IntegerType::get(op->getContext(), 32)),
                 "needs tiles of one 32-bit type, and an i32 for each row");
}

LogicalResult verifyZip(Operation *op, RegsType whole, RegsType even, RegsType odd) {
  return require(op,
                 !isPacked(whole.getElement()) && whole.getRun() > 1 && even == odd &&
                     even == whole.withColumns(whole.getColumns() / 2, whole.getRun() / 2),
                 "needs two unpacked tiles with half the columns and half the run of the third");
}

LogicalResult verifyRows(Operation *op, RegsType tile, RegsType addresses, RegsType valid,
                         bool strided, int width) {
  const RegsType column = tile.withColumns(1, 1);
  if (addresses != column.withElement(IntegerType::get(op->getContext(), 64)) ||
      valid != column.withElement(IntegerType::get(op->getContext(), 1)))
    return op->emitOpError("needs one i64 address and one i1 for each row");
  const int bytes = bytesOf(tile.getElement());
  const int chunk = strided ? bytes : std::min(16, tile.getRun() * bytes);
  return require(op, width <= tile.getColumns() && width * bytes % chunk == 0,
                 "needs a width of whole pieces within the tile");
}

LogicalResult verifyAccumulator(Operation *op, RegsType tile) {
  return require(op,
                 tile.isFragment() && tile.getRun() == 2 && tile.getElement().isF32() &&
                     tile.getRows() == 16,
                 "needs 16 rows of f32 in the fragment layout");
}

/// `warps` is the number of warps that share the rows of a shared `a`.
template <typename Op>
LogicalResult verifyProduct(Op op, RegsType result, int warps, bool nibbles = false) {
  const SharedType b = op.getB().getType();
  const auto aRegs = dyn_cast<RegsType>(op.getA().getType());
  const auto aShared = dyn_cast<SharedType>(op.getA().getType());
  const Type element = aRegs ? aRegs.getElement() : aShared.getElement();
  const bool narrow = warps == 1 && bytesOf(b.getElement()) == 1;
  if (!(element.isF16() || element.isBF16()) || !result.getElement().isF32() ||
      (b.getElement() != element && !narrow))
    return op.emitOpError("multiplies f16 or bf16 into f32");

  if (nibbles && !b.getElement().isInteger(8))
    return op.emitOpError("needs its nibbles in i8");

  const bool transposed = op.getTransposeB();
  const int bColumns = b.getColumns() * (nibbles ? 2 : 1);
  const int depth = transposed ? bColumns : b.getRows();
  if (op.getTransposeA() && (aRegs || narrow))
    return op.emitOpError("cannot transpose this `a`");
  auto [rows, aDepth] = aRegs ? std::pair{aRegs.getRows() * warps, aRegs.getColumns()}
                              : std::pair{aShared.getRows(), aShared.getColumns()};
  if (op.getTransposeA())
    std::swap(rows, aDepth);
  if (rows != result.getRows() * warps || result.getRows() % 16 != 0 ||
      (warps > 1 && result.getRows() != 16) || depth % 16 != 0 || result.getColumns() % 16 != 0 ||
      depth != aDepth || result.getColumns() != (transposed ? b.getRows() : bColumns) ||
      (op.getAddend() && op.getAddend().getType() != result))
    return op.emitOpError("needs matching shapes in multiples of 16");

  const auto isFragment = [&](RegsType tile, bool wide) {
    return tile.isFragment() && tile.getRun() == (!wide ? 2 : nibbles ? 8 : 4);
  };
  return require(op,
                 isFragment(result, narrow && !transposed) &&
                     (!aRegs || isFragment(aRegs, narrow && transposed)),
                 "needs its registers in the fragment layout");
}

LogicalResult verifyProductOfBytes(MmaAsyncOp op) {
  const SharedType b = op.getB().getType();
  const RegsType result = op.getType().getTile();
  const auto aRegs = dyn_cast<RegsType>(op.getA().getType());
  const auto aShared = dyn_cast<SharedType>(op.getA().getType());
  const Type element = aRegs ? aRegs.getElement() : aShared.getElement();
  const bool isInteger = b.getElement().isInteger();
  if (element.getIntOrFloatBitWidth() != 8 || element.isInteger() != isInteger ||
      !(isInteger ? result.getElement().isInteger(32) : result.getElement().isF32()))
    return op.emitOpError("multiplies i8 into i32, or 8-bit floats into f32");
  const int depth = b.getColumns();
  const bool aFits = aRegs ? aRegs.isFragment() && aRegs.getRun() == 4 && aRegs.getRows() == 16 &&
                                 aRegs.getColumns() == depth
                           : aShared.getRows() == 64 && aShared.getColumns() == depth;
  return require(op,
                 op.getTransposeB() && !op.getTransposeA() && depth % 32 == 0 && aFits &&
                     result.isFragment() && result.getRun() == 2 && result.getRows() == 16 &&
                     result.getColumns() == b.getRows() && b.getRows() % 16 == 0 &&
                     (!op.getAddend() || op.getAddend().getType() == result),
                 "needs 8-bit operands whose columns are the shared axis, a multiple of 32");
}

} // namespace

LogicalResult KernelOp::verify() {
  return require(*this, getThreads() > 0 && getThreads() <= 1024 && getThreads() % warpSize == 0,
                 "needs whole warps, and at most 1024 threads");
}

LogicalResult TensorMapOp::verify() {
  const size_t rank = getExtents().size();
  if (rank < 2 || rank > 5 || getStrides().size() != rank - 1 || getBox().size() != rank)
    return emitOpError("needs 2 to 5 extents and box sizes, and one stride fewer");
  return require(*this,
                 getBox().front() * getElementBytes() == panelWidthBytes &&
                     llvm::all_of(getBox(), [](int size) { return size >= 1 && size <= 256; }),
                 "needs a box one panel wide, with sides of at most 256");
}

LogicalResult SetRegistersOp::verify() {
  return require(*this, getCount() >= 24 && getCount() <= 256 && getCount() % 8 == 0,
                 "needs a multiple of 8 from 24 to 256");
}

LogicalResult SplatOp::verify() {
  return require(*this, getValue().getType() == getType().getElement(),
                 "needs a scalar of the tile's element type");
}

LogicalResult IotaOp::verify() {
  const RegsType type = getType();
  return require(*this,
                 type.getElement().isInteger(32) && (type.getRows() == 1 || type.getColumns() == 1),
                 "gives one row or one column of i32");
}

LogicalResult MapOp::verify() {
  if (broadcast(getInputs().getTypes(), getType().getElement()) != getType())
    return emitOpError("needs inputs that broadcast to its result, in one layout");
  SmallVector<Type> elements;
  for (const Type type : getInputs().getTypes())
    elements.push_back(cast<RegsType>(type).getElement());
  if (llvm::any_of(elements, isPacked))
    return emitOpError("cannot take a packed tile; convert it to f32 first");
  auto yield = getBody()->empty() ? YieldOp() : dyn_cast<YieldOp>(getBody()->back());
  if (!yield || !llvm::equal(getBody()->getArgumentTypes(), elements) ||
      yield.getValue().getType() != getType().getElement())
    return emitOpError("needs a body from its inputs' elements to its result's");
  const auto isScalar = [](Operation &op) {
    const auto isNumber = [](Type type) { return type.isIntOrFloat(); };
    return op.getNumRegions() == 0 && isPure(&op) && llvm::all_of(op.getOperandTypes(), isNumber) &&
           llvm::all_of(op.getResultTypes(), isNumber);
  };
  return require(*this, llvm::all_of(*getBody(), isScalar), "may hold only pure scalar ops");
}

LogicalResult ReduceOp::verify() {
  const RegsType input = getInput().getType();
  const bool isMaxOfProduct = getKind() == Reduction::Max && getInput().getDefiningOp<MmaWaitOp>();
  return require(*this,
                 (input.getElement().isF32() || isMaxOfProduct) && input.getColumns() > 1 &&
                     (getType() == input.withColumns(1, 1) ||
                      getType() == input.withColumns(input.getLanes(), 1)),
                 "takes rows of f32 to one column, or to one for each lane");
}

LogicalResult SumRowsOp::verify() {
  const RegsType input = getInput().getType();
  return require(*this,
                 input.getElement().isF32() && input.getThreads() == warpSize &&
                     input.getRows() > 1 && getType() == input.withRows(1),
                 "takes a warp's rows of f32 to one row");
}

LogicalResult SumDiagonalsOp::verify() {
  const RegsType input = getInput().getType(), row = getType();
  if (!row.getElement().isF32() || row.getRows() != 1 || row.getLanes() != warpSize ||
      row.getRun() != 1 || row.getColumns() < input.getColumns() + 15)
    return emitOpError("gives a row of f32 with a lane's column for each diagonal");
  return verifyAccumulator(*this, input);
}

LogicalResult UnzipOp::verify() {
  return verifyZip(*this, getInput().getType(), getEven().getType(), getOdd().getType());
}

LogicalResult ZipOp::verify() {
  return verifyZip(*this, getType(), getEven().getType(), getOdd().getType());
}

LogicalResult ColumnsOp::verify() {
  const RegsType input = getInput().getType(), result = getType();
  const auto first = static_cast<int>(getFirst());
  return require(*this,
                 result == input.withColumns(result.getColumns(), input.getRun()) &&
                     first % input.columnStep() == 0 &&
                     first + result.getColumns() <= input.getColumns(),
                 "takes whole steps of its input's layout");
}

LogicalResult JoinOp::verify() {
  int columns = 0;
  for (const Type type : getInputs().getTypes()) {
    const int own = mlir::cast<RegsType>(type).getColumns();
    if (own == 1 || type != getType().withColumns(own, getType().getRun()))
      return emitOpError("needs tiles of its result's rows and layout");
    columns += own;
  }
  return require(*this, columns == getType().getColumns(), "needs as many columns as its result");
}

LogicalResult RegroupOp::verify() {
  const RegsType input = getInput().getType();
  return require(*this,
                 input.isFragment() && input.getRun() == 2 && !isPacked(input.getElement()) &&
                     getType().getRun() == 4 &&
                     getType().withColumns(getType().getColumns(), 2) == input,
                 "takes a fragment that is not packed from a run of 2 to one of 4");
}

LogicalResult AnyOp::verify() {
  const RegsType input = getInput().getType();
  return require(*this, input.getElement().isInteger(1) && input.getThreads() == warpSize,
                 "needs one warp's tile of i1");
}

LogicalResult HoldsFiniteOp::verify() {
  const RegsType input = getInput().getType();
  return require(*this, isa<Float16Type, BFloat16Type>(input.getElement()) && input.getRun() > 1,
                 "needs pairs of f16 or bf16");
}

LogicalResult UnpackBitsOp::verify() {
  const RegsType input = getInput().getType();
  const RegsType result = getType();
  return require(*this,
                 result.getElement().isInteger(1) && result.columnStep() <= 32 &&
                     input.getColumns() > 1 && result.getColumns() <= 32 * input.getColumns() &&
                     input == result.withColumns(input.getColumns(), 1)
                                  .withElement(IntegerType::get(getContext(), 32)),
                 "takes rows of i32 with a run of 1 to as many rows of their bits");
}

LogicalResult SpreadOp::verify() {
  const RegsType input = getInput().getType();
  const RegsType result = getType();
  return require(*this,
                 input.getThreads() == warpSize && input.getLanes() == warpSize &&
                     input.getRun() == 1 && input.getRows() == 1 && result.getRows() == 1 &&
                     result.getThreads() == warpSize && result.columnStep() <= warpSize &&
                     result.getColumns() <= input.getColumns() &&
                     result.getElement() == input.getElement() && !isPacked(input.getElement()),
                 "takes a row with a column for each lane to another row of that warp");
}

LogicalResult ElementOp::verify() {
  const RegsType input = getInput().getType();
  return require(*this,
                 input.rowsPerThread() * input.columnsPerThread() == 1 &&
                     input.getElement() == getType(),
                 "needs a tile with one element in each thread");
}

LogicalResult ConvertOp::verify() {
  const Type from = getInput().getType().getElement();
  const Type to = getType().getElement();
  if (const RegsType bytes = getInput().getType();
      from.isInteger(8) && widensDirectly(bytes, to) &&
      getType() == bytes.withElement(to).withColumns(2 * bytes.getColumns(), 2 * bytes.getRun()))
    return success();
  return require(*this,
                 getType().withElement(from) == getInput().getType() &&
                     ((from.isF32() && isPacked(to)) || (isPacked(from) && to.isF32()) ||
                      widensDirectly(getInput().getType(), to)),
                 "converts between f32 and a narrower type, or from 8 to 16 bits, in one layout");
}

LogicalResult MmaOp::verify() { return verifyProduct(*this, getType(), 1, getNibbles()); }

LogicalResult MmaAsyncOp::verify() {
  if (!getResult().hasOneUse() || !isa<MmaWaitOp>(*getResult().user_begin()) ||
      getResult().user_begin()->getBlock() != (*this)->getBlock())
    return emitOpError("must be used once, by a tile.mma_wait in the same block");
  if (bytesOf(getB().getType().getElement()) == 1)
    return verifyProductOfBytes(*this);
  return verifyProduct(*this, getType().getTile(), warpgroupSize / warpSize);
}

LogicalResult MmaWaitOp::verify() {
  return require(*this,
                 getPending().getDefiningOp<MmaAsyncOp>() &&
                     getPending().getType().getTile() == getType(),
                 "gives the tile of a tile.mma_async");
}

LogicalResult AllocOp::verify() {
  return verifyPlacement(*this, getOffset(), int64_t{getSlots()} * getType().bytes(), 1024);
}

LogicalResult ViewOp::verify() {
  const SharedType source = getSource().getType();
  const SharedType view = getType();
  return require(*this,
                 view.getElement() == source.getElement() && view.getRows() <= source.getRows() &&
                     view.panels() <= source.panels() &&
                     view.getPanelRows() == source.getPanelRows(),
                 "must be a part of its source");
}

LogicalResult LoadOp::verify() { return verifyTransfer(*this, getType(), getSource().getType()); }

LogicalResult StoreOp::verify() {
  const RegsType type = getValue().getType();
  if (getValid() &&
      getValid().getType() != type.withColumns(1, 1).withElement(IntegerType::get(getContext(), 1)))
    return emitOpError("needs one i1 for each row");
  return verifyTransfer(*this, type, getTarget().getType());
}

LogicalResult TransposeBytesOp::verify() {
  const SharedType source = getSource().getType(), target = getTarget().getType();
  const auto parts = static_cast<int>(getParts());
  return require(*this,
                 source.getElement().getIntOrFloatBitWidth() == 8 &&
                     target.getElement() == source.getElement() &&
                     target.getRows() == source.getColumns() && target.getRows() % 16 == 0 &&
                     target.getColumns() == source.getRows() && llvm::isPowerOf2_32(parts) &&
                     parts <= 4 && source.getRows() % (32 * parts) == 0,
                 "transposes 8-bit tiles, 32 rows by 16 columns at a time for each part");
}

LogicalResult LoadWindowsOp::verify() {
  return verifyWindows(*this, getType(), getSource().getType(), getStarts().getType());
}

LogicalResult StoreWindowsOp::verify() {
  return verifyWindows(*this, getValue().getType(), getTarget().getType(), getStarts().getType());
}

LogicalResult ReadOp::verify() {
  const Type stored = getStored();
  return require(*this,
                 stored.isIntOrFloat() &&
                     (getType() == stored || (bytesOf(stored) < 4 && getType().isF32()) ||
                      (stored.isInteger() && bytesOf(stored) < 4 && getType().isInteger(32))),
                 "gives the stored type, or widens a narrow one to 32 bits");
}

LogicalResult GatherOp::verify() {
  return verifyRows(*this, getType(), getAddresses().getType(), getValid().getType(),
                    static_cast<bool>(getStep()), static_cast<int>(getWidth()));
}

LogicalResult ScatterOp::verify() {
  return verifyRows(*this, getValue().getType(), getAddresses().getType(), getValid().getType(),
                    static_cast<bool>(getStep()), static_cast<int>(getWidth()));
}

LogicalResult AddOp::verify() {
  const RegsType type = getValue().getType();
  const Type i64 = IntegerType::get(getContext(), 64);
  return require(*this,
                 (type.getElement().isF32() || type.getElement() == i64) &&
                     getAddresses().getType() == type.withElement(i64) &&
                     getValid().getType() == type.withElement(IntegerType::get(getContext(), 1)),
                 "needs an i64 address and an i1 for each f32 or i64");
}

LogicalResult AddFragmentOp::verify() { return verifyAccumulator(*this, getValue().getType()); }

LogicalResult ReadFragmentOp::verify() { return verifyAccumulator(*this, getType()); }

LogicalResult CopyRowsOp::verify() {
  const SharedType target = getTarget().getType();
  const RegsType addresses = getAddresses().getType();
  const bool isHalf = target.getColumns() * bytesOf(target.getElement()) == panelWidthBytes / 2;
  const int lanes = isHalf && addresses.getLanes() == 4 ? 4 : 8;
  if (addresses.getLanes() != lanes || addresses.getRows() != target.getRows())
    return emitOpError("needs 8 lanes for each row of its target");
  const int run = 16 / bytesOf(target.getElement());
  return verifyRows(
      *this,
      addresses.withColumns(target.panels() * lanes * run, run).withElement(target.getElement()),
      addresses, getValid().getType(), false, static_cast<int>(getWidth()));
}

LogicalResult CopyWordsOp::verify() {
  const SharedType target = getTarget().getType();
  const auto row = RegsType::get(getContext(), IntegerType::get(getContext(), 64), 1,
                                 target.panels() * warpSize, warpSize, warpSize, 1);
  return require(
      *this,
      target.getRows() == 1 && bytesOf(target.getElement()) == 4 &&
          getAddresses().getType() == row &&
          getValid().getType() == row.withElement(IntegerType::get(getContext(), 1)),
      "fills a row of 32-bit elements, with an i64 address and an i1 in a lane for each");
}

LogicalResult CopyBoxOp::verify() {
  auto map = getMap().getDefiningOp<TensorMapOp>();
  int rows = 1;
  if (map)
    for (const int size : map.getBox().drop_front())
      rows *= size;
  const size_t given = getCoordinates().size();
  return require(*this,
                 map && (map.getBox().size() == given + 1 || map.getBox().size() == given) &&
                     rows == getTarget().getType().getRows(),
                 "needs a coordinate for each outer axis, and a target as high as the box");
}

LogicalResult RingOp::verify() {
  if (getType().getSlots() < 1 || getType().getWords() < 0 || getReaders() < 1)
    return emitOpError("needs a slot and a reader");
  auto kernel = (*this)->getParentOfType<KernelOp>();
  const int blocks = getType().getBlocks();
  if (blocks != 1 && (!kernel || std::cmp_not_equal(blocks, kernel.getClusterSize())))
    return emitOpError("spans one block, or the kernel's whole cluster");
  return verifyPlacement(*this, getOffset(), getType().bytes(), 16);
}

LogicalResult CommitOp::verify() {
  return require(*this, std::ssize(getMessage()) == getRing().getType().getWords(),
                 "needs as many message words as its ring has");
}

LogicalResult WaitOp::verify() {
  return require(*this, std::ssize(getMessage()) == getRing().getType().getWords(),
                 "gives as many message words as its ring has");
}

LogicalResult BarrierOp::verify() {
  return require(*this, getThreads() > 0 && getThreads() % warpSize == 0, "needs whole warps");
}

} // namespace treadle::tile
