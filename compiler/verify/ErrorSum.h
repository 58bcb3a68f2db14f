#pragma once

#include <algorithm>
#include <cmath>

namespace treadle::compiler {

/// A sum of errors whose signs are independent.
class ErrorSum {
public:
  void add(double bound) {
    total_ += std::abs(bound);
    squares_ += bound * bound;
  }
  double typical() const { return std::sqrt(squares_); }
  /// A rounding error is uniform within its bound, so this is at least 6 standard deviations.
  double bound() const { return std::min(total_, 3.5 * typical()); }

private:
  double total_ = 0;
  double squares_ = 0;
};

} // namespace treadle::compiler
