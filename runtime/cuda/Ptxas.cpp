#include "runtime/Fail.h"
#include "runtime/cuda/Install.h"
#include "runtime/cuda/Tools.h"
#include "runtime/support/Files.h"
#include "runtime/support/GrowingList.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <filesystem>

namespace treadle::runtime {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t maxOutputBytes = uint64_t{256} << 20;

/// A file with no name, so that nothing is left behind however this process ends.
class MemoryFile {
public:
  explicit MemoryFile(std::string_view bytes = {}) {
    // If the host program has closed a standard stream, its number is the first to be handed out.
    const int first = memfd_create("treadle", MFD_CLOEXEC);
    descriptor_ = first < 0 ? first : fcntl(first, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    const int code = descriptor_ < 0 ? errno : writeAll(descriptor_, bytes);
    close(first);
    if (code != 0) {
      close(descriptor_);
      fail(ErrorKind::Unsupported, "cannot make a file in memory for ptxas: {}",
           std::generic_category().message(code));
    }
  }
  ~MemoryFile() { close(descriptor_); }
  MemoryFile(const MemoryFile &) = delete;
  MemoryFile &operator=(const MemoryFile &) = delete;

  int descriptor() const { return descriptor_; }
  /// In this process, and in a child that inherits the descriptor.
  std::string path() const { return fmt::format("/proc/self/fd/{}", descriptor_); }
  std::string read() const { return readFile(path(), maxOutputBytes); }

private:
  int descriptor_;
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

std::string describeEnd(int status) {
  if (!WIFSIGNALED(status))
    return fmt::format("failed with exit status {}", WEXITSTATUS(status));
  const int signal = WTERMSIG(status);
  const char *name = sigabbrev_np(signal);
  return fmt::format("was killed by signal {}{}", signal,
                     name ? fmt::format(" (SIG{})", name) : "");
}

/// Returns what the command printed. Throws, with that text, if it fails.
std::string runCommand(std::vector<std::string> command,
                       std::initializer_list<int> inheritedFiles = {}) {
  std::vector<char *> words;
  words.reserve(command.size() + 1);
  for (std::string &word : command)
    words.push_back(word.data());
  words.push_back(nullptr);

  const MemoryFile printed;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO})
    posix_spawn_file_actions_adddup2(&actions, printed.descriptor(), stream);
  // A copy onto itself keeps a descriptor open in this child alone.
  for (const int file : inheritedFiles)
    posix_spawn_file_actions_adddup2(&actions, file, file);
  pid_t child = 0;
  const int code = posix_spawn(&child, words.front(), &actions, nullptr, words.data(),
                               childEnvironment().data());
  posix_spawn_file_actions_destroy(&actions);
  if (code != 0)
    fail(ErrorKind::Unsupported, "cannot run {}: {}", command.front(),
         std::generic_category().message(code));

  // If the host program ignores SIGCHLD this still waits, but leaves the status 0. A failure then
  // shows as an empty output file.
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  std::string log = printed.read();
  if (status != 0)
    fail(ErrorKind::Unsupported, "{} {}{}{}", command.front(), describeEnd(status),
         log.empty() ? "" : ":\n", log);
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
const std::string &versionOf(const std::string &program) {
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
  std::string version = versionIn(runCommand({program, "--version"}));
  return known->add(std::make_unique<Known>(Known{program, written, std::move(version)}), matches)
      .version;
}

} // namespace

Assembly runPtxas(const std::string &program, int newestMajor, const std::string &ptx,
                  const std::string &architecture) {
  const std::string &version = versionOf(program);
  int major = 0;
  std::from_chars(version.data(), version.data() + version.size(), major);
  if (major < 12 || major > newestMajor)
    fail(ErrorKind::Unsupported,
         "{} is version '{}', which is older than CUDA 12 or newer than the driver\nhint: {}",
         program, version, howToInstall("nvidia-cuda-nvcc"));
  const MemoryFile input(ptx);
  const MemoryFile output;
  std::vector<std::string> command{program,      "-v", "-arch=" + architecture,
                                   input.path(), "-o", output.path()};
  // A module's entries are then optimised side by side.
  if (major >= 13)
    command.emplace_back("--split-compile=4");
  std::string log = runCommand(command, {input.descriptor(), output.descriptor()});
  std::string cubin = output.read();
  if (cubin.empty())
    fail(ErrorKind::Unsupported, "{} wrote no code:\n{}", program, log);
  return {std::move(cubin), std::move(log), "ptxas " + version};
}

} // namespace treadle::runtime
