#include "runtime/Fail.h"
#include "runtime/cuda/Tools.h"
#include "runtime/support/Files.h"
#include "runtime/support/GrowingList.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <filesystem>

namespace treadle {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t maxOutputBytes = uint64_t{256} << 20;

class TemporaryFolder {
public:
  TemporaryFolder() {
    std::error_code error;
    path_ = fs::temp_directory_path(error) / "treadle-XXXXXX";
    if (error || !mkdtemp(path_.data()))
      fail(ErrorKind::Unsupported, "ptxas needs a temporary folder, and none can be made");
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  TemporaryFolder(const TemporaryFolder &) = delete;
  TemporaryFolder &operator=(const TemporaryFolder &) = delete;

  std::string operator/(std::string_view name) const { return fs::path(path_) / name; }

private:
  std::string path_;
};

/// Ours, and a wish for huge pages: they spare ptxas 8,000 page faults, which is 3% of its time.
std::vector<char *> childEnvironment() {
  static char hugePages[] = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1";
  std::vector<char *> variables;
  for (char **variable = environ; variable && *variable; ++variable)
    variables.push_back(*variable);
  const auto setsTunables = [](std::string_view text) {
    return text.starts_with("GLIBC_TUNABLES=");
  };
  if (std::ranges::none_of(variables, setsTunables))
    variables.push_back(hugePages);
  variables.push_back(nullptr);
  return variables;
}

/// Returns what the command printed. Throws, with that text, if it fails.
std::string runCommand(std::vector<std::string> command, const std::string &logPath) {
  std::vector<char *> words;
  words.reserve(command.size() + 1);
  for (std::string &word : command)
    words.push_back(word.data());
  words.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, logPath.c_str(),
                                   O_WRONLY | O_CREAT | O_TRUNC, S_IRUSR | S_IWUSR);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int code = posix_spawn(&child, words.front(), &actions, nullptr, words.data(),
                               childEnvironment().data());
  posix_spawn_file_actions_destroy(&actions);
  if (code != 0)
    fail(ErrorKind::Unsupported, "cannot run {}: {}", command.front(),
         std::generic_category().message(code));

  // If the host program ignores SIGCHLD this still waits, but leaves the status 0. A failure then
  // shows as a missing output file.
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  std::string log = readFile(logPath, maxOutputBytes);
  if (status != 0)
    fail(ErrorKind::Unsupported, "{} failed:\n{}", command.front(), log);
  return log;
}

/// "13.0.88" from "Cuda compilation tools, release 13.0, V13.0.88".
std::string versionIn(std::string_view banner) {
  constexpr std::string_view before = ", V";
  const size_t place = banner.find(before);
  if (place == std::string_view::npos)
    return "";
  banner.remove_prefix(place + before.size());
  return std::string(banner.substr(0, banner.find('\n')));
}

/// Each file is asked once, which saves later compiles a process each.
const std::string &versionOf(const std::string &program, const std::string &logPath) {
  struct Known {
    std::string program;
    fs::file_time_type written;
    std::string version;
  };
  // Never destroyed: other threads may still compile when the process exits.
  static auto *const known = new GrowingList<Known>;
  std::error_code ignored;
  const fs::file_time_type written = fs::last_write_time(program, ignored);
  const auto matches = [&](const Known &other) {
    return other.program == program && other.written == written;
  };
  if (const Known *found = known->find(matches))
    return found->version;
  std::string version = versionIn(runCommand({program, "--version"}, logPath));
  return known->add(std::make_unique<Known>(Known{program, written, std::move(version)}), matches)
      .version;
}

} // namespace

Assembly runPtxas(const std::string &program, int newestMajor, const std::string &ptx,
                  const std::string &architecture) {
  const TemporaryFolder folder;
  const std::string &version = versionOf(program, folder / "log");
  int major = 0;
  std::from_chars(version.data(), version.data() + version.size(), major);
  if (major < 12 || major > newestMajor)
    fail(ErrorKind::Unsupported,
         "{} is version '{}', which is older than CUDA 12 or newer than "
         "the driver",
         program, version);
  const std::string input = folder / "kernel.ptx";
  const std::string output = folder / "kernel.cubin";
  replaceFile(input, ptx);
  std::string log =
      runCommand({program, "-v", "-arch=" + architecture, input, "-o", output}, folder / "log");
  return {readFile(output, maxOutputBytes), std::move(log), "ptxas " + version};
}

} // namespace treadle
