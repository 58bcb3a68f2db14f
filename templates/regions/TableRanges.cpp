#include "templates/regions/TableRanges.h"

#include "dialect/attn/Queries.h"
#include "templates/kit/Table.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace treadle::templates {
namespace {

constexpr int chunkSide = tile::warpSize;
constexpr int largestScan = 512;
constexpr int readsInFlight = 4;

struct Range {
  Val low, high;

  void include(Val least, Val greatest) {
    low = min(low, least);
    high = max(high, greatest);
  }
  Variables variables() { return {low, high}; }
};

Type entryType(attn::ReadRangeOp read) { return read.getLow().getType(); }

bool hasRange(attn::ReadRangeOp read, size_t axis) {
  return read.getFirst()[axis] != read.getLast()[axis];
}

/// Whether each token has an entry of its own along `axis`, as far as one can tell.
bool followsTokens(attn::ReadRangeOp read, size_t axis) {
  const auto slice = attn::sliceOf(read.getFirst()[axis]);
  const auto isToken = [](Operation *op) {
    auto range = dyn_cast<attn::CoordRangeOp>(op);
    return range && range.getWhich() != attn::Coordinate::QHead;
  };
  return llvm::any_of(slice, isToken) &&
         llvm::none_of(slice, llvm::IsaPred<arith::DivSIOp, arith::FloorDivSIOp, arith::ShRSIOp>);
}

bool hasEntryForEachKey(attn::ReadRangeOp read) {
  const size_t rank = read.getFirst().size();
  const auto followsKeys = [&](size_t axis) {
    return followsTokens(read, axis) && attn::variesBy(read.getFirst()[axis], attn::ByKey);
  };
  return rank != 0 && followsTokens(read, rank - 1) && llvm::any_of(llvm::seq(rank), followsKeys);
}

/// Calls `visit` for `first` to `last`, some of them more than once.
void forEachIndex(KernelBuilder &b, Val first, Val last, int unrolled, Range &range,
                  function_ref<void(Val)> visit) {
  const Val span = last - first;
  b.forRange(0, span + 1, unrolled, range.variables(), [&](Val offset) {
    for (int i = 0; i < unrolled; ++i)
      visit(first + min(offset + i, span));
  });
  b.keepRolled();
}

void scanTable(KernelBuilder &b, const Table &table, std::vector<Val> &indices, ArrayRef<Val> first,
               ArrayRef<Val> last, Range &range) {
  const size_t axis = indices.size();
  if (axis == first.size()) {
    const Val entry = table.read(indices, range.low.type());
    range.include(entry, entry);
    return;
  }
  const auto descend = [&](Val index) {
    indices.push_back(index);
    scanTable(b, table, indices, first, last, range);
    indices.pop_back();
  };
  if (first[axis].value() == last[axis].value())
    descend(first[axis]);
  else
    forEachIndex(b, first[axis], last[axis], axis + 1 == first.size() ? 2 : 1, range, descend);
}

/// How a read's table is cut into chunks, which are numbered in row-major order. A chunk has 32
/// entries of the last axis, and of `rowAxis` if there is one.
struct Chunks {
  explicit Chunks(attn::ReadRangeOp read)
      : tensor(read.getTable()), lastAxis(static_cast<int>(read.getFirst().size()) - 1) {
    for (int axis = 0; axis < lastAxis; ++axis) {
      spansRows = spansRows || hasRange(read, axis);
      if (hasRange(read, axis) && followsTokens(read, axis))
        rowAxis = axis;
    }
    name = "summary of " + read.getTable().str();
    if (spansRows)
      name += " along " + std::to_string(rowAxis.value_or(lastAxis));
  }

  int side(int axis) const { return axis == lastAxis || axis == rowAxis ? chunkSide : 1; }
  /// The entries along `axis` that are summarised. A broadcast axis has one.
  Formula distinct(int axis) const {
    const Formula all = tensor.shape(axis);
    return spansRows ? select(tensor.stride(axis), all, min(all, 1)) : all;
  }
  Formula along(int axis) const {
    return side(axis) == 1 ? distinct(axis) : ceilDiv(distinct(axis), side(axis));
  }
  /// 0 if a summary would cost more than it can save.
  Formula count(const Formula &pairs) const {
    constexpr int64_t cheap = 1 << 10, most = 1 << 25;
    Formula all = along(lastAxis);
    for (int axis = 0; axis < lastAxis; ++axis)
      all = spansRows ? min(all * along(axis), most + 1) : all * along(axis);
    if (!spansRows)
      return all;
    const int entries = rowAxis ? chunkSide * chunkSide : chunkSide;
    return select(all <= min(4 * pairs / entries + cheap, most), all, 0);
  }

