#include "templates/attention/parts/quantized/QuantizedCopies.h"

#include "templates/attention/parts/Window.h"

namespace treadle::templates {
namespace {

constexpr int floatBytes = 4;

/// The same test as on the device, on the longest lengths that the shapes allow.
Formula shapesMayPay(const AttentionProblem &problem, const CopyCosts &costs,
                     const Formula &tiles) {
  constexpr int longest = 1 << 20;
  const Formula queries = min(min(problem.q.rowCount(), longest), problem.longestQuery());
  const Formula keys = min(problem.mostKeys(), longest), rows = queries * problem.groupSize();
  const bool isHalved = !problem.op.getKeep().empty() && !problem.q.isRagged();
  Formula seen = isHalved ? keys - min(queries, keys) / 2 : keys;
  if (const mlir::Value window = windowOf(problem)) {
    auto constant = window.getDefiningOp<mlir::arith::ConstantIntOp>();
    const Formula width = constant ? Formula(std::clamp<int64_t>(constant.value(), 0, longest))
                                   : Formula::scalar(window.getDefiningOp<attn::ArgOp>().getName());
    seen = min(seen, 2 * max(min(width, longest), 0));
  }
  // With few tiles the exact kernel wins, since it splits their keys.
  return Formula::sms() <= tiles && costs.ofRow * rows + costs.ofKeys * keys <= seen * rows;
}

} // namespace

/// From an H100's times: those of the copies, over what an 8-bit pair saves. That is more at wide
/// heads, and where the exact kernel has to widen K and V.
CopyCosts::CopyCosts(const AttentionProblem &problem) {
  const Operands operands(problem);
  const bool isWide = problem.q.dim + problem.v.dim > 384;
  if (operands.quantizesKeysAndValues) {
    ofRow = 2000;
    ofKeys = isWide ? 2900 : 3400;
  } else {
    ofRow = (operands.weighsBytes() ? 1000 : 1500) / (isWide ? 2 : 1);
  }
}

QuantizedCopies::QuantizedCopies(Plan &plan, const AttentionProblem &problem, const Tiling &tiling,
                                 const TileOrder &order)
    : plan(plan), problem(problem), operands(problem), tiling(tiling), order(order),
      // A row's bits would depend on its request's other keys, and on the choice.
      mayPay(!AttentionProblem::isBatchInvariant() && problem.batch() > 0 &&
             (problem.common.eightBits == Always
                  ? Formula(1)
                  : isSmallEnough() &&
                        shapesMayPay(problem, CopyCosts(problem),
                                     PrefillTiles::mostTiles(problem, tiling.rows, order)))),
      decision(reserve("decision", 4)), q(copyOfQueries("quantized q", operands.q, problem.q.dim)),
      k(problem.k), v(problem.v), rowSteps_(copyOfQueries("row steps", problem.lse.element, 2)) {
  if (!operands.quantizesKeysAndValues)
    return;
  k = copyInBlocks("quantized k", operands.k, problem.k.dim);
  v = copyInBlocks("quantized v", operands.v, problem.v.dim);
  blockSteps_ = reserve("block steps", blockCount() * k.heads *
                                           (stepRows(tiling.keys) * stepColumns * floatBytes));
  means_ = reserve("means", problem.batch() * k.heads * (k.dim * floatBytes));
}

Formula QuantizedCopies::reserve(const std::string &name, const Formula &bytes) const {
  return plan.spareWorkspace(name, select(mayPay, bytes, 0));
}

/// With lengths beside their starts, ragged requests may share keys.
Formula QuantizedCopies::isPacked() const {
  return problem.k.isRagged() ? !TensorArgument("kv_lens").given() : 0;
}

Formula QuantizedCopies::blockCount() const {
  return max(select(isPacked(), problem.k.rowCount() / tiling.keys + problem.batch(),
                    problem.batch() * blocksPerRequest()),
             1);
}

/// Each request has room for all the keys that it could have, which may be far more than it has.
Formula QuantizedCopies::isSmallEnough() const {
  if (!operands.quantizesKeysAndValues)
    return 1;
  constexpr int64_t modestBytes = int64_t{256} << 20;
  const int64_t modestKeys = modestBytes / problem.k.heads / (problem.k.dim + problem.v.dim);
  return blockCount() <=
         max(2 * problem.k.outerCount() * problem.k.rowCount(), modestKeys) / tiling.keys;
}

HeadsTensor QuantizedCopies::copyOfQueries(const std::string &name, mlir::Type element,
                                           int dim) const {
  const HeadsTensor &source = problem.q;
  const int size = tile::bytesOf(element), headBytes = size == 1 ? roundUp(dim, 16) : size * dim;
  const int64_t tokenBytes = int64_t{headBytes} * source.heads;
  const Formula outerBytes = source.rowCount() * tokenBytes;
  std::vector<Formula> shape{source.rowCount(), source.heads, dim};
  std::vector<Formula> strides{tokenBytes, headBytes, size};
  if (!source.isRagged()) {
    shape.insert(shape.begin(), source.outerCount());
    strides.insert(strides.begin(), outerBytes);
  }
  return {{reserve(name, source.outerCount() * outerBytes), shape, strides},
          source.storage,
          element,
          source.heads,
          dim};
}

HeadsTensor QuantizedCopies::copyInBlocks(const std::string &name, mlir::Type element,
                                          int dim) const {
  const int heads = problem.k.heads;
  const int64_t rowBytes = roundUp(dim, 16), headBytes = rowBytes * tiling.keys;
  return {{reserve(name, blockCount() * (heads * headBytes)),
           {blockCount(), tiling.keys, heads, dim},
           {heads * headBytes, rowBytes, headBytes, 1}},
          attn::Storage::Dense,
          element,
          heads,
          dim};
}

Val QuantizedCopies::areMade(KernelBuilder &b) const {
  return b.read(b.param64(decision), b.param32(mayPay) != 0, b.i32Type(), b.i32Type()) != 0;
}

Val QuantizedCopies::outerOf(KernelBuilder &b, Val request, Val kvStart, Val block) const {
  const Val apart = request * b.param32(blocksPerRequest());
  return block + (problem.k.isRagged()
                      ? select(b.param32(isPacked()) != 0, kvStart / tiling.keys + request, apart)
                      : apart);
}

Val QuantizedCopies::blockStepsAddress(KernelBuilder &b, Val outer, Val head) const {
  return b.param64(blockSteps_) +
         (toI64(outer) * k.heads + head) * (stepRows(tiling.keys) * stepColumns * floatBytes);
}

Val QuantizedCopies::meanAddress(KernelBuilder &b, Val request, Val head) const {
  return b.param64(means_) + (toI64(request) * k.heads + head) * (k.dim * floatBytes);
}

Val QuantizedCopies::rowStepsAddress(KernelBuilder &b, const QueryTile &tile,
                                     const QueryRows &rows) const {
  return rowSteps_.rowAddress(b, tile.request.index, tile.request.qStart + rows.token, rows.head);
}

RowSteps QuantizedCopies::rowSteps(KernelBuilder &b, const QueryTile &tile,
                                   const QueryRows &rows) const {
  const Val address = rowStepsAddress(b, tile, rows);
  const auto read = [&](int offset) {
    return b.read(address + offset, rows.valid, b.f32Type(), b.f32Type());
  };
  return {read(0), read(floatBytes)};
}

} // namespace treadle::templates
