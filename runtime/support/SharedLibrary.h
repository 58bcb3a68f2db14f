// NVIDIA's libraries are opened when first needed, so that Treadle loads on any machine.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace treadle {

struct Settings;

/// Never closed: these libraries leave threads and exit handlers behind.
class SharedLibrary {
public:
  /// Throws an Error of kind Device with the loader's reason.
  explicit SharedLibrary(const std::string &path);

  /// Null if there is no such function.
  template <typename Function>
  Function *find(const char *name) const {
    return reinterpret_cast<Function *>(address(name));
  }

private:
  void *address(const char *name) const;
  void *handle_;
};

struct CudaLibraryFile {
  std::string path;
  int major = 0; ///< The CUDA version in its soname.
};

/// The installed copies of lib<name>.so.{13,12} ("nvJitLink", "nvrtc"), newest first: in a CUDA
/// toolkit, on the loader's path, or in NVIDIA's pip packages. Loads none of them.
std::vector<CudaLibraryFile> findCudaLibraries(const Settings &settings, std::string_view name);

/// The installed copies of a program such as ptxas: in a toolkit, on PATH, or in pip packages.
std::vector<std::string> findCudaPrograms(const Settings &settings, std::string_view name);

} // namespace treadle