  TensorArgument tensor;
  int lastAxis;
  /// Whether a box may have several rows of the table. Only such a table can be large.
  bool spansRows = false;
  std::optional<int> rowAxis;
  /// Equal for reads that can share a summary.
  std::string name;
};

} // namespace

/// The least and the greatest entry of each chunk, side by side in the workspace.
class TableSummary {
public:
  TableSummary(Plan &plan, attn::ReadRangeOp read, const Formula &pairs)
      : read_(read), chunks_(read), entryBytes_(tile::bytesOf(entryType(read))),
        count_(chunks_.count(pairs)),
        address_(plan.spareWorkspace(chunks_.name, count_ * (2 * entryBytes_))) {}

  void emitLaunch(Plan &plan, const std::string &name) const {
    constexpr int warps = 8;
    const bool takesBits = chunks_.rowAxis && read_.getStored().isInteger(1);
    const int perWarp = takesBits ? bitsLayout.rowStep() : 1;
    KernelBuilder b(plan, name, warps * tile::warpSize, 1, ceilDiv(count_, warps * perWarp));
    const Val first = (b.blockId() * warps + b.warp()) * perWarp;
    b.when(first < b.param32(count_), [&] {
      const Val number =
          takesBits ? min(first + b.lane() / bitsLayout.lanes, b.param32(count_) - 1) : first;
      const Range entries = takesBits ? readBits(b, number) : readColumns(b, number);
      Val word = b.param64(address_) + toI64(number) * (2 * entryBytes_);
      const Range whole = takesBits ? entries
                                    : Range{b.overLanes(entries.low, tile::min),
                                            b.overLanes(entries.high, tile::max)};
      for (const Val &bound : {whole.low, whole.high}) {
        b.scatter(b.splat(bound, perWarp, 1, takesBits ? bitsLayout : columnPerLane),
                  {word, b.boolean(true), 1});
        word = word + entryBytes_;
      }
    });
  }

  bool spansRows() const { return chunks_.spansRows; }
  Val exists(KernelBuilder &b) const { return b.param32(count_) != 0; }
  /// The place along `axis` of the nearest chunk.
  Val chunkOf(KernelBuilder &b, int axis, Val index) const {
    return clamp(index, 0, b.param32(chunks_.distinct(axis)) - 1) / chunks_.side(axis);
  }

  void scan(KernelBuilder &b, ArrayRef<Val> first, ArrayRef<Val> last, Range &range) const {
    const Table table = tableIn(b);
    const int lastAxis = chunks_.lastAxis;
    const Val extent = table.extent(lastAxis);
    const Val row = b.i32(0);
    const Val valid = first.back() < extent && last.back() >= 0 && extent > 0;
    scanFrom(b, 0, row, valid, first, last, range);
    // Reads outside the table give 0.
    Val sticksOut = first.back() < 0 || last.back() >= extent;
    for (int axis = 0; spansRows() && axis < lastAxis; ++axis)
      sticksOut = sticksOut || first[axis] < 0 || last[axis] >= table.extent(axis);
    range.include(select(sticksOut, 0, range.low), select(sticksOut, 0, range.high));
  }

private:
  /// A row for each of four neighbouring chunks, and a column for each row of a chunk.
  static constexpr Layout bitsLayout{tile::warpSize, 8, 1};

  Table tableIn(KernelBuilder &b) const { return {b, read_.getTable(), read_.getStored()}; }

  /// The indices of an entry in a chunk's first row.
  std::vector<Val> locate(KernelBuilder &b, Val number, function_ref<Val(Val)> columnFrom) const {
    const Val perRow = b.param32(chunks_.along(chunks_.lastAxis));
    std::vector<Val> indices(chunks_.lastAxis + 1);
    indices.back() = columnFrom(number % perRow * chunkSide);
    Val row = number / perRow;
    for (int axis = chunks_.lastAxis - 1; axis >= 0; --axis) {
      indices[axis] = row % b.param32(chunks_.along(axis)) * chunks_.side(axis);
      row = row / b.param32(chunks_.along(axis));
    }
    return indices;
  }

  /// `indices`, moved down by `rows` but not out of the table.
  std::vector<Val> below(KernelBuilder &b, std::vector<Val> indices, Val rows) const {
    if (const std::optional<int> axis = chunks_.rowAxis)
      indices[*axis] = min(indices[*axis] + rows, tableIn(b).extent(*axis) - 1);
    return indices;
  }

  /// Of the lane's own column.
  Range readColumns(KernelBuilder &b, Val number) const {
    const Table table = tableIn(b);
    const std::vector<Val> top = locate(b, number, [&](Val column) {
      return min(column + b.lane(), table.extent(chunks_.lastAxis) - 1);
    });
    const Val entry = table.read(top, entryType(read_));
    Range range{entry, entry};
    for (int row = 1; chunks_.rowAxis && row < chunkSide; ++row) {
      const Val next = table.read(below(b, top, row), entryType(read_));
      range.include(next, next);
    }
    return range;
  }

