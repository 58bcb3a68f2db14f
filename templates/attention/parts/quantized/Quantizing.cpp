// The launches that write the copies.
#include "dialect/attn/Precision.h"
#include "templates/attention/parts/LoadQuery.h"
#include "templates/attention/parts/quantized/QuantizedCopies.h"

#include <numeric>

namespace treadle::templates {
namespace {

using tile::Reduction;
using tile::warpSize;

constexpr int floatBytes = 4;

/// The step that takes this magnitude to the largest value of `element`. It is never 0.
Val stepFor(Val magnitude, mlir::Type element) {
  return max(magnitude * (element.isInteger() ? 1 / 127.0 : 1 / attn::largestE4M3), 0x1p-126);
}

/// A row that is not finite gets NaN for its step, since i8 has none.
Val stepsOfRows(KernelBuilder &b, Val rows, mlir::Type element) {
  return stepFor(b.reduce(Reduction::Max, abs(rows)), element) + b.reduce(Reduction::Sum, rows * 0);
}

Val greater(Val x, Val y) { return max(x, y); }
Val sum(Val x, Val y) { return x + y; }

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
                  min(PrefillTiles::mostTiles(problem, rows, copies.order), 4 * Formula::sms()));
  b.kernel().setStartsEarly(true);
  const Val buffer = b.alloc(problem.operandType, rows, columns);
  // Neighbouring blocks then take all heads of the same tokens, which lie together in memory.
  const TileOrder order{.pack = copies.order.pack, .cacheMegabytes = 1024};
  PrefillTiles tiles(b, problem, rows, order);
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
      const Val steps = stepsOfRows(b, x, copies.operands.q);
      b.scatter(b.convert(x * (1 / steps), copies.operands.q), tile.in(b, problem, copies.q, own));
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
        rows_(b_.alloc(b_.f32Type(), keys_, 1, 2)) {}

  void run() {
    b_.kernel().setStartsEarly(true);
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
      const Val place = rowOfKey(problem_, request.kvStart, key);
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

    const Val centred = b_.convert(K, b_.f32Type()) - mean;
    const Val ofKey = select(exists, stepsOfRows(b_, centred, copies_.operands.k), 0);
    const std::vector<Val> ofKeys = share(ofKey, 0);
    const Val greatest = overBlock(ofKeys, greater), total = overBlock(ofKeys, sum);
    // One step for all is quicker to decode. It may be twice the mean of their own.
    const Val isEven = greatest * toF32(min(request.kvLen - block * keys_, keys_)) <= 2 * total;
    const Val keySteps = select(isEven || !exists, greatest, ofKey);
    store(b_.convert(centred * (1 / keySteps), copies_.operands.k), copies_.k);
    b_.scatter(keySteps, {stepsAddress + row * floatBytes, b_.boolean(true), 1});

    // An infinity becomes NaN, which has no say in the step and does not saturate.
    const Val wideV = b_.convert(storedV, b_.f32Type()), V = fma(wideV, 0, wideV);
    const Val valueStep = stepFor(overBlock(share(b_.reduce(Reduction::Max, abs(V)), 1), greater),
                                  copies_.operands.v);
    store(b_.convert(V * (1 / valueStep), copies_.operands.v), copies_.v);
    constexpr int columns = QuantizedCopies::stepColumns;
    const Val column = b_.columnIndices(0, columns, columnPerLane);
    b_.scatter(
        select(column < QuantizedCopies::evenStepColumn, valueStep, select(isEven, greatest, 0)),
        {stepsAddress + keys_ * floatBytes, b_.warp() == 0, columns});
  }

  /// Gives every warp a column of the whole block, as each lane's rows of it. The two slots take
  /// turns, so each one's barrier also ends the reads of the other.
  std::vector<Val> share(Val column, int slot) {
    const Val buffer = b_.slot(rows_, slot);
    b_.store(column, b_.viewRows(buffer, b_.warp() * warpRows_, warpRows_));
    b_.syncBlock();
    std::vector<Val> own;
    for (int first = 0; first < keys_; first += warpSize)
      own.push_back(b_.element(b_.load(b_.viewRows(buffer, first, warpSize), {warpSize, 1, 1})));
    return own;
  }

  Val overBlock(llvm::ArrayRef<Val> own, Val (*combine)(Val, Val)) {
    return b_.overLanes(std::accumulate(own.begin() + 1, own.end(), own.front(), combine), combine);
  }

  const QuantizedCopies &copies_;
  const AttentionProblem &problem_;
  int keys_, warpRows_, warps_, blocksPerSm_;
  KernelBuilder b_;
  /// Two numbers for each key.
  Val rows_;
};

} // namespace

void emitQuantizing(const QuantizedCopies &copies) {
  emitQueries(copies);
  if (copies.operands.quantizesKeysAndValues)
    KeyQuantizer(copies).run();
}

} // namespace treadle::templates
