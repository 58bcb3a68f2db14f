#include "templates/attention/parts/Problem.h"

#include "dialect/attn/Precision.h"
#include "dialect/attn/Queries.h"

using namespace mlir;

namespace treadle::templates {
namespace {

HeadsTensor argumentOf(const char *name, attn::HeadsAttr heads) {
  const bool hasNibbles = attn::isNibble(heads.getElement());
  return {TensorArgument(name),
          heads.getStorage(),
          hasNibbles ? IntegerType::get(heads.getContext(), 8) : heads.getElement(),
          static_cast<int>(heads.getCount()),
          static_cast<int>(heads.getDim()),
          hasNibbles};
}

CacheTensors cacheOf(const HeadsTensor &stored, const char *nameOfSteps, DenseI32ArrayAttr steps) {
  CacheTensors cache{stored};
  if (steps)
    cache.steps = {TensorArgument(nameOfSteps), stored.storage,
                   Float32Type::get(steps.getContext()), stored.heads,
                   steps.size() == 2 ? steps[1] : 1};
  cache.groupDim = stored.dim / cache.groups();
  return cache;
}

CacheTensors cacheOfKeys(attn::AttentionOp op) {
  HeadsTensor stored = argumentOf("k", op.getK());
  stored.dim = static_cast<int>(op.storedKeyDim());
  CacheTensors cache = cacheOf(stored, "k_steps", op.getKeyStepsAttr());
  if (const auto rest = op.getKeyRest())
    cache.rest = {TensorArgument("k_rest"), stored.storage, op.getQ().getElement(), stored.heads,
                  static_cast<int>(*rest)};
  return cache;
}

CacheTensors cacheOfValues(attn::AttentionOp op) {
  if (!op.getValuesInKeys())
    return cacheOf(argumentOf("v", op.getV()), "v_steps", op.getValueStepsAttr());
  CacheTensors slice = cacheOfKeys(op);
  slice.stored.dim = static_cast<int>(op.getV().getDim());
  slice.rest.reset();
  return slice;
}

/// Whether each group of channels can be a product of its own, from a view of shared memory.
bool multipliesByGroup(const CacheTensors &cache) {
  constexpr int mostGroups = 8;
  const int channels = 16 * cache.stored.channelsPerElement();
  const int pieces = cache.groupDim / channels;
  return cache.groups() == 1 ||
         (cache.groups() <= mostGroups && cache.stored.dim % cache.groupDim == 0 &&
          cache.groupDim % channels == 0 && (8 % pieces == 0 || pieces % 8 == 0));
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
          .extents = {columns(), rowCount(), heads, outerCount()},
          .strides = {rowStride(), headStride(), outerStride()},
          .box = {tile::panelWidthBytes / elementBytes(), rows, 1, 1}};
}

int CacheTensors::bytes() const {
  const auto bytesOf = [](const HeadsTensor &part) { return part.columns() * part.elementBytes(); };
  return bytesOf(stored) + (steps ? bytesOf(*steps) : 0) + (rest ? bytesOf(*rest) : 0);
}

Val CacheTensors::stepAddress(KernelBuilder &b, Val outer, Val row, Val head, Val group) const {
  const HeadsTensor &tensor = steps.value();
  const Val first = tensor.rowAddress(b, outer, row, head);
  return groups() == 1 ? first : first + group * b.param64(tensor.channelStride());
}

AttentionProblem::AttentionProblem(const Job &job)
    : op(cast<Op>(job.kernel)), target(job.target), hasLongQueries(job.hasLongQueries),
      hasOneTileOfQueries(job.hasOneTileOfQueries), q(argumentOf("q", op.getQ())),
      k(argumentOf("k", op.getK())), v(argumentOf(op.getValuesInKeys() ? "k" : "v", op.getV())),
      out{TensorArgument("out"), q.storage, op.getOutType(), q.heads, v.dim},
      lse{TensorArgument("lse"), q.storage, Float32Type::get(op.getContext()), q.heads, 1},
      kCache(cacheOfKeys(op)), vCache(cacheOfValues(op)), aligned(job.aligned),
      operandType(attn::operandTypeOf(op)), common(job.common),
      wantsPlainSchedule(job.wantsPlainSchedule) {
  computesK = !op.getKey().empty() || !multipliesByGroup(kCache);
  computesV = !op.getValue().empty() || !multipliesByGroup(vCache);
  if (valuesInKeys())
    computesK = computesV = computesK || computesV;
  for (auto [tensor, computes] : {std::pair{&k, computesK}, {&v, computesV}})
    if (computes) {
      tensor->element = operandType;
      tensor->hasNibbles = false;
    }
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
  if (!aligned || op.computesKeysOrValues())
    return "it needs K and V in aligned rows, with no clause";
  if (hasNarrowCache() || !hasPlainCache()) {
    if (!valuesInKeys() || !isa<Float8E4M3FNType, Float8E5M2Type>(k.element))
      return "with 8 bits, steps or k_rest it needs V in a K of e4m3 or e5m2";
    // In f16, a small step would flush its channels to 0.
    if (kCache.steps &&
        (!operandType.isBF16() || computesK || (kCache.groups() > 1 && kCache.groupDim % 64 != 0)))
      return "with steps it needs Q in bf16, and up to 8 groups of a multiple of 64 channels";
  }
  if (v.dim <= 64)
    return "it needs more than 64 channels of V";
  if (!op.keyReductions().empty() || !op.getOutput().getOps<attn::ReduceOp>().empty())
    return "it has no key_sum or key_max, and no function of the whole row in `output`";
  if (listsKeys() && (!valuesInKeys() || groupSize() <= 16))
    return "with lists of keys it needs V in K, and more than 16 query heads for each KV head";
  return {};
}

bool AttentionProblem::loadsAllByTma() const {
  return target.isHopper && copiesKeys() && copiesQuery() && !hasNarrowCache() && pageSize % 8 == 0;
}

bool AttentionProblem::hasPrefill() const {
  // Decode merges a tile's rows one after the other, which is slow with the many of a large group.
  const bool hasManyRows =
      !hasOneTileOfQueries && groupSize() >= 8 && loadsAllByTma() && !wantsPlainSchedule;
  if (!isWide())
    return (hasLongQueries || hasManyRows) && !listsKeys();
  return obstacleToWideTemplate().empty() && !(hasOneTileOfQueries && groupSize() <= 16);
}

bool AttentionProblem::leavesSmallCalls() const {
  // A second kernel would slow the compile of every dense prefill.
  return hasPrefill() && (q.isRagged() || !hasLongQueries) && !isWide() && loadsAllByTma() &&
         !surveysMask() && !op.getEightBit() && !wantsPlainSchedule;
}

Formula AttentionProblem::isLeftToDecode() const {
  if (!leavesSmallCalls())
    return 0;
  // With fewer keys prefill does not split them. An SM reads those bytes in about 9 us.
  constexpr int leastKeys = 1024, spareBytes = 640 << 10, most = 1 << 20;
  const Formula heads = min(batch(), most) * k.heads;
  const Formula tiles = ceilDiv(min(longestQuery(), most), tokensInOneTile());
  const Formula readAgain = min(heads * (tiles - 1), most) * min(mostKeys(), most) * bytesPerKey();
  // Q's size keeps a long prompt away, whatever the hint says.
  const Formula allTiles =
      max(heads * tiles, min(q.rowCount(), most) / tokensInOneTile() * k.heads);
  return !isBatchInvariant() && leastKeys <= mostKeys() && allTiles <= 2 * Formula::sms() &&
         readAgain <= Formula::sms() * spareBytes;
}

Formula AttentionProblem::longestQuery() const {
  if (!q.isRagged())
    return q.rowCount();
  return select(TensorArgument("max_q_len").given(), max(Formula::scalar("max_q_len"), 1),
                q.rowCount());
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
  if (computesK || computesV)
    return {"Steps multiply each element as it is read, which is slow. They would not with up to 8 "
            "whole groups of 16, 32, 64 or a multiple of 128 bytes."};
  if (aligned)
    return {};
  return {"Rows are not contiguous, or do not start and end on 16-byte boundaries, so they are "
          "moved an element at a time."};
}

GlobalRows AttentionProblem::rows(KernelBuilder &b, const HeadsTensor &tensor, Val outer, Val row,
                                  Val head, Val valid) const {
  GlobalRows rows{tensor.rowAddress(b, outer, row, head), valid, tensor.columns()};
  if (!aligned)
    rows.step = b.param64(tensor.channelStride());
  return rows;
}

bool AttentionProblem::maskUses(attn::Coordinate which) const {
  return llvm::any_of(op.getKeep().getOps<attn::CoordOp>(),
                      [&](attn::CoordOp coord) { return coord.getWhich() == which; });
}

} // namespace treadle::templates
