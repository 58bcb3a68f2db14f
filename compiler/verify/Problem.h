// The size and form of a made-up call.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace treadle {

/// How tensors of heads lie in memory.
enum class Layout : uint8_t {
  Contiguous,
  Padded,     ///< Gaps after every row, head and token, which keep the alignment.
  HeadsFirst, ///< The head axis lies outside the token axis.
  Misaligned, ///< The first element and the strides are only as aligned as one element.
  Scattered,  ///< The last axis is not contiguous.
};

struct Problem {
  int64_t batch = 2;
  /// For a transform, the number of tokens is `batch` times this.
  int64_t qLength = 150;
  int64_t kvLength = 200;
  /// A length for each request, in place of the three above. Those of a dense Q must be equal.
  std::vector<int64_t> qLengths;
  std::vector<int64_t> kvLengths;
  /// Unless the spec pins it.
  int64_t pageSize = 16;
  uint64_t seed = 0;
  /// By argument name, as text: a scalar's value, or the value of every element of a table.
  std::map<std::string, std::string> values;
  Layout layout = Layout::Contiguous;
  /// Index tensors are i64, not i32.
  bool wideIndices = false;
  /// Ragged tensors have unused tokens between requests, and so come with lengths.
  bool gaps = false;
  bool withLse = true;
};

} // namespace treadle
