// The most that a formula can give over many calls, by interval arithmetic.
#pragma once

#include "runtime/plan/Plan.h"

#include <optional>
#include <set>

namespace treadle::runtime {

class UpperBound {
public:
  /// By tensor, the greatest size of each axis.
  using Shapes = std::map<std::string, std::vector<int64_t>>;

  /// Both must outlive it. Throws an Error of kind Argument if a shape does not suit the interface.
  UpperBound(const Interface &interface, const Shapes &largest, int sms);

  /// Nothing if the formula grows with something that has no limit.
  std::optional<int64_t> of(const Formula &formula);
  /// The tensors with no limit whose sizes `of` has read.
  const std::set<std::string> &unlimited() const { return unlimited_; }

  /// Its ends may be infinite.
  struct Range {
    long double low;
    long double high;
    /// If it has no end: the tensors whose shapes are the cause.
    std::set<std::string> unlimitedBy{};
  };

private:
  Range rangeOf(const Formula &formula, int depth);
  Range rangeOfInput(size_t index, int depth);

  const Interface &interface_;
  const Shapes &largest_;
  int sms_;
  std::set<std::string> unlimited_;
};

} // namespace treadle::runtime
