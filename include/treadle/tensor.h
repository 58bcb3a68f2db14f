#pragma once

#include "treadle/export.h"

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>

namespace treadle {

enum class DType : uint8_t { Bool, I8, U8, I16, I32, I64, F16, BF16, F32, F64, E4M3, E5M2 };

TREADLE_API int sizeOf(DType dtype);
/// The spelling in specs and messages: "bf16", "e4m3", "i8".
TREADLE_API std::string_view nameOf(DType dtype);
TREADLE_API std::optional<DType> parseDType(std::string_view name);

/// A view of the caller's memory. Treadle never owns it.
struct Tensor {
  static constexpr int maxRank = 6;
  static constexpr int host = -1;

  void *data = nullptr;
  DType dtype = DType::F32;
  int rank = 0;
  std::array<int64_t, maxRank> shape{};
  std::array<int64_t, maxRank> strides{}; ///< In elements.
  int device = host;                      ///< A CUDA device's ordinal, or `host`.
};

/// One argument of a call. `std::monostate` is an optional argument left out.
using Argument = std::variant<std::monostate, Tensor, int64_t, double, bool>;

} // namespace treadle
