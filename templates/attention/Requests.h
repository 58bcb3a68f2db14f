// Where each request lies, and which request a numbered piece of work belongs to.
#pragma once

#include "templates/attention/Problem.h"

#include <functional>

namespace treadle {

/// Starts and lengths are clamped to their tensors.
struct Request {
  Val index, qStart, qLen, kvStart, kvLen;

  static Request load(KernelBuilder &b, const AttentionProblem &problem, Val index);
};

/// Looks up the page that holds a key, clamped to the cache. Without pages it gives the key's index
/// on the outer axis. The reads start when it is made, and are first needed by `outer`.
class PageLookup {
public:
  PageLookup(KernelBuilder &b, const AttentionProblem &problem, Val request, Val key);

  Val outer() const;
  Variables variables() { return fetched_; }

private:
  KernelBuilder *b_;
  Val unpaged_;
  std::vector<Val> fetched_;
};

/// The work of all requests, numbered in one line. Lengths live on the device, so a warp walks the
/// requests, 32 at a time. Every lane gets the same answers.
class WorkLine {
public:
  /// Gives a request's amount of work, then anything else that `find` should give of it. Its
  /// argument differs between lanes.
  using Measure = std::function<std::vector<Val>(const Request &)>;

  WorkLine(KernelBuilder &b, const AttentionProblem &problem, Measure measure);

  Val total() const { return total_; }

  struct Place {
    Val request;
    Val offset;
    std::vector<Val> details;
  };
  /// `position` is below the total, and never decreases from call to call.
  Place find(Val position);
  Variables variables() { return {firstRequest_, end_, lanes_}; }

private:
  std::vector<Val> measureFrom(Val firstRequest);

  KernelBuilder &b_;
  const AttentionProblem &problem_;
  Measure measure_;
  /// The 32 requests at hand, one in each lane: what was measured, and where its work ends.
  Val firstRequest_;
  std::vector<Val> lanes_;
  Val end_;
  Val total_;
};

} // namespace treadle
