#include "templates/transform/WarpRows.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace treadle::templates {
namespace {

/// Loads are issued before all else until they fill this many registers of a thread.
constexpr int mostRegistersInFlight = 64;

class WarpRows {
public:
  WarpRows(const TokenScope &scope, const SharedAngles &angles, const RowLayout &rows,
           Val firstHead)
      : b_(scope.b), scope_(scope), angles_(angles), rows_(rows),
        head_(b_.rowIndices(firstHead, rows.headsPerWarp, rows.column())),
        exists_(rows.heads % rows.headsPerWarp == 0 ? b_.boolean(true) : head_ < rows.heads) {}

  void emit(const Sums &sums) {
    const llvm::SmallVector<mlir::Operation *> ops = neededOps();
    startLoads(ops);
    const bool sharesAngles = llvm::any_of(ops, [&](mlir::Operation *op) { return isShared(op); });
    if (!angles_.empty() && !sharesAngles)
      b_.barrier(0, b_.threads(), /*arriveOnly=*/true);
    // Table reads, and all that needs no angle, run while the loads and the angles are under way.
    evaluateAllBut(ops, [&](mlir::Operation *op) { return isGathered(op) || isShared(op); });
    evaluateAllBut(ops, [&](mlir::Operation *op) { return isShared(op); });
    if (sharesAngles)
      b_.syncBlock();
    evaluateAllBut(ops, [](mlir::Operation *) { return false; });
    if (auto store = llvm::dyn_cast<attn::StoreOp>(rows_.assignment))
      storeResult(store);
    else
      accumulate(llvm::cast<attn::AccumulateOp>(rows_.assignment), sums);
  }

private:
  /// One tile for each segment if the value varies by channel; otherwise one column or scalar.
  using Tiles = llvm::SmallVector<Val, 4>;

  bool isShared(mlir::Operation *op) const {
    auto rotate = llvm::dyn_cast<attn::RotateOp>(op);
    return rotate && angles_.holds(rotate);
  }

  /// Whether it loads from a tensor that a transform could also write.
  bool isGathered(mlir::Operation *op) const {
    auto load = llvm::dyn_cast<attn::LoadOp>(op);
    if (!load)
      return false;
    const attn::ParameterAttr tensor = scope_.tensor(load.getTensor());
    return !tensor.getShape().empty() &&
           (attn::isHeadElement(tensor.getElement()) || tensor.getElement().isF32());
  }

  mlir::OperandRange neededOperands(mlir::Operation *op) const {
    return isShared(op) ? op->getOperands().take_front(1) : op->getOperands();
  }

  llvm::SmallVector<mlir::Operation *> neededOps() const {
    llvm::DenseSet<mlir::Value> needed(llvm::from_range, rows_.assignment->getOperands());
    llvm::SmallVector<mlir::Operation *> ops = attn::sliceOf(rows_.assignment->getOperands());
    for (mlir::Operation *op : llvm::reverse(ops))
      if (needed.contains(op->getResult(0)))
        needed.insert_range(neededOperands(op));
    llvm::erase_if(ops, [&](mlir::Operation *op) { return !needed.contains(op->getResult(0)); });
    return ops;
  }

  /// The tiles that a tensor of rows, or of one value per head, is moved in.
  std::vector<Segment> segmentsOf(attn::ParameterAttr tensor) const {
    return tensor.getShape().size() == 2 ? rows_.segments : oneColumn();
  }
  std::vector<Segment> oneColumn() const {
    return {{.width = 1, .columns = 1, .layout = rows_.column()}};
  }

  /// `leading` are the indices before the head's.
  GlobalRows locate(attn::ParameterAttr tensor, llvm::ArrayRef<Val> leading, Val valid,
                    const Segment &segment) const {
    const TensorArgument argument(tensor.getName().strref());
    const auto stride = [&](size_t axis) { return b_.param64(argument.stride(axis)); };
    Val address = b_.param64(argument.address());
    for (const auto [axis, index] : llvm::enumerate(leading))
      address = address + index * stride(axis);
    std::optional<Val> step;
    if (!rows_.aligned && tensor.getShape().size() == 2)
      step = stride(leading.size() + 1);
    address = address + step.value_or(tile::bytesOf(tensor.getElement())) * b_.i64(segment.first);
    return {address + head_ * stride(leading.size()), valid && exists_, segment.width, step};
  }

  tile::RegsType typeOf(const Segment &segment, mlir::Type element) const {
    return b_.regs(element, rows_.headsPerWarp, segment.columns, segment.layout);
  }

