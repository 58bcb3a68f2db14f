// The launches that write the copies.
#include "templates/attention/parts/LoadQuery.h"
#include "templates/attention/parts/quantized/QuantizedCopies.h"

namespace treadle::templates {
namespace {

using tile::Reduction;
using tile::warpSize;

constexpr int floatBytes = 4;

/// 0 for a finite number, and NaN for any other.
Val poisonOf(Val x) { return x * 0; }

/// The step that takes this magnitude to the largest value of `element`. It is never 0.
Val stepFor(Val magnitude, mlir::Type element) {
  return max(magnitude * (element.isInteger() ? 1 / 127.0 : 1 / largestWeight), 0x1p-126);
}

struct QuantizedRows {
  Val elements, steps;
};

/// A row that is not finite gets NaN for its step, since i8 has none.
QuantizedRows quantizeRows(KernelBuilder &b, Val rows, mlir::Type element) {
  const Val steps = stepFor(b.reduce(Reduction::Max, abs(rows)), element);
  return {b.convert(rows * (1 / steps), element), steps + b.reduce(Reduction::Sum, poisonOf(rows))};
}

Val loadMean(KernelBuilder &b, const QuantizedCopies &copies, Val request, Val head,
             Layout layout) {
  const int dim = copies.problem.k.dim;
  return b.gather({copies.meanAddress(b, request, head), b.boolean(true), dim},
                  b.regs(b.f32Type(), 1, roundUp(dim, layout.columnStep()), layout));
}

/// Each warp takes 16 rows of a tile through shared memory, which also applies a `query` clause.
void emitQueries(const QuantizedCopies &copies) {
  const AttentionProblem &problem = copies.problem;
  constexpr Layout layout{warpSize, 8, 8};
  constexpr int warpRows = 16, passRows = 4, blocksPerSm = 2;
  const int rows = copies.tiling.rows, columns = roundUp(problem.q.dim, layout.columnStep());
  KernelBuilder b(copies.plan, problem.op.getName().str() + "_quantize_queries",
                  rows / warpRows * warpSize, blocksPerSm,
                  min(PrefillTiles::mostTiles(problem, rows, copies.order), 16 * Formula::sms()));
  const Val buffer = b.alloc(problem.operandType, rows, columns);
  PrefillTiles tiles(b, problem, rows, copies.order);
  const Val first = b.warp() * warpRows;
  const Val count = select(copies.areMade(b), tiles.count(), 0);
  b.forRange(b.blockId(), count, b.blockCount(), tiles.variables(), [&](Val number) {
    const QueryTile tile = tiles.at(number);
    loadQuery(b, problem, tile, {first, first + warpRows, passRows, passRows, layout}, buffer);
    b.copyCommit();
    const Val mean = copies.operands.quantizesKeysAndValues
                         ? loadMean(b, copies, tile.request.index, tile.kvHead(problem), layout)
                         : b.f32(0);
    b.copyWait(0);
    b.syncWarp();
    b.forRange(first, first + warpRows, passRows, {}, [&](Val row) {
      const QueryRows own = tile.rows(problem, b.rowIndices(row, passRows, layout));
      const Val x = b.convert(b.load(b.viewRows(buffer, row, passRows), layout), b.f32Type());
      const auto [elements, steps] = quantizeRows(b, x, copies.operands.q);
      b.scatter(elements, tile.in(b, problem, copies.q, own));
      const Val address = copies.rowStepsAddress(b, tile, own);
      b.scatter(steps, {address, own.valid, 1});
      b.scatter(b.reduce(Reduction::Sum, x * mean), {address + floatBytes, own.valid, 1});
    });
    b.syncWarp();
  });
}

/// A thread block takes one head's block of keys at a time, and writes all its rows: zeros past the
/// request's end.
class KeyQuantizer {
public:
  explicit KeyQuantizer(const QuantizedCopies &copies)
      : copies_(copies), problem_(copies.problem), keys_(copies.tiling.keys),
        warpRows_(std::max(problem_.k.dim, problem_.v.dim) > 128 ? 8 : 16),
        warps_(keys_ / warpRows_), blocksPerSm_(std::max(16 / warps_, 1)),
        b_(copies.plan, problem_.op.getName().str() + "_quantize_keys", warps_ * warpSize,
           blocksPerSm_, blocksPerSm_ * Formula::sms()),
        rows_(b_.alloc(b_.f32Type(), keys_, 1)) {}

