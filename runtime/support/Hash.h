#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>

namespace treadle {

/// XXH3-128, most significant byte first.
std::array<char, 16> checksum(std::string_view bytes);

/// 32 hex digits. Moving bytes from one part to the next changes them.
std::string hashParts(std::span<const std::string_view> parts);

} // namespace treadle