  /// Of whole chunks, in `bitsLayout`.
  Range readBits(KernelBuilder &b, Val number) const {
    const Table table = tableIn(b);
    const std::vector<Val> corner = locate(b, number, std::identity());
    const Val rows = b.broadcast(b.columnIndices(0, chunkSide, bitsLayout),
                                 b.regs(b.i32Type(), bitsLayout.rowStep(), chunkSide, bitsLayout));
    const Val bits = table.readBits(below(b, corner, rows));
    const auto inAnyRow = [&](Val holds) {
      return b.reduce(tile::Reduction::Max, toF32(holds)) > 0;
    };
    return {toI32(!inAnyRow(bits != table.bitsWithin(chunks_.lastAxis, corner.back()))),
            toI32(inAnyRow(bits != 0))};
  }

  /// `row` numbers the chunks of the axes before `axis`. If not `valid`, the box misses the table.
  void scanFrom(KernelBuilder &b, int axis, Val row, Val valid, ArrayRef<Val> first,
                ArrayRef<Val> last, Range &range) const {
    const auto count = [&] { return b.param32(chunks_.along(axis)); };
    const auto forEachChunk = [&](int unrolled, function_ref<void(Val)> visit) {
      if (axis != chunks_.lastAxis && first[axis].value() == last[axis].value())
        visit(chunkOf(b, axis, first[axis]));
      else
        forEachIndex(b, chunkOf(b, axis, first[axis]), chunkOf(b, axis, last[axis]), unrolled,
                     range, visit);
    };
    if (axis == chunks_.lastAxis) {
      const Val start = b.param64(address_) + toI64(row * count()) * (2 * entryBytes_);
      forEachChunk(readsInFlight, [&](Val index) {
        const Val word = start + toI64(index) * (2 * entryBytes_);
        const Type type = entryType(read_);
        range.include(b.read(word, valid, type, type),
                      b.read(word + entryBytes_, valid, type, type));
      });
    } else if (spansRows()) {
      const Val meets = valid && first[axis] < tableIn(b).extent(axis) && last[axis] >= 0;
      forEachChunk(1, [&](Val index) {
        scanFrom(b, axis + 1, row * count() + index, meets, first, last, range);
      });
    } else {
      const Val inner = row * count() + first[axis];
      scanFrom(b, axis + 1, inner, valid && inRange(first[axis], count()), first, last, range);
    }
  }

  mutable attn::ReadRangeOp read_;
  Chunks chunks_;
  int entryBytes_;
  Formula count_, address_;
};

TableRanges::TableRanges(Plan &plan, attn::AttentionOp kernel, const Formula &pairs) {
  for (auto read : kernel.getBounds().getOps<attn::ReadRangeOp>()) {
    const std::string name = Chunks(read).name;
    if (!hasEntryForEachKey(read) || summaries_.contains(name))
      continue;
    const auto summary = std::make_shared<TableSummary>(plan, read, pairs);
    summaries_.emplace(name, summary);
    summary->emitLaunch(plan,
                        kernel.getName().str() + "_summary" + std::to_string(summaries_.size()));
  }
}

std::pair<Val, Val> TableRanges::whole(KernelBuilder &b, attn::ReadRangeOp read) {
  if (entryType(read).isInteger(64))
    return {b.i64(INT64_MIN), b.i64(INT64_MAX)};
  return {b.i32(INT32_MIN), b.i32(INT32_MAX)};
}

std::pair<Val, Val> TableRanges::bound(KernelBuilder &b, attn::ReadRangeOp read,
                                       ArrayRef<Val> first, ArrayRef<Val> last) const {
  const auto found = summaries_.find(Chunks(read).name);
  const TableSummary *summary = found == summaries_.end() ? nullptr : found->second.get();
  const bool countsChunks = summary && summary->spansRows();
  // Each factor is capped, so the product cannot overflow.
  Val volume = b.i64(1);
  for (int axis = 0; axis < std::ssize(first); ++axis) {
    const Val from = countsChunks ? summary->chunkOf(b, axis, first[axis]) : first[axis];
    const Val to = countsChunks ? summary->chunkOf(b, axis, last[axis]) : last[axis];
    volume = min(volume * (toI64(to) - from + 1), largestScan + 1);
  }

  Range range;
  std::tie(range.low, range.high) = whole(b, read);
  const Val isSmall = volume <= largestScan;
  b.when(countsChunks ? isSmall && summary->exists(b) : isSmall, range.variables(), [&] {
    std::swap(range.low, range.high);
    std::vector<Val> indices;
    if (summary)
      summary->scan(b, first, last, range);
    else
      scanTable(b, Table(b, read.getTable(), read.getStored()), indices, first, last, range);
  });
  return {range.low, range.high};
}

} // namespace treadle::templates