  /// Starts the load unless it has been started, and gives its tiles as they are stored.
  const Tiles &gather(attn::LoadOp load) {
    Tiles &tiles = loaded_[load];
    const attn::ParameterAttr tensor = scope_.tensor(load.getTensor());
    if (tiles.empty())
      for (const Segment &segment : segmentsOf(tensor))
        tiles.push_back(b_.gather(locate(tensor, scope_.indices(), b_.boolean(true), segment),
                                  typeOf(segment, tensor.getElement())));
    return tiles;
  }

  void startLoads(llvm::ArrayRef<mlir::Operation *> ops) {
    int registers = 0;
    for (mlir::Operation *op : ops)
      if (isGathered(op) && registers < mostRegistersInFlight)
        for (const Val &loaded : gather(llvm::cast<attn::LoadOp>(op))) {
          const tile::RegsType type = loaded.regs();
          registers += type.rowsPerThread() * type.piecesPerRow() *
                       ceilDiv(type.getRun() * tile::bytesOf(type.getElement()), 4);
        }
  }

  /// Evaluates what it can without the ops that must wait. Values of pairs are left to `rotate`.
  void evaluateAllBut(llvm::ArrayRef<mlir::Operation *> ops,
                      llvm::function_ref<bool(mlir::Operation *)> mustWait) {
    llvm::DenseSet<mlir::Value> waiting;
    for (mlir::Operation *op : ops) {
      const mlir::Value result = op->getResult(0);
      if (mustWait(op) ||
          llvm::any_of(neededOperands(op), [&](auto v) { return waiting.contains(v); }))
        waiting.insert(result);
      else if (!values_.contains(result) && !scope_.varies(result, attn::ByPair))
        values_.try_emplace(result, evaluate(op));
    }
  }

  Val at(mlir::Value value, size_t segment = 0) const {
    const Tiles &tiles = values_.at(value);
    return tiles[tiles.size() == 1 ? 0 : segment];
  }

  Val filled(mlir::Value value, size_t segment) const {
    return b_.broadcast(at(value, segment), typeOf(rows_.segments[segment], b_.f32Type()));
  }

  Val channels(const Segment &segment) const {
    return b_.columnIndices(segment.first, segment.columns, segment.layout);
  }

  Tiles evaluate(mlir::Operation *op) {
    const mlir::Value result = op->getResult(0);
    if (isGathered(op))
      return llvm::map_to_vector<4>(gather(llvm::cast<attn::LoadOp>(op)), [&](Val stored) {
        return cast(b_.convert(stored, b_.f32Type()), result.getType());
      });
    if (auto rotation = llvm::dyn_cast<attn::RotateOp>(op))
      return rotate(rotation);
    if (auto reduction = llvm::dyn_cast<attn::ReduceOp>(op))
      return {reduce(reduction)};
    if (llvm::isa<mlir::arith::DivFOp>(op) && result.getType().isF32() &&
        scope_.varies(result, attn::ByChannel) &&
        !scope_.varies(op->getOperand(1), attn::ByChannel))
      return divideRow(op);
    const auto inSegment = [&](size_t segment, Val channel) {
      const auto operands =
          llvm::map_to_vector(op->getOperands(), [&](auto v) { return at(v, segment); });
      return scope_.evaluate(op, operands, head_, channel);
    };
    if (!scope_.varies(result, attn::ByChannel))
      return {inSegment(0, {})};
    Tiles tiles;
    for (const auto [index, segment] : llvm::enumerate(rows_.segments))
      tiles.push_back(inSegment(index, llvm::isa<attn::CoordOp>(op) ? channels(segment) : Val()));
    return tiles;
  }

  /// One reciprocal serves the row. The correction makes an exact quotient exact, as rounding
  /// needs.
  Tiles divideRow(mlir::Operation *op) const {
    const Val divisor = at(op->getOperand(1));
    const Val reciprocal = b_.copy(*op, {b_.f32(1), divisor});
    return llvm::map_to_vector<4>(values_.at(op->getOperand(0)), [&](Val row) {
      return b_.map([&] {
        const Val estimate = row * reciprocal;
        const Val corrected = fma(fma(-estimate, divisor, row), reciprocal, estimate);
        return select(abs(corrected) < std::numeric_limits<double>::infinity(), corrected,
                      estimate);
      });
    });
  }

