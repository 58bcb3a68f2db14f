#include "templates/attention/parts/pipeline/StagedMatrices.h"

#include "dialect/attn/Queries.h"
#include "templates/kit/Roles.h"

namespace treadle::templates {
namespace {

using attn::Coordinate;

constexpr int rowsPerWarp = warpgroupRows / warpsPerGroup;

bool isSameInTile(mlir::Value index) {
  return !attn::variesBy(index, attn::ByQuery) && !attn::variesBy(index, attn::ByKey);
}

/// Whether `index` is the query's row, plus terms that a tile shares.
bool countsRows(mlir::Value index) {
  const auto first = [](mlir::Value a, mlir::Value b) { return countsRows(a) && isSameInTile(b); };
  if (auto sum = index.getDefiningOp<mlir::arith::AddIOp>())
    return first(sum.getLhs(), sum.getRhs()) || first(sum.getRhs(), sum.getLhs());
  return isCoordinate(index, Coordinate::QRow) || isCoordinate(index, Coordinate::QPos);
}

/// An outer axis of a tensor map.
struct BoxAxis {
  /// The table's. With none, the axis repeats the entries for each head.
  std::optional<size_t> axis;
  int side;
};

/// In the order of a tile's rows. None if the read is not of a box.
std::vector<BoxAxis> axesOf(attn::ReadOp read, int pack) {
  constexpr size_t mostOuterAxes = 4;
  const mlir::ValueRange indices = read.getIndices();
  // A box starts on 16 bytes, so the key takes no offset.
  if (indices.empty() || !isCoordinate(indices.back(), Coordinate::KPos) ||
      warpgroupRows % pack != 0)
    return {};
  std::optional<size_t> heads, rows;
  std::vector<BoxAxis> axes;
  for (const auto [axis, index] : llvm::enumerate(indices.drop_back())) {
    if (isSameInTile(index))
      axes.push_back({axis, 1});
    else if (!heads && isCoordinate(index, Coordinate::QHead))
      heads = axis;
    else if (!rows && countsRows(index))
      rows = axis;
    else
      return {};
  }
  axes.insert(axes.begin(), {rows, warpgroupRows / pack});
  if (heads || pack > 1)
    axes.insert(axes.begin(), {heads, pack});
  return rows && axes.size() <= mostOuterAxes ? axes : std::vector<BoxAxis>();
}

} // namespace

std::vector<attn::ReadOp> readsOfMatrices(const AttentionProblem &problem, int pack) {
  std::vector<attn::ReadOp> reads;
  for (attn::ReadOp read : problem.op.getScore().getOps<attn::ReadOp>())
    if (const mlir::Type stored = read.getStored();
        (stored.isBF16() || stored.isF16() || stored.isF32()) && !axesOf(read, pack).empty())
      reads.push_back(read);
  return reads;
}

StagedMatrices::StagedMatrices(KernelBuilder &b, const AttentionProblem &problem,
                               llvm::ArrayRef<attn::ReadOp> reads, const Shape &shape)
    : b_(b), problem_(problem), shape_(shape) {
  const int slots = shape.stages * shape.warpgroups;
  for (attn::ReadOp read : reads)
    buffers_.emplace_back(read, b.alloc(read.getStored(), warpgroupRows, shape.keys, slots));
  if (!empty())
    channel_.emplace(b,
                     ChannelShape{.slots = slots, .readers = warpsPerGroup, .trails = shape.trails},
                     NoMessage());
}

Formula StagedMatrices::areAligned() const {
  constexpr int64_t longestStride = (int64_t{1} << 40) - 1;
  Formula holds = 1;
  for (auto [read, buffer] : buffers_) {
    const TensorArgument table(read.getTable());
    const size_t last = read.getIndices().size() - 1;
    holds =
        holds && !(table.address() % 16) && !(table.stride(last) - tile::bytesOf(read.getStored()));
    for (size_t axis = 0; axis < last; ++axis)
      holds = holds && 0 <= table.stride(axis) && table.stride(axis) <= longestStride &&
              !(table.stride(axis) % 16);
  }
  return holds;
}

std::vector<Val> StagedMatrices::tensorMaps() const {
  std::vector<Val> maps;
  for (auto [read, buffer] : buffers_) {
    const TensorArgument table(read.getTable());
    const int bytes = tile::bytesOf(read.getStored());
    // A map with an extent of 0 is not encoded from its address and strides.
    TensorMapShape map{
        .elementBytes = bytes,
        .address = table.address(),
        .extents = {select(areAligned(), table.shape(read.getIndices().size() - 1), 0)},
        .box = {tile::panelWidthBytes / bytes}};
    for (const auto &[axis, side] : axesOf(read, shape_.pack)) {
      map.extents.push_back(axis ? table.shape(*axis) : side);
      map.strides.push_back(axis ? table.stride(*axis) : 0);
      map.box.push_back(side);
    }
    maps.push_back(b_.tensorMap(map));
  }
  return maps;
}

void StagedMatrices::copy(llvm::ArrayRef<Val> maps, const QueryTile &tile, Val firstKey,
                          const Cursor &cursor) const {
  if (!channel_)
    return;
  int bytes = 0;
  for (const auto &[read, buffer] : buffers_)
    bytes += buffer.shared().bytes();
  const Expression score(b_, problem_.op.getScore());
  const auto copyPart = [&](Val group) {
    const Bindings corner = tile.rows(problem_, group * warpgroupRows).bindings;
    const auto slot = channel_.value()[cursor.part(group, shape_.warpgroups)];
    slot.acquire();
    slot.commit({}, bytes);
    for (const auto &[map, entry] : llvm::zip_equal(maps, buffers_)) {
      attn::ReadOp read = entry.first;
      std::vector<Val> coordinates{firstKey};
      for (const BoxAxis &each : axesOf(read, shape_.pack))
        coordinates.push_back(
            each.axis ? b_.shuffle(score.evaluate(read.getIndices()[*each.axis], corner), 0)
                      : b_.i32(0));
      slot.copyBox(map, coordinates, b_.slot(entry.second, slot.index()));
    }
  };
  b_.when(b_.param32(areAligned()) != 0, [&] {
    for (int group = 0; group < shape_.warpgroups; ++group)
      copyPart(b_.i32(group));
  });
}

void StagedMatrices::close(const Cursor &end) const {
  if (!channel_)
    return;
  b_.when(b_.param32(areAligned()) != 0, [&] {
    for (int group = 0; group < shape_.warpgroups; ++group)
      channel_.value().close(end.part(group, shape_.warpgroups));
  });
}

std::optional<Scoring::OccasionalSupply> StagedMatrices::supplyFor(Val warp,
                                                                   const Cursor &cursor) const {
  if (!channel_)
    return std::nullopt;
  const auto supply = [this, warp, &cursor](Expression &score) {
    const auto slot = channel_.value()[cursor.part(warp / warpsPerGroup, shape_.warpgroups)];
    slot.wait();
    std::vector<Val> entries;
    for (const auto &[read, buffer] : buffers_)
      entries.push_back(b_.load(b_.viewRows(b_.slot(buffer, slot.index()),
                                            warp % warpsPerGroup * rowsPerWarp, rowsPerWarp),
                                fragment));
    // The next copy then has the whole softmax to arrive in.
    slot.release(tile::warpSize);
    for (size_t i = 0; i < entries.size(); ++i) {
      attn::ReadOp read = buffers_[i].first;
      score.assume(read, b_.convert(entries[i], b_.f32Type()));
    }
  };
  return Scoring::OccasionalSupply{b_.param32(areAligned()) != 0, supply};
}

void StagedMatrices::skip(Val warp, const Cursor &cursor) const {
  if (!channel_)
    return;
  b_.when(b_.param32(areAligned()) != 0, [&] {
    const auto slot = channel_.value()[cursor.part(warp / warpsPerGroup, shape_.warpgroups)];
    slot.wait();
    slot.release(tile::warpSize);
  });
}

} // namespace treadle::templates
