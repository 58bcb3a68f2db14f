#include "templates/attention/Requests.h"

#include "templates/Table.h"

#include <fmt/format.h>

namespace treadle {
namespace {

using tile::warpSize;

/// A request's first row and length in Q ("q") or in K ("kv").
std::pair<Val, Val> extentIn(KernelBuilder &b, const HeadsTensor &tensor, const std::string &prefix,
                             Val index) {
  const Table lengths = Table::ofIndices(b, prefix + "_lens");
  if (tensor.isPaged()) {
    const Val capacity = b.param32("k.shape[0] > 0 ? k.shape[1] * page_table.shape[1] : 0");
    return {b.i32(0), clamp(lengths.read(index), 0, capacity)};
  }
  const Val rows = b.param32(tensor.rowCount());
  if (tensor.isRagged()) {
    const Table starts = Table::ofIndices(b, prefix + "_starts");
    const Val given = starts.read(index);
    const Val start = clamp(given, 0, rows);
    const Val length =
        select(lengths.given(), lengths.read(index), toI64(starts.read(index + 1)) - given);
    return {start, toI32(clamp(length, 0, rows - start))};
  }
  if (prefix == "q")
    return {b.i32(0), rows};
  return {b.i32(0), select(lengths.given(), clamp(lengths.read(index), 0, rows), rows)};
}

/// The sum of `value` over this lane and those below it.
Val runningSum(KernelBuilder &b, Val value) {
  const Val lane = b.lane();
  for (int distance = 1; distance < warpSize; distance *= 2)
    value = value + select(lane >= distance, b.shuffle(value, (lane - distance) % warpSize), 0);
  return value;
}

} // namespace

Request Request::load(KernelBuilder &b, const AttentionProblem &problem, Val index) {
  const auto [qStart, qLen] = extentIn(b, problem.q, "q", index);
  const auto [kvStart, kvLen] = extentIn(b, problem.k, "kv", index);
  return {index, qStart, qLen, kvStart, kvLen};
}

PageLookup::PageLookup(KernelBuilder &b, const AttentionProblem &problem, Val request, Val key)
    : b_(&b), unpaged_(problem.k.isRagged() ? b.i32(0) : request) {
  if (problem.k.isPaged())
    fetched_ = Table::ofIndices(b, "page_table").fetchIndex({request, key / problem.pageSize});
}

Val PageLookup::outer() const {
  if (fetched_.empty())
    return unpaged_;
  const Val page = Table::ofIndices(*b_, "page_table").indexOf(fetched_);
  return clamp(page, 0, b_->param32("k.shape[0] - 1"));
}

WorkLine::WorkLine(KernelBuilder &b, const AttentionProblem &problem, Measure measure)
    : b_(b), problem_(problem), measure_(std::move(measure)), firstRequest_(b.i32(0)),
      lanes_(measureFrom(firstRequest_)), end_(b.shuffle(lanes_.front(), 0)), total_(end_) {
  const Val batch = b.param32(problem.batch());
  b.when(batch > 1, {end_, total_}, [&] {
    end_ = runningSum(b, lanes_.front());
    total_ = b.shuffle(end_, warpSize - 1);
  });
  b.when(batch > warpSize, total_, [&] {
    // Each round would wait for DRAM.
    constexpr int leastPerLine = 16;
    Table::ofIndices(b, "kv_lens").prefetch({warpSize + b.lane() * leastPerLine});
    Val rest = b.materialize(0, total_.type());
    b.forRange(warpSize, batch, warpSize, rest,
               [&](Val first) { rest = rest + measureFrom(first).front(); });
    total_ = total_ + b.shuffle(b.overLanes(rest, tile::operator+), 0);
  });
}

std::vector<Val> WorkLine::measureFrom(Val firstRequest) {
  const Val index = firstRequest + b_.lane();
  const Val batch = b_.param32(problem_.batch());
  const Request request = Request::load(b_, problem_, min(index, batch - 1));
  std::vector<Val> values = measure_(request);
  values.front() = select(index < batch, values.front(), 0);
  return values;
}

WorkLine::Place WorkLine::find(Val position) {
  b_.loop(
      variables(), [&] { return b_.ballot(position < end_) == 0; },
      [&] {
        firstRequest_ = firstRequest_ + warpSize;
        lanes_ = measureFrom(firstRequest_);
        const Val before = b_.shuffle(end_, warpSize - 1);
        end_ = before + runningSum(b_, lanes_.front());
      });
  const Val lane = warpSize - leadingZeros(b_.ballot(end_ <= position));
  std::vector<Val> found;
  for (const Val value : llvm::drop_begin(lanes_))
    found.push_back(b_.shuffle(value, lane));
  return {firstRequest_ + lane, position - b_.shuffle(end_ - lanes_.front(), lane), found};
}

} // namespace treadle
