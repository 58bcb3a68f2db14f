// Elements of a call's arguments in host memory.
#pragma once

#include "runtime/Numeric.h"

#include "llvm/ADT/SmallVector.h"

#include <algorithm>
#include <map>
#include <span>
#include <string>

namespace treadle::compiler {

using NamedArguments = std::map<std::string, Argument, std::less<>>;

using Indices = llvm::SmallVector<int64_t, Tensor::maxRank>;

/// Null if the argument was left out.
inline const Tensor *findTensor(const NamedArguments &arguments, std::string_view name) {
  const auto found = arguments.find(name);
  return found == arguments.end() ? nullptr : std::get_if<Tensor>(&found->second);
}

/// The address at `indices` on the leading axes, and 0 on the others.
inline std::byte *addressOf(const Tensor &tensor, std::span<const int64_t> indices) {
  int64_t offset = 0;
  for (size_t axis = 0; axis < indices.size(); ++axis)
    offset += indices[axis] * tensor.strides[axis];
  return static_cast<std::byte *>(tensor.data) + offset * sizeOf(tensor.dtype);
}

/// The i4 in the low (0) or the high (1) half of a byte.
inline int nibbleOf(std::byte pair, size_t half) {
  const int bits = std::to_integer<int>(pair >> 4 * half) & 15;
  return bits < 8 ? bits : bits - 16;
}

/// Two reals, each rounded and saturated to an i4.
inline std::byte packNibbles(double low, double high) {
  const auto bitsOf = [](double value) {
    return static_cast<int>(std::clamp(roundTo(DType::I8, value), -8.0, 7.0)) & 15;
  };
  return static_cast<std::byte>(bitsOf(low) | bitsOf(high) << 4);
}

/// The first elements of the last axis.
inline void loadRow(const Tensor &tensor, Indices at, std::span<double> row) {
  at.push_back(0);
  for (double &element : row) {
    element = loadElement(tensor.dtype, addressOf(tensor, at));
    ++at.back();
  }
}

/// The same for a tensor whose bytes each hold two i4.
inline void loadNibbles(const Tensor &tensor, Indices at, std::span<double> row) {
  at.push_back(0);
  for (size_t channel = 0; channel < row.size(); ++channel) {
    at.back() = static_cast<int64_t>(channel / 2);
    row[channel] = nibbleOf(*addressOf(tensor, at), channel % 2);
  }
}

inline bool contains(const Tensor &tensor, std::span<const int64_t> indices) {
  for (size_t axis = 0; axis < indices.size(); ++axis)
    if (indices[axis] < 0 || indices[axis] >= tensor.shape[axis])
      return false;
  return true;
}

/// An element of a tensor of integers, saturated to 32 bits.
inline int64_t indexAt(const Tensor &tensor, std::span<const int64_t> indices) {
  return std::clamp<int64_t>(loadInteger(tensor.dtype, addressOf(tensor, indices)), INT32_MIN,
                             INT32_MAX);
}

} // namespace treadle::compiler