  Tiles rotate(attn::RotateOp op) {
    Tiles tiles;
    for (size_t segment = 0; segment < rows_.segments.size(); ++segment)
      tiles.push_back(at(op.getRow(), segment));
    const size_t first = rows_.segmentAt(op.getPairing().getOffset());
    const bool interleaved = rows_.segments[first].interleaved;
    const auto [a, c] =
        interleaved ? b_.unzip(filled(op.getRow(), first))
                    : std::array{filled(op.getRow(), first), filled(op.getRow(), first + 1)};

    const int pairs = a.regs().getColumns();
    const Layout layout{tile::warpSize, rows_.lanes, a.regs().getRun()};
    const auto [cos, sin] = isShared(op)
                                ? angles_.load(op, pairs, layout)
                                : scope_.angles(op, pairs, layout, [&](auto v) { return at(v); });
    const Val turnedA = b_.map([&] { return fma(a, cos, -(c * sin)); });
    const Val turnedC = b_.map([&] { return fma(c, cos, a * sin); });
    if (interleaved) {
      tiles[first] = b_.zip(turnedA, turnedC);
    } else {
      tiles[first] = turnedA;
      tiles[first + 1] = turnedC;
    }
    return tiles;
  }

  Val reduce(attn::ReduceOp op) {
    const bool sum = op.getKind() == attn::Reduction::Sum;
    const tile::Reduction kind = sum ? tile::Reduction::Sum : tile::Reduction::Max;
    Val total;
    for (const auto [index, segment] : llvm::enumerate(rows_.segments)) {
      Val row = filled(op.getRow(), index);
      if (segment.columns != segment.width) // `max` ignores NaN.
        row = select(channels(segment) < segment.first + segment.width, row,
                     sum ? 0.0 : std::nan(""));
      const Val part = b_.reduceInThread(kind, row);
      if (index == 0)
        total = part;
      else
        total = sum ? total + part : max(total, part);
    }
    return b_.reduce(kind, total);
  }

  void storeResult(attn::StoreOp store) {
    const attn::ParameterAttr target = scope_.tensor(store.getTensor());
    llvm::SmallVector<Val, 3> leading =
        store.getSlot().empty() ? scope_.indices() : llvm::SmallVector<Val, 3>();
    Val valid = b_.boolean(true);
    for (const auto [axis, index] : llvm::enumerate(store.getSlot())) {
      leading.push_back(at(index));
      valid = valid &&
              inRange(at(index), b_.param32(TensorArgument(target.getName().strref()).shape(axis)));
    }
    const std::vector<Segment> segments = segmentsOf(target);
    for (const auto [index, segment] : llvm::enumerate(segments)) {
      const Val value =
          b_.broadcast(at(store.getValue(), index), typeOf(segment, store.getValue().getType()));
      if (rows_.storesNibbles)
        b_.scatter(packNibbles(value),
                   locate(target, leading, valid, {segment.first / 2, segment.width / 2}));
      else
        b_.scatter(b_.convert(value, target.getElement()), locate(target, leading, valid, segment));
    }
  }

  /// To bytes, with half the columns.
  Val packNibbles(Val row) const {
    const auto rounded = [&](Val value) {
      // The last bit of this sum is worth 1.
      const Val bits = bitcast(clamp(value, -8.0, 7.0) + 0x1.8p23, b_.i32Type());
      return select(value == value, bits - 0x4b400000, 0); // NOLINT(misc-redundant-expression)
    };
    const std::array<Val, 2> halves = b_.unzip(row);
    return b_.convert(
        b_.map([&] { return toF32((rounded(halves[0]) & 15) + rounded(halves[1]) * 16); }),
        b_.ir().getI8Type());
  }

  void accumulate(attn::AccumulateOp op, const Sums &sums) {
    const bool isByChannel = llvm::any_of(
        op.getIndices(), [&](mlir::Value index) { return scope_.varies(index, attn::ByChannel); });
    const std::vector<Segment> segments = isByChannel ? rows_.segments : oneColumn();
    for (size_t index = 0; index < segments.size(); ++index) {
      const Segment &segment = segments[index];
      const Val valid =
          isByChannel ? exists_ && channels(segment) < segment.first + segment.width : exists_;
      sums.add(
          b_, op.getTensor().str(),
          llvm::map_to_vector(op.getIndices(), [&](mlir::Value value) { return at(value, index); }),
          b_.broadcast(select(valid, at(op.getValue(), index), 0), typeOf(segment, b_.f32Type())));
    }
  }

  KernelBuilder &b_;
  const TokenScope &scope_;
  const SharedAngles &angles_;
  const RowLayout &rows_;
  Val head_;
  Val exists_;
  llvm::DenseMap<mlir::Value, Tiles> loaded_;
  llvm::DenseMap<mlir::Value, Tiles> values_;
};

} // namespace

void emitWarpRows(const TokenScope &scope, const SharedAngles &angles, const Sums &sums,
                  const RowLayout &rows, Val firstHead) {
  WarpRows(scope, angles, rows, firstHead).emit(sums);
}

} // namespace treadle::templates
