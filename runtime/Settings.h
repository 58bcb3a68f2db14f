// Defaults that users set in the environment. Nothing else reads a TREADLE_* variable.
#pragma once

#include "treadle/kernel.h"

namespace treadle {

enum class AssemblerChoice : uint8_t { Automatic, Ptxas, NvJitLink, Driver };

struct Settings {
  std::optional<Backend> backend; ///< TREADLE_BACKEND
  std::string target;             ///< TREADLE_TARGET
  /// TREADLE_CACHE_DIR, else treadle/ in $XDG_CACHE_HOME or ~/.cache. Empty for no disk cache.
  std::string cacheDirectory;
  uint64_t cacheBytes = uint64_t{1} << 30; ///< TREADLE_CACHE_MB
  uint64_t memoryCacheBytes = uint64_t{64} << 20;
  std::string dumpDirectory;                              ///< TREADLE_DUMP_DIR
  bool log = false;                                       ///< TREADLE_LOG
  bool forbidCompiling = false;                           ///< TREADLE_FORBID_COMPILING
  bool checkValues = false;                               ///< TREADLE_CHECK_VALUES
  AssemblerChoice assembler = AssemblerChoice::Automatic; ///< TREADLE_ASSEMBLER
  std::string driverLibrary = "libcuda.so.1";             ///< TREADLE_CUDA_DRIVER
  /// TREADLE_CUDA_DIR: if set, the only toolkit searched for ptxas, nvJitLink and NVRTC.
  std::string cudaDirectory;

  /// Throws an Error that names a variable with a bad value. Touches no file.
  static Settings fromEnvironment();

  /// Writes "treadle: message" to stderr if `log` is on.
  void note(std::string_view message) const;
};

/// Writes "treadle: warning: message" to stderr.
void warn(std::string_view message);

} // namespace treadle
