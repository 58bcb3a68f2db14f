#include "templates/attention/SplitMerge.h"

#include "templates/attention/Epilogue.h"
#include "templates/attention/Templates.h"

#include <fmt/format.h>

#include <limits>

namespace treadle {
namespace {

/// A warp holds one row.
constexpr Layout rowLayout{tile::warpSize, tile::warpSize, 4};
constexpr double noTop = -std::numeric_limits<double>::infinity();

int columnsOf(const AttentionProblem &problem, const WarpTiling &schedule) {
  return roundUp(channelsPerWarp(problem, schedule) * schedule.valueWarps, rowLayout.columnStep());
}

/// A row in the workspace is its values, then its top and its sum, padded.
int valueBytes(const AttentionProblem &problem) {
  return 4 * roundUp(problem.v.dim, rowLayout.run);
}
int rowBytes(const AttentionProblem &problem) { return roundUp(valueBytes(problem) + 8, 32); }

} // namespace

int SplitMerge::sharedBytes(const AttentionProblem &problem, const WarpTiling &schedule) {
  const int rows = schedule.keyWarps * schedule.rows;
  return sharedBytesOf(rows, columnsOf(problem, schedule), 4) + 2 * sharedBytesOf(rows, 1, 4);
}

SplitMerge::SplitMerge(KernelBuilder &b, const AttentionProblem &problem,
                       const WarpTiling &schedule)
    : b_(b), problem_(problem), schedule_(schedule), columns_(columnsOf(problem, schedule)) {
  const int rows = schedule.keyWarps * schedule.rows;
  b.reuseShared(0);
  shares_ = {b.alloc(b.f32Type(), rows, columns_), b.alloc(b.f32Type(), rows, 1),
             b.alloc(b.f32Type(), rows, 1)};
  const std::string blocks = b.kernel().getBlocks().str();
  b.kernel().setWorkspaceBytes(
      fmt::format("({}) * {}", blocks, 2 * schedule.rows * rowBytes(problem)));
  b.kernel().setCounterBytes(fmt::format("({}) * {}", blocks, 4 * schedule.warps()));
}

void SplitMerge::forEachRow(const QueryTile &tile, llvm::function_ref<void(Val)> body) {
  const Val tokens = min(tile.request.qLen - tile.firstToken, schedule_.rows + 1);
  const Val rows = min(tokens * tile.pack - tile.firstSlot, schedule_.rows);
  b_.forRange(b_.warp(), rows, schedule_.warps(), {}, body);
}

Partial SplitMerge::mergeWarps(Val row) {
  std::vector<Partial> parts;
  for (int warp = 0; warp < schedule_.keyWarps; ++warp) {
    const auto load = [&](Val buffer) {
      return b_.load(b_.viewRows(buffer, warp * schedule_.rows + row, 1), rowLayout);
    };
    parts.push_back({load(shares_.values), load(shares_.top), load(shares_.sum)});
  }
  return merge(b_, parts);
}

/// A block has two places: for a tile that it starts and others go on with, and for one that it
/// goes on with.
std::array<GlobalRows, 3> SplitMerge::inWorkspace(Val block, Val row, const Splits &splits,
                                                  Val valid) {
  const Val place = 2 * block + toI32(block == splits.first);
  const Val address =
      b_.param64("$workspace") + toI64(place * schedule_.rows + row) * rowBytes(problem_);
  const int bytes = valueBytes(problem_);
  return {
      {{address, valid, bytes / 4}, {address + bytes, valid, 1}, {address + bytes + 4, valid, 1}}};
}

Partial SplitMerge::mergeSplits(Val row, const Splits &splits) {
  // As many as registers allow, because each round waits for L2.
  const int perRound = 2048 / columns_;
  const tile::RegsType values = b_.regs(b_.f32Type(), 1, columns_, rowLayout);
  const tile::RegsType single = values.withColumns(1, 1);
  Partial all{b_.broadcast(0.0, values), b_.broadcast(noTop, single), b_.broadcast(0.0, single)};
  b_.forRange(0, splits.count, perRound, all.variables(), [&](Val first) {
    std::vector<Partial> parts{all};
    for (int i = 0; i < perRound; ++i) {
      const Val valid = first + i < splits.count;
      const auto source =
          inWorkspace(splits.first + (first + i) * splits.stride, row, splits, valid);
      parts.push_back({b_.gather(source[0], values),
                       select(valid, b_.gather(source[1], single), noTop),
                       b_.gather(source[2], single)});
    }
    all = merge(b_, parts);
  });
  return all;
}

void SplitMerge::finish(const QueryTile &tile, const WarpAttention &attention, const Partial &share,
                        const Splits &splits) {
  const tile::RegsType type = share.values.regs();
  const auto place = [&](Val buffer) {
    return b_.viewRows(buffer, attention.keyWarp() * schedule_.rows + attention.firstRow(),
                       type.getRows());
  };
  b_.store(share.values,
           b_.viewColumns(place(shares_.values), attention.firstChannel(), type.getColumns()));
  b_.when(attention.firstChannel() == 0, [&] {
    b_.store(share.top, place(shares_.top));
    b_.store(share.sum, place(shares_.sum));
  });
  b_.syncBlock();

  const Val isSplit = splits.count > 1;
  Val isLast = b_.boolean(true);
  b_.when(isSplit, isLast, [&] {
    forEachRow(tile, [&](Val row) {
      const Partial part = mergeWarps(row);
      const auto target = inWorkspace(b_.blockId(), row, splits, b_.boolean(true));
      b_.scatter(part.values, target[0]);
      b_.scatter(part.top, target[1]);
      b_.scatter(part.sum, target[2]);
    });
    const Val counter =
        b_.param64("$counters") + 4 * (splits.first * schedule_.warps() + b_.warp());
    isLast = b_.count(counter, splits.count, true) == splits.count - 1;
  });
  b_.when(isLast, [&] {
    forEachRow(tile, [&](Val row) {
      Partial whole = mergeWarps(row);
      b_.when(isSplit, whole.variables(), [&] { whole = mergeSplits(row, splits); });
      writeResult(b_, problem_, tile, tile.rows(problem_, row), whole);
    });
  });
  b_.syncBlock();
}

} // namespace treadle
