#include "templates/attention/decode/SplitMerge.h"

#include "templates/attention/parts/Epilogue.h"

namespace treadle::templates {
namespace {

constexpr Layout rowLayout = PartRows::layout;
constexpr int smallGroup = 3;

int columnsOf(const AttentionProblem &problem, const WarpTiling &schedule) {
  return roundUp(schedule.channelsPerWarp(problem) * schedule.valueWarps, rowLayout.columnStep());
}

} // namespace

SplitMerge::SplitMerge(KernelBuilder &b, const Team &team, const Worker &worker,
                       const AttentionProblem &problem, const WarpTiling &schedule)
    : b_(b), team_(team), worker_(worker), problem_(problem), schedule_(schedule),
      kinds_(problem.op.keyReductions()), columns_(columnsOf(problem, schedule)),
      format_(b, problem),
      warps_(select(worker.isWholeBlock, team.count(), b.i32(1)) * schedule.warps()) {
  const int rows = schedule.keyWarps * schedule.rows;
  for (int i = 0; i < team.count(); ++i) {
    b.reuseShared(0);
    const auto alloc = [&](int columns) {
      return team.allocIn(i == 0 ? team.index() : 1 - team.index(), b.f32Type(), rows, columns);
    };
    shares_.push_back({alloc(columns_), alloc(1), alloc(1)});
    for (size_t term = 0; term < kinds_.size(); ++term)
      shares_.back().terms.push_back(alloc(1));
  }
  const Formula workers = b.blocks() * team.count();
  parts_ = b.param64(b.plan().workspace("parts", workers * (2 * schedule.rows) * format_.bytes()));
  arrivals_ = b.param64(b.plan().counters("arrivals", workers * (4 * schedule.warps())));
  // The first arrival would otherwise wait for DRAM, and so would the read of a top and a sum,
  // which fill only part of a sector.
  const Val row = worker.index * (2 * schedule.rows) + team.thread();
  b.prefetch(parts_ + row * format_.bytes() + format_.topOffset(),
             team.thread() < 2 * schedule.rows);
  b.prefetch(arrivals_ + worker.index * (4 * warps_), team.thread() == 0);
}

/// As many as registers allow, because each round waits for L2. An H100 splits each of 8 heads in
/// at most 33, which is two rounds of 17.
int SplitMerge::rowsPerRound() const { return 2176 / columns_; }

Partial SplitMerge::mergeWarps(Val row, int teams) {
  std::vector<Partial> parts;
  for (const Partial &share : llvm::ArrayRef(shares_).take_front(teams)) {
    for (int warp = 0; warp < schedule_.keyWarps; ++warp) {
      const auto load = [&](Val buffer) {
        return b_.load(
            b_.viewRows(b_.viewRows(buffer, warp * schedule_.rows, schedule_.rows), row, 1),
            rowLayout);
      };
      parts.push_back({load(share.values), load(share.top), load(share.sum)});
      llvm::transform(share.terms, std::back_inserter(parts.back().terms), load);
    }
  }
  return merge(parts, kinds_);
}

/// A worker has two places: for a tile that it starts and others go on with, and for one that it
/// goes on with.
Val SplitMerge::rowAddress(Val worker, Val row, Val starter) {
  const Val place = 2 * worker + toI32(worker == starter);
  return parts_ + (place * schedule_.rows + row) * format_.bytes();
}

/// Each lane reads every top and sum, which is sooner done than passing them between lanes.
Partial SplitMerge::mergeSmallGroup(Val row, const Splits &group, Val starter) {
  std::vector<Partial> parts;
  parts.reserve(smallGroup);
  for (int i = 0; i < smallGroup; ++i)
    parts.push_back(
        format_.load(rowAddress(group.worker(i), row, starter), i < group.count, 1, columns_));
  return merge(parts, kinds_);
}

Partial SplitMerge::mergeGroup(Val row, const Splits &group, Val starter) {
  const int bytes = format_.topOffset();
  const tile::RegsType values = b_.regs(b_.f32Type(), 1, columns_, rowLayout);
  const tile::RegsType onePerLane =
      b_.regs(b_.f32Type(), tile::warpSize, 1, {tile::warpSize, 1, 1});
  Partial all{b_.broadcast(0.0, values), b_.f32(hidden), b_.f32(0)};
  for (const attn::KeyReduction kind : kinds_)
    all.terms.push_back(b_.f32(identityOf(kind)));
  const auto countFrom = [&](Val first) { return min(group.count - first, rowsPerRound()); };
  // Each lane weighs one split. Its top and sum are read ahead of the round, where ptxas would read
  // them last, although they are needed first.
  Val ownTop, ownSum;
  const auto ownWord = [&](Val first, int offset) {
    const Val own = rowAddress(group.worker(first + b_.lane()), row, starter);
    return b_.element(b_.gather({own + offset, b_.lane() < countFrom(first), 1}, onePerLane));
  };
  const auto readOwn = [&](Val first) {
    ownTop = ownWord(first, bytes);
    ownSum = ownWord(first, format_.sumOffset());
  };
  readOwn(b_.i32(0));
  b_.forRange(0, group.count, rowsPerRound(), {all.variables(), ownTop, ownSum}, [&](Val first) {
    const Val count = countFrom(first);
    const Val top = select(b_.lane() < count, ownTop, hidden);
    const Val second = rowAddress(group.worker(first + 1), row, starter);
    const Val stride = toI64(group.stride * (2 * schedule_.rows * format_.bytes()));
    std::vector<Val> rows;
    for (int i = 0; i < rowsPerRound(); ++i) {
      const Val address =
          i == 0 ? rowAddress(group.worker(first), row, starter) : second + (i - 1) * stride;
      rows.push_back(b_.gather({address, i < count, bytes / 4}, values));
    }

    const Val newTop = max(all.top, b_.overLanes(top, tile::max));
    const Val earlier = weightOf(all.top, newTop);
    const Val weight = weightOf(top, newTop);
    all.values = all.values * earlier;
    all.top = newTop;
    all.sum = fma(all.sum, earlier, b_.overLanes(ownSum * weight, tile::operator+));
    for (const auto [term, kind] : llvm::enumerate(kinds_)) {
      const Val own =
          select(b_.lane() < count, reweigh(kind, ownWord(first, format_.termOffset(term)), weight),
                 identityOf(kind));
      const Val ofRound = kind == attn::KeyReduction::Max ? b_.overLanes(own, tile::max)
                                                          : b_.overLanes(own, tile::operator+);
      all.terms[term] = combine(kind, reweigh(kind, all.terms[term], earlier), ofRound);
    }
    for (int i = 0; i < rowsPerRound(); ++i)
      all.values = fma(rows[i], b_.shuffle(weight, i), all.values);
    const Val next = first + rowsPerRound();
    b_.when(next < group.count, {ownTop, ownSum}, [&] { readOwn(next); });
  });
  const tile::RegsType single = values.withColumns(1, 1);
  Partial merged{all.values, b_.broadcast(all.top, single), b_.broadcast(all.sum, single)};
  for (const Val &term : all.terms)
    merged.terms.push_back(b_.broadcast(term, single));
  return merged;
}

void SplitMerge::storeShare(const WarpAttention &attention, const Partial &share, Val rows) {
  const tile::RegsType type = share.values.regs();
  const Val valid = b_.rowIndices(attention.firstRow(), type.getRows(), fragment) < rows;
  const auto place = [&](Val buffer) {
    return b_.viewRows(buffer, attention.keyWarp() * schedule_.rows + attention.firstRow(),
                       type.getRows());
  };
  b_.store(
      share.values,
      b_.viewColumns(place(shares_.front().values), attention.firstChannel(), type.getColumns()),
      valid);
  b_.when(attention.firstChannel() == 0, [&] {
    b_.store(share.top, place(shares_.front().top));
    b_.store(share.sum, place(shares_.front().sum));
    for (const auto [term, buffer] : llvm::zip_equal(share.terms, shares_.front().terms))
      b_.store(term, place(buffer));
  });
}

void SplitMerge::syncWorker() {
  if (team_.count() == 1)
    team_.sync();
  else
    b_.when(worker_.isWholeBlock, [&] { b_.syncBlock(); }, [&] { team_.sync(); });
}

void SplitMerge::finish(const QueryTile &tile, const WarpAttention &attention, const Partial &share,
                        Splits splits, Val index) {
  const Val tokens = min(tile.endToken(problem_) - tile.firstToken, schedule_.rows + 1);
  const Val rows = min(tokens * tile.pack - tile.firstSlot, schedule_.rows);
  storeShare(attention, share, rows);
  syncWorker();
  mergeLevels(tile, rows, splits, index);
  syncWorker();
}

void SplitMerge::mergeLevels(const QueryTile &tile, Val rows, Splits splits, Val index) {
  const int groupSize = 2 * rowsPerRound();
  const Val warp = select(worker_.isWholeBlock, b_.warp(), team_.warp());

  // At each level this warp makes the part with `index` among `splits` from the parts in `group`,
  // or at first from shared memory.
  Splits group{splits.first, b_.i32(0), splits.stride};
  const auto makeRow = [&](Val row) {
    const Val zero = b_.splat(0.0, 1, 1, rowLayout);
    Partial part{b_.splat(0.0, 1, columns_, rowLayout), zero, zero,
                 std::vector(kinds_.size(), zero)};
    const auto fromShared = [&] {
      if (team_.count() == 1)
        part = mergeWarps(row, 1);
      else
        b_.when(
            worker_.isWholeBlock, part.variables(), [&] { part = mergeWarps(row, team_.count()); },
            [&] { part = mergeWarps(row, 1); });
    };
    const auto fromWorkspace = [&] {
      b_.when(
          group.count <= smallGroup, part.variables(),
          [&] { part = mergeSmallGroup(row, group, splits.first); },
          [&] { part = mergeGroup(row, group, splits.first); });
    };
    b_.when(group.count == 0, part.variables(), fromShared, fromWorkspace);
    b_.when(
        splits.count == 1, [&] { writeResult(b_, problem_, tile, tile.rows(problem_, row), part); },
        [&] {
          format_.store(part, rowAddress(splits.worker(index), row, splits.first),
                        b_.boolean(true));
        });
  };
  b_.doWhile({index, splits.count, splits.stride, group.variables()}, [&] {
    b_.forRange(warp, rows, warps_, {}, makeRow);
    const Val leader = index / groupSize * groupSize;
    group = {splits.worker(leader), min(splits.count - leader, groupSize), splits.stride};
    Val goesOn = splits.count > 1;
    b_.syncWarp();
    b_.when(group.count > 1, goesOn, [&] {
      // No other group, at any level, has this worker as its second.
      const Val counter = arrivals_ + 4 * (group.worker(1) * warps_ + warp);
      goesOn = b_.count(counter, group.count, true) == group.count - 1;
    });
    index = index / groupSize;
    splits = {splits.first, ceilDiv(splits.count, groupSize), splits.stride * groupSize};
    return goesOn;
  });
}

} // namespace treadle::templates
