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

/// The page that holds a key, clamped to the cache. Without pages, the request.
Val outerIndexOfKey(KernelBuilder &b, const AttentionProblem &problem, Val request, Val key);

/// The work of all requests, numbered in one line. Lengths live on the device, so a warp walks the
/// requests, 32 at a time. Every lane gets the same answers.
class WorkLine {
public:
  /// `amount` gives a request's work, as `type`. Its argument differs between lanes.
  WorkLine(KernelBuilder &b, const AttentionProblem &problem, mlir::Type type,
           std::function<Val(const Request &)> amount);

  Val total() const { return total_; }

  struct Place {
    Val request;
    Val offset;
  };
  /// `position` is below the total, and never decreases from call to call.
  Place find(Val position);
  Variables variables() { return {firstRequest_, workBefore_}; }

private:
  Val amountsFrom(Val firstRequest);

  KernelBuilder &b_;
  const AttentionProblem &problem_;
  std::function<Val(const Request &)> amount_;
  Val total_;
  Val firstRequest_;
  Val workBefore_;
};

} // namespace treadle
