#include "runtime/Fail.h"
#include "runtime/support/Files.h"
#include "tools/treadle/Commands.h"

#include <cstring>
#include <filesystem>

namespace treadle::cli {
namespace {

void writeStream(std::FILE *stream, std::string_view name, std::string_view bytes) {
  if (!stream || std::fwrite(bytes.data(), 1, bytes.size(), stream) != bytes.size() ||
      std::fflush(stream) != 0)
    fail(ErrorKind::File, "cannot write {}: {}", name, std::strerror(errno));
}

bool isStandardOutput(const std::string &path) {
  return path.empty() || path == "-" || path == "/dev/stdout";
}

} // namespace

void print(std::string_view text) { writeStream(stdout, "the output", text); }

bool namesFile(const std::string &path) {
  std::error_code ignored;
  return !isStandardOutput(path) && !std::filesystem::is_other(path, ignored);
}

void writeOutput(const std::string &path, std::string_view bytes) {
  if (isStandardOutput(path))
    return print(bytes);
  if (!namesFile(path)) {
    const std::unique_ptr<std::FILE, int (*)(std::FILE *)> stream(std::fopen(path.c_str(), "wb"),
                                                                  std::fclose);
    return writeStream(stream.get(), path, bytes);
  }
  // Through a link, to keep it.
  std::error_code error;
  const std::filesystem::path real = std::filesystem::canonical(path, error);
  replaceFile(error ? path : real.string(), bytes);
}

} // namespace treadle::cli
