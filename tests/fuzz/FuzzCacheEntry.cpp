// Whatever lies in the cache's folder, looking it up and listing it agree, and neither throws.
#include "runtime/cache/Cache.h"
#include "runtime/cache/DiskCache.h"
#include "runtime/support/Files.h"
#include "tests/fuzz/Reseal.h"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>

using namespace treadle;

extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  Settings settings;
  settings.cacheDirectory =
      std::filesystem::temp_directory_path() / ("treadle-fuzz-" + std::to_string(getpid()));
  std::filesystem::create_directory(settings.cacheDirectory);

  // Named for the key inside, so that any real entry serves as a seed.
  const std::string_view input(data, size);
  constexpr std::string_view before = R"("key":")";
  const size_t place = input.find(before);
  std::string key(place == std::string_view::npos ? "" : input.substr(place + before.size(), 32));
  if (key.size() != 32 || key.find_first_not_of("0123456789abcdef") != std::string::npos)
    key.assign(32, '0');

  for (const std::string &bytes : {std::string(input), reseal(input)}) {
    replaceFile(settings.cacheDirectory + "/" + key + ".treadle", bytes);
    const bool loads = DiskCache(settings).load(key).has_value();
    if (loads == listCache(settings.cacheDirectory).at(0).damaged)
      std::abort();
  }
  std::filesystem::remove_all(settings.cacheDirectory);
  return 0;
}
