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

Val outerIndexOfKey(KernelBuilder &b, const AttentionProblem &problem, Val request, Val key) {
  if (!problem.k.isPaged())
    return problem.k.isRagged() ? b.i32(0) : request;
  return b.map([&] {
    const Val page = Table::ofIndices(b, "page_table").read({request, key / problem.pageSize});
    return clamp(page, 0, b.param32("k.shape[0] - 1"));
  });
}

WorkLine::WorkLine(KernelBuilder &b, const AttentionProblem &problem, mlir::Type type,
                   std::function<Val(const Request &)> amount)
    : b_(b), problem_(problem), amount_(std::move(amount)), total_(b.materialize(0, type)),
      firstRequest_(b.i32(0)), workBefore_(total_) {
  b.forRange(0, b.param32(problem.batch()), warpSize, total_,
             [&](Val first) { total_ = total_ + amountsFrom(first); });
  total_ = b.shuffle(runningSum(b, total_), warpSize - 1);
}

Val WorkLine::amountsFrom(Val firstRequest) {
  const Val index = firstRequest + b_.lane();
  const Val batch = b_.param32(problem_.batch());
  return select(index < batch, amount_(Request::load(b_, problem_, min(index, batch - 1))), 0);
}

WorkLine::Place WorkLine::find(Val position) {
  Val start = workBefore_;
  Val end = workBefore_;
  b_.loop(
      {variables(), start, end},
      [&] {
        const Val amount = amountsFrom(firstRequest_);
        end = workBefore_ + runningSum(b_, amount);
        start = end - amount;
        return b_.ballot(position < end) == 0;
      },
      [&] {
        workBefore_ = b_.shuffle(end, warpSize - 1);
        firstRequest_ = firstRequest_ + warpSize;
      });
  const Val lane = warpSize - leadingZeros(b_.ballot(end <= position));
  return {firstRequest_ + lane, position - b_.shuffle(start, lane)};
}

} // namespace treadle
