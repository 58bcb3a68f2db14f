// Where each request lies, and which request a numbered piece of work belongs to.
#pragma once

#include "templates/attention/parts/Problem.h"

#include <functional>

namespace treadle::templates {

/// Starts and lengths are clamped to their tensors.
struct Request {
  Val index, qStart, qLen, kvStart, kvLen;

  Val startOf(Side side) const { return side == Side::Queries ? qStart : kvStart; }
  Val lengthOf(Side side) const { return side == Side::Queries ? qLen : kvLen; }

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
  Formula lastPage_;
  Val unpaged_;
  bool hasTable_;
  std::vector<Val> fetched_;
};

/// A key's index on the row axis of K and V, to go with the outer one.
Val rowOfKey(const AttentionProblem &problem, Val kvStart, Val key);

/// The work of all requests, numbered in one line. Lengths live on the device, so a warp walks the
/// requests, 32 at a time. Every lane gets the same answers.
class WorkLine {
public:
  /// A request's amount of work, and anything that `find` should give of it.
  struct Work {
    Val amount;
    std::vector<Val> details;
    /// If given, `greatestPeak` is the greatest of these. None is negative.
    Val peak;
  };
  /// Its argument differs between lanes.
  using Measure = std::function<Work(const Request &)>;

  WorkLine(KernelBuilder &b, const AttentionProblem &problem, Measure measure);

  Val total() const { return total_; }
  Val greatestPeak() const { return peak_; }
  /// In place of `skipTo`: makes the line one request's work, from position 0, and gives that. Past
  /// the batch there is none.
  Work narrowTo(Val index);

  struct Place {
    Val request;
    /// Of the request's work, from the position on.
    Val remaining;
    std::vector<Val> details;
  };
  /// Spares the first `find` the walk to about there.
  void skipTo(Val position);
  /// `position` is below the total, and never decreases from call to call.
  Place find(Val position);
  Variables variables() { return {firstRequest_, end_, details_}; }

private:
  Work measureAt(Val index);

  KernelBuilder &b_;
  const AttentionProblem &problem_;
  Measure measure_;
  /// For the total, each lane adds up a run of this many requests. Then its run's work, and where
  /// that ends.
  Val run_;
  Val ofRun_, runEnd_;
  /// The 32 requests at hand, one in each lane: its details, and where its work ends.
  Val firstRequest_;
  std::vector<Val> details_;
  Val end_;
  Val total_, peak_;
};

} // namespace treadle::templates
