#include "templates/attention/parts/Problem.h"

#include "dialect/attn/Precision.h"

using namespace mlir;

namespace treadle::templates {
namespace {

HeadsTensor argumentOf(const char *name, attn::HeadsAttr heads) {
  return {TensorArgument(name), heads.getStorage(), heads.getElement(),
          static_cast<int>(heads.getCount()), static_cast<int>(heads.getDim())};
}

} // namespace

Val HeadsTensor::rowAddress(KernelBuilder &b, Val outer, Val row, Val head) const {
  return b.map([&] {
    return b.param64(address()) + head * b.param64(headStride()) +
           outer * b.param64(outerStride()) + row * b.param64(rowStride());
  });
}

std::vector<Val> HeadsTensor::indices(Val outer, Val row, Val head) const {
  return isRagged() ? std::vector{row, head} : std::vector{outer, row, head};
}

TensorMapShape HeadsTensor::boxesOf(int rows) const {
  return {.elementBytes = elementBytes(),
          .address = address(),
          .extents = {dim, rowCount(), heads, outerCount()},
          .strides = {rowStride(), headStride(), outerStride()},
          .box = {tile::panelWidthBytes / elementBytes(), rows, 1, 1}};
}

AttentionProblem::AttentionProblem(const Job &job)
    : op(cast<Op>(job.kernel)), target(job.target), hasLongQueries(job.hasLongQueries),
      hasOneTileOfQueries(job.hasOneTileOfQueries), q(argumentOf("q", op.getQ())),
      k(argumentOf("k", op.getK())), v(argumentOf(op.getValuesInKeys() ? "k" : "v", op.getV())),
      out{TensorArgument("out"), q.storage, op.getOutType(), q.heads, v.dim},
      lse{TensorArgument("lse"), q.storage, Float32Type::get(op.getContext()), q.heads, 1},
      aligned(job.aligned), operandType(attn::operandTypeOf(op)), common(job.common),
      wantsPlainSchedule(job.wantsPlainSchedule) {
  if (!op.getKey().empty())
    k.storedElement = std::exchange(k.element, operandType);
  if (!op.getValue().empty())
    v.storedElement = std::exchange(v.element, operandType);
  if (k.hasPages()) {
    const auto pinned = static_cast<int>(op.getK().getPageSize());
    pageSize = pinned != 0 ? pinned : std::max(job.pageSize, 1);
  }
}

std::vector<std::pair<HeadsTensor, int>> AttentionProblem::queryParts() const {
  HeadsTensor first = q, rest = q;
  first.dim = static_cast<int>(op.storedQueryDim());
  if (first.dim == q.dim)
    return {{q, 0}};
  rest.argument = TensorArgument("q_rest");
  rest.dim -= first.dim;
  return {{first, 0}, {rest, first.dim}};
}

Formula AttentionProblem::batch() const {
  const TensorArgument starts("q_starts"), lengths("q_lens");
  if (!q.isRagged())
    return q.outerCount();
  const Formula listed = select(lengths.given(), lengths.shape(0), starts.shape(0) - 1);
  return k.isIndexed() ? select(starts.given(), listed, 1) : listed;
}

std::string_view AttentionProblem::obstacleToWideTemplate() const {
  if (!target.isHopper)
    return "it needs Hopper";
  if (!copiesKeys() || hasNarrowCache())
    return "it needs K and V in aligned rows of 16 bits, with no clause";
  if (v.dim <= 64)
    return "it needs more than 64 channels of V";
  if (!op.keyReductions().empty() || !op.getOutput().getOps<attn::ReduceOp>().empty())
    return "it has no key_sum or key_max, and no function of the whole row in `output`";
  if (listsKeys() && (!valuesInKeys() || groupSize() <= 16))
    return "with lists of keys it needs V in K, and more than 16 query heads for each KV head";
  return {};
}

bool AttentionProblem::hasPrefill() const {
  // Decode merges a tile's rows one after the other, which is slow with the many of a large group.
  const bool hasManyRows = !hasOneTileOfQueries && groupSize() >= 8 && target.isHopper &&
                           copiesKeys() && copiesQuery() && !hasNarrowCache() &&
                           pageSize % 8 == 0 && !wantsPlainSchedule;
  if (!isWide())
    return (hasLongQueries || hasManyRows) && !listsKeys();
  return obstacleToWideTemplate().empty() && !(hasOneTileOfQueries && groupSize() <= 16);
}

Formula AttentionProblem::mostKeys() const {
  if (k.isIndexed())
    return k.outerCount() * k.rowCount();
  return k.isPaged() ? pagedCapacity() : k.rowCount();
}

Formula AttentionProblem::mostPairs() const {
  constexpr int64_t most = 1 << 28;
  const Formula queries = min(q.outerCount() * q.rowCount(), most) * q.heads;
  return min(queries, most) * min(k.isPaged() ? pagedCapacity() : k.rowCount(), most);
}

std::vector<std::string> AttentionProblem::notes() const {
  if (op.computesKeysOrValues())
    return {"A key or value clause is computed by the warps that multiply, each time that a tile "
            "reads its row."};
  if (aligned)
    return {};
  return {"Rows are not contiguous, or do not start and end on 16-byte boundaries, so they are "
          "moved an element at a time."};
}

GlobalRows AttentionProblem::rows(KernelBuilder &b, const HeadsTensor &tensor, Val outer, Val row,
                                  Val head, Val valid) const {
  GlobalRows rows{tensor.rowAddress(b, outer, row, head), valid, tensor.dim};
  if (!aligned)
    rows.step = b.param64(tensor.channelStride());
  return rows;
}

bool AttentionProblem::maskUses(attn::Coordinate which) const {
  return llvm::any_of(op.getKeep().getOps<attn::CoordOp>(),
                      [&](attn::CoordOp coord) { return coord.getWhich() == which; });
}

} // namespace treadle::templates
