#include "runtime/support/Hash.h"

// Compiled in, so that an installed Treadle does not depend on libxxhash.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <bit>

namespace treadle {

std::array<char, 16> checksum(std::string_view bytes) {
  XXH128_canonical_t canonical;
  XXH128_canonicalFromHash(&canonical, XXH3_128bits(bytes.data(), bytes.size()));
  return std::bit_cast<std::array<char, 16>>(canonical);
}

std::string hashParts(std::span<const std::string_view> parts) {
  std::string digests;
  for (const std::string_view part : parts) {
    const auto digest = checksum(part);
    digests.append(digest.begin(), digest.end());
  }
  constexpr std::string_view digits = "0123456789abcdef";
  std::string hex;
  for (const unsigned char byte : checksum(digests))
    hex += {digits[byte / 16], digits[byte % 16]};
  return hex;
}

} // namespace treadle
