#pragma once

#include <fmt/format.h>

namespace treadle {

template <typename Range>
std::string joined(const Range &items, std::string_view separator) {
  std::string text;
  std::string_view before;
  for (const auto &item : items) {
    text += fmt::format("{}{}", before, item);
    before = separator;
  }
  return text;
}

} // namespace treadle
