#include "templates/attention/parts/Requests.h"

#include "templates/kit/Table.h"

namespace treadle::templates {
namespace {

using tile::warpSize;

/// A request's first row and length in Q ("q") or in K ("kv").
std::pair<Val, Val> extentIn(KernelBuilder &b, const AttentionProblem &problem,
                             const std::string &prefix, Val index) {
  const HeadsTensor &tensor = prefix == "q" ? problem.q : problem.k;
  const Table lengths = Table::ofIndices(b, prefix + "_lens");
  if (tensor.isIndexed())
    return {b.i32(0), b.param32(tensor.outerCount() * tensor.rowCount())};
  if (tensor.isPaged()) {
    const Val capacity = b.param32(select(tensor.outerCount() > 0, problem.pagedCapacity(), 0));
    return {b.i32(0), clamp(lengths.read(index), 0, capacity)};
  }
  const Val rows = b.param32(tensor.rowCount());
  if (tensor.isRagged()) {
    const Table starts = Table::ofIndices(b, prefix + "_starts");
    const Val given = starts.read(index);
    const Val start = clamp(given, 0, rows);
    Val length =
        select(lengths.given(), lengths.read(index), toI64(starts.read(index + 1)) - given);
    if (problem.k.isIndexed()) // With no starts, all tokens are one request.
      length = select(starts.given(), length, toI64(rows));
    return {start, toI32(clamp(length, 0, rows - start))};
  }
  if (prefix == "q")
    return {b.i32(0), rows};
  return {b.i32(0), select(lengths.given(), clamp(lengths.read(index), 0, rows), rows)};
}

/// The lanes whose `ends`, which rise from lane to lane, are at most `position`.
Val lanesUpTo(KernelBuilder &b, Val ends, Val position) {
  return warpSize - leadingZeros(b.ballot(ends <= position));
}

} // namespace

Request Request::load(KernelBuilder &b, const AttentionProblem &problem, Val index) {
  const auto [qStart, qLen] = extentIn(b, problem, "q", index);
  const auto [kvStart, kvLen] = extentIn(b, problem, "kv", index);
  return {index, qStart, qLen, kvStart, kvLen};
}

PageLookup::PageLookup(KernelBuilder &b, const AttentionProblem &problem, Val request, Val key)
    : b_(&b), lastPage_(problem.k.outerCount() - 1),
      unpaged_(problem.k.isRagged() ? b.i32(0) : request), hasTable_(problem.k.isPaged()) {
  if (problem.k.isIndexed())
    fetched_ = {key / problem.pageSize};
  if (hasTable_)
    fetched_ = Table::ofIndices(b, "page_table").fetchIndex({request, key / problem.pageSize});
}

Val PageLookup::outer() const {
  if (!hasTable_)
    return fetched_.empty() ? unpaged_ : fetched_.front();
  const Val page = Table::ofIndices(*b_, "page_table").indexOf(fetched_);
  return clamp(page, 0, b_->param32(lastPage_));
}

Val rowOfKey(const AttentionProblem &problem, Val kvStart, Val key) {
  return problem.k.hasPages() ? key % problem.pageSize : kvStart + key;
}

WorkLine::WorkLine(KernelBuilder &b, const AttentionProblem &problem, Measure measure)
    : b_(b), problem_(problem), measure_(std::move(measure)),
      run_(b.param32(ceilDiv(problem.batch(), warpSize))) {
  const Work first = measureAt(b.lane() * run_);
  details_ = first.details;
  Val amount = first.amount;
  peak_ = first.peak;
  const bool hasPeaks = !peak_.isAbsent();
  b.forRange(1, run_, 1, {amount, hasPeaks ? peak_ : Variables()}, [&](Val next) {
    const Work work = measureAt(b.lane() * run_ + next);
    amount = amount + work.amount;
    if (hasPeaks)
      peak_ = max(peak_, work.peak);
  });
  ofRun_ = amount;
  runEnd_ = total_ = b.shuffle(amount, 0);
  b.when(b.param32(problem.batch()) > 1, {runEnd_, total_, hasPeaks ? peak_ : Variables()}, [&] {
    runEnd_ = b.runningSum(amount);
    total_ = b.shuffle(runEnd_, warpSize - 1);
    if (hasPeaks) // A lane past the batch repeats its last request.
      peak_ = b.overLanes(peak_, tile::max);
  });
  if (hasPeaks) // So that ptxas knows it to be uniform.
    peak_ = b.shuffle(peak_, 0);
  // With longer runs no request is at hand yet.
  firstRequest_ = select(run_ > 1, -warpSize, b.i32(0));
  end_ = select(run_ > 1, 0, runEnd_);
}

void WorkLine::skipTo(Val position) {
  b_.when(run_ > 1, {firstRequest_, end_}, [&] {
    const Val passed = lanesUpTo(b_, runEnd_, position);
    firstRequest_ = passed * run_ - warpSize;
    end_ = select(passed == 0, 0, b_.shuffle(runEnd_, (passed - 1) % warpSize));
  });
}

WorkLine::Work WorkLine::narrowTo(Val index) {
  Val amount = select(index < warpSize, ofRun_, 0);
  b_.when(run_ > 1, {details_, amount}, [&] {
    const Work work = measureAt(index);
    details_ = work.details;
    amount = work.amount;
  });
  const Val lane = index % warpSize;
  for (Val &value : details_)
    value = b_.shuffle(value, lane);
  end_ = b_.shuffle(amount, lane);
  firstRequest_ = index;
  return {end_, details_};
}

WorkLine::Work WorkLine::measureAt(Val index) {
  const Val batch = b_.param32(problem_.batch());
  const Request request = Request::load(b_, problem_, min(index, batch - 1));
  Work work = measure_(request);
  work.amount = select(index < batch, work.amount, 0);
  return work;
}

WorkLine::Place WorkLine::find(Val position) {
  b_.loop(
      variables(), [&] { return b_.ballot(position < end_) == 0; },
      [&] {
        firstRequest_ = firstRequest_ + warpSize;
        const Work work = measureAt(firstRequest_ + b_.lane());
        details_ = work.details;
        const Val before = b_.shuffle(end_, warpSize - 1);
        end_ = before + b_.runningSum(work.amount);
      });
  const Val lane = lanesUpTo(b_, end_, position);
  std::vector<Val> found = details_;
  for (Val &value : found)
    value = b_.shuffle(value, lane);
  return {firstRequest_ + lane, b_.shuffle(end_, lane) - position, found};
}

} // namespace treadle::templates
