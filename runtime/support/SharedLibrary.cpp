#include "runtime/support/SharedLibrary.h"

#include "runtime/Fail.h"
#include "runtime/Settings.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <sstream>

namespace treadle {
namespace {

namespace fs = std::filesystem;
using Folders = std::vector<fs::path>;

void addListedIn(Folders &folders, const char *variable) {
  const char *value = std::getenv(variable);
  std::istringstream list(value ? value : "");
  // Relative entries would make the working directory a source of code.
  for (std::string folder; std::getline(list, folder, ':');)
    if (folder.starts_with('/'))
      folders.emplace_back(folder);
}

/// The shared library or the program that this code is in.
fs::path ownFile() {
  Dl_info self{};
  const bool isKnown = dladdr(reinterpret_cast<void *>(&ownFile), &self) != 0 && self.dli_fname;
  std::error_code error;
  return fs::canonical(isKnown && *self.dli_fname == '/' ? self.dli_fname : "/proc/self/exe",
                       error);
}

/// The site-packages folders that hold this library, or that the active environment has.
Folders pythonPackageFolders() {
  Folders folders;
  for (fs::path folder = ownFile(); folder.has_relative_path(); folder = folder.parent_path())
    if (folder.filename() == "site-packages" || folder.filename() == "dist-packages")
      folders.push_back(folder);
  Folders environments;
  addListedIn(environments, "VIRTUAL_ENV");
  addListedIn(environments, "CONDA_PREFIX");
  for (const fs::path &environment : environments) {
    std::error_code error;
    for (fs::directory_iterator entry(environment / "lib", error), end; !error && entry != end;
         entry.increment(error))
      if (entry->path().filename().string().starts_with("python3"))
        folders.push_back(entry->path() / "site-packages");
  }
  return folders;
}

/// Folders laid out as a toolkit is, with bin/ and lib/ or lib64/.
Folders toolkits(const Settings &settings) {
  if (!settings.cudaDirectory.empty())
    return {settings.cudaDirectory};
  Folders roots;
  for (const char *variable : {"CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"})
    addListedIn(roots, variable);
  roots.insert(roots.end(), {"/usr/local/cuda", "/opt/cuda"});
  // Where the set-up script puts NVIDIA's packages on a machine with no toolkit.
  if (const fs::path own = ownFile(); !own.empty())
    roots.push_back(own.parent_path().parent_path() / "cuda");
  for (const fs::path &packages : pythonPackageFolders())
    for (const char *package : {"nvidia/cu13", "nvidia/cuda_nvcc", "nvidia/nvjitlink",
                                "nvidia/cuda_nvrtc", "triton/backends/nvidia"})
      roots.push_back(packages / package);
  return roots;
}

/// Each file once, however many links lead to it.
std::vector<std::string> filesIn(const Folders &folders, std::string_view name, int permission) {
  std::vector<std::string> files;
  for (const fs::path &folder : folders) {
    const fs::path file = folder / name;
    const auto isSame = [&](const std::string &earlier) {
      std::error_code error;
      return fs::equivalent(earlier, file, error);
    };
    if (access(file.c_str(), permission) == 0 && std::ranges::none_of(files, isSame))
      files.push_back(file);
  }
  return files;
}

} // namespace

SharedLibrary::SharedLibrary(const std::string &path)
    : handle_(dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
  if (!handle_)
    throw Error(ErrorKind::Device, dlerror());
}

void *SharedLibrary::address(const char *name) const { return dlsym(handle_, name); }

std::vector<CudaLibraryFile> findCudaLibraries(const Settings &settings, std::string_view name) {
  Folders folders;
  for (const fs::path &root : toolkits(settings))
    folders.insert(folders.end(), {root / "lib64", root / "lib"});
  if (settings.cudaDirectory.empty()) {
    addListedIn(folders, "LD_LIBRARY_PATH");
    folders.insert(folders.end(), {"/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu",
                                   "/usr/lib64", "/usr/lib", "/usr/local/lib"});
  }
  std::vector<CudaLibraryFile> libraries;
  for (const int major : {13, 12})
    for (std::string &path : filesIn(folders, fmt::format("lib{}.so.{}", name, major), R_OK))
      libraries.push_back({std::move(path), major});
  return libraries;
}

std::vector<std::string> findCudaPrograms(const Settings &settings, std::string_view name) {
  Folders folders;
  for (const fs::path &root : toolkits(settings))
    folders.push_back(root / "bin");
  if (settings.cudaDirectory.empty())
    addListedIn(folders, "PATH");
  return filesIn(folders, name, X_OK);
}

} // namespace treadle
