#include "runtime/Settings.h"

#include "runtime/Fail.h"
#include "runtime/support/Text.h"

#include <charconv>
#include <cstdio>
#include <cstdlib>

namespace treadle {
namespace {

constexpr std::array<std::string_view, 3> backendNames{"cuda", "simulator", "reference"};
constexpr std::array<std::string_view, 4> assemblerNames{"auto", "ptxas", "nvjitlink", "driver"};

/// An empty variable counts as unset.
std::string variable(const char *name) {
  const char *value = std::getenv(name);
  return value ? value : "";
}

size_t choose(std::string_view what, std::string_view value,
              std::span<const std::string_view> choices) {
  for (size_t i = 0; i < choices.size(); ++i)
    if (choices[i] == value)
      return i;
  fail(ErrorKind::Argument, "{} must be one of {}, but is '{}'", what, joined(choices, ", "),
       value);
}

template <typename Choice>
std::optional<Choice> choice(const char *name, std::span<const std::string_view> choices) {
  const std::string value = variable(name);
  if (value.empty())
    return std::nullopt;
  return static_cast<Choice>(choose(name, value, choices));
}

bool flag(const char *name) {
  constexpr std::array<std::string_view, 8> offThenOn{"0",   "1",  "false", "true",
                                                      "off", "on", "no",    "yes"};
  return choice<size_t>(name, offThenOn).value_or(0) % 2 == 1;
}

std::optional<uint64_t> megabytes(const char *name) {
  const std::string value = variable(name);
  if (value.empty())
    return std::nullopt;
  uint32_t count = 0;
  const char *end = value.data() + value.size();
  const auto parsed = std::from_chars(value.data(), end, count);
  if (parsed.ec != std::errc() || parsed.ptr != end)
    fail(ErrorKind::Argument, "{} must be a whole number of megabytes, but is '{}'", name, value);
  return uint64_t{count} << 20;
}

std::string findCacheDirectory() {
  if (std::string chosen = variable("TREADLE_CACHE_DIR"); !chosen.empty())
    return chosen;
  if (const std::string caches = variable("XDG_CACHE_HOME"); caches.starts_with('/'))
    return caches + "/treadle";
  const std::string home = variable("HOME");
  return home.empty() ? "" : home + "/.cache/treadle";
}

void printLine(const std::string &line) {
  // One write, so that the lines of several ranks do not mix. A closed stderr is not our failure.
  (void)std::fwrite(line.data(), 1, line.size(), stderr);
}

} // namespace

std::string_view nameOf(Backend backend) { return backendNames.at(static_cast<size_t>(backend)); }

Result<Backend> parseBackend(std::string_view name) {
  return guarded([&] { return static_cast<Backend>(choose("backend", name, backendNames)); });
}

Settings Settings::fromEnvironment() {
  Settings settings;
  settings.backend = choice<Backend>("TREADLE_BACKEND", backendNames);
  settings.target = variable("TREADLE_TARGET");
  settings.cacheDirectory = findCacheDirectory();
  settings.cacheBytes = megabytes("TREADLE_CACHE_MB").value_or(settings.cacheBytes);
  settings.dumpDirectory = variable("TREADLE_DUMP_DIR");
  settings.log = flag("TREADLE_LOG");
  settings.forbidCompiling = flag("TREADLE_FORBID_COMPILING");
  settings.checkValues = flag("TREADLE_CHECK_VALUES");
  settings.assembler =
      choice<AssemblerChoice>("TREADLE_ASSEMBLER", assemblerNames).value_or(settings.assembler);
  if (std::string driver = variable("TREADLE_CUDA_DRIVER"); !driver.empty())
    settings.driverLibrary = std::move(driver);
  settings.cudaDirectory = variable("TREADLE_CUDA_DIR");
  return settings;
}

void Settings::note(std::string_view message) const {
  if (log)
    printLine(fmt::format("treadle: {}\n", message));
}

void warn(std::string_view message) { printLine(fmt::format("treadle: warning: {}\n", message)); }

} // namespace treadle