  void run() {
    const int heads = problem_.k.heads;
    const Val skipped = b_.param32(problem_.mostDecodeTokens());
    WorkLine line(b_, problem_, [&](const Request &request) {
      return WorkLine::Work{
          select(request.qLen > skipped, ceilDiv(request.kvLen, keys_) * heads, 0),
          {request.kvStart, request.kvLen}};
    });
    const Val count = select(copies_.areMade(b_), line.total(), 0);
    b_.forRange(b_.blockId(), count, b_.blockCount(), line.variables(), [&](Val number) {
      const WorkLine::Place place = line.find(number);
      const Val fromLast = place.remaining - 1;
      quantize({.index = place.request, .kvStart = place.details[0], .kvLen = place.details[1]},
               fromLast / heads, fromLast % heads);
    });
  }

private:
  static constexpr Layout layout{warpSize, 16, 8};

  void quantize(const Request &request, Val block, Val head) {
    const Val row = b_.rowIndices(b_.warp() * warpRows_, warpRows_, layout);
    const Val key = block * keys_ + row, exists = key < request.kvLen;
    const Val page = PageLookup(b_, problem_, request.index, key).outer();
    const auto load = [&](const HeadsTensor &tensor) {
      const Val place = tensor.isPaged() ? key % problem_.pageSize : request.kvStart + key;
      return b_.gather(
          problem_.rows(b_, tensor, page, place, head, exists),
          b_.regs(tensor.element, warpRows_, roundUp(tensor.dim, layout.columnStep()), layout));
    };
    const Val outer = copies_.outerOf(b_, request.index, request.kvStart, block);
    const auto store = [&](Val elements, const HeadsTensor &copy) {
      b_.scatter(elements, {copy.rowAddress(b_, outer, row, head), b_.boolean(true), copy.dim});
    };
    const Val stepsAddress = copies_.blockStepsAddress(b_, outer, head);
    const Val K = load(problem_.k), storedV = load(problem_.v);
    const Val mean = loadMean(b_, copies_, request.index, head, layout);

    const auto [keys, keySteps] =
        quantizeRows(b_, b_.convert(K, b_.f32Type()) - mean, copies_.operands.k);
    store(keys, copies_.k);
    b_.scatter(keySteps, {stepsAddress + row * floatBytes, b_.boolean(true), 1});

    // An infinity becomes NaN, which has no say in the step and does not saturate.
    const Val wideV = b_.convert(storedV, b_.f32Type()), V = fma(wideV, 0, wideV);
    const Val step = stepFor(overBlock(b_.reduce(Reduction::Max, abs(V))), copies_.operands.v);
    store(b_.convert(V * (1 / step), copies_.operands.v), copies_.v);
    b_.scatter(b_.splat(step, 1, QuantizedCopies::stepColumns, {warpSize, warpSize, 2}),
               {stepsAddress + keys_ * floatBytes, b_.warp() == 0, QuantizedCopies::stepColumns});
  }

  /// The greatest of a column's elements in all warps.
  Val overBlock(Val column) {
    constexpr Layout one{warpSize, 1, 1};
    const auto greater = [](Val x, Val y) { return max(x, y); };
    const Val buffer = b_.viewRows(rows_, b_.warp() * warpRows_, warpRows_);
    b_.store(column, buffer);
    b_.syncBlock();
    Val greatest = b_.f32(0);
    for (int first = 0; first < keys_; first += warpSize)
      greatest = max(greatest, b_.element(b_.load(b_.viewRows(rows_, first, warpSize), one)));
    b_.syncBlock();
    return b_.overLanes(greatest, greater);
  }

  const QuantizedCopies &copies_;
  const AttentionProblem &problem_;
  int keys_, warpRows_, warps_, blocksPerSm_;
  KernelBuilder b_;
  /// A number for each key.
  Val rows_;
};

} // namespace

void emitQuantizing(const QuantizedCopies &copies) {
  emitQueries(copies);
  if (copies.operands.quantizesKeysAndValues)
    KeyQuantizer(copies).run();
}

} // namespace treadle::templates
