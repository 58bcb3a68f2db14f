#include "compiler/jit/TuningRecord.h"

#include "runtime/Fail.h"
#include "runtime/KernelSource.h"
#include "runtime/Settings.h"
#include "runtime/support/Files.h"
#include "runtime/support/Hash.h"

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

namespace treadle {
namespace {

constexpr int64_t recordVersion = 1;
constexpr uint64_t maxRecordBytes = 4096;

/// The compiler's build is no part of the name: a good schedule outlives an upgrade.
std::string recordPath(const std::string &directory, const Spec &spec,
                       const CompileRequest &request) {
  const std::string traits = describeTraits(spec.interface(), request.traits);
  const std::array<std::string_view, 3> key{spec.text(), request.target, traits};
  return fmt::format("{}/{}-{}.json", directory, spec.interface().name, hashParts(key));
}

std::string readSchedule(const std::string &path) {
  llvm::Expected<llvm::json::Value> json = llvm::json::parse(readFile(path, maxRecordBytes));
  if (!json)
    fail(ErrorKind::File, "it is not JSON: {}", llvm::toString(json.takeError()));
  const llvm::json::Object *record = json->getAsObject();
  if (!record || record->getInteger("treadle_tuning") != recordVersion)
    fail(ErrorKind::File, "it is not of version {}", recordVersion);
  const std::optional<llvm::StringRef> schedule = record->getString("schedule");
  if (!schedule)
    fail(ErrorKind::File, "it has no schedule");
  return schedule->str();
}

} // namespace

std::string storeTuningRecord(const std::string &directory, const Spec &spec,
                              const CompileRequest &request, const std::string &device,
                              double microseconds) {
  const llvm::json::Value record =
      llvm::json::Object{{"treadle_tuning", recordVersion},
                         {"kernel", spec.interface().name},
                         {"target", request.target},
                         {"traits", describeTraits(spec.interface(), request.traits)},
                         {"schedule", request.schedule},
                         {"device", device},
                         {"microseconds", microseconds}};
  if (const std::error_code error = llvm::sys::fs::create_directories(directory))
    fail(ErrorKind::File, "cannot make the folder {}: {}", directory, error.message());
  std::string path = recordPath(directory, spec, request);
  replaceFile(path, llvm::formatv("{0:2}\n", record).str());
  return path;
}

std::string tunedSchedule(const std::string &directory, const Spec &spec, CompileRequest request) {
  if (directory.empty())
    return {};
  const std::string path = recordPath(directory, spec, request);
  if (!llvm::sys::fs::exists(path))
    return {};
  try {
    request.schedule = readSchedule(path);
    describeSchedule(spec, request);
    return request.schedule;
  } catch (const Error &error) {
    warn(fmt::format("ignoring the tuning record {}: {}", path, error.message()));
    return {};
  }
}

} // namespace treadle
