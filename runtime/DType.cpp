#include "treadle/tensor.h"

namespace treadle {
namespace {

struct Description {
  std::string_view name;
  int size;
};

constexpr std::array<Description, 12> descriptions{{{"bool", 1},
                                                    {"i8", 1},
                                                    {"u8", 1},
                                                    {"i16", 2},
                                                    {"i32", 4},
                                                    {"i64", 8},
                                                    {"f16", 2},
                                                    {"bf16", 2},
                                                    {"f32", 4},
                                                    {"f64", 8},
                                                    {"e4m3", 1},
                                                    {"e5m2", 1}}};

} // namespace

int sizeOf(DType dtype) { return descriptions.at(static_cast<size_t>(dtype)).size; }

std::string_view nameOf(DType dtype) { return descriptions.at(static_cast<size_t>(dtype)).name; }

std::optional<DType> parseDType(std::string_view name) {
  for (size_t i = 0; i < descriptions.size(); ++i)
    if (descriptions[i].name == name)
      return static_cast<DType>(i);
  return std::nullopt;
}

} // namespace treadle
