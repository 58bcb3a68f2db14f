#include "runtime/Fail.h"
#include "runtime/cuda/ToolLibrary.h"
#include "runtime/cuda/Tools.h"

#include <array>
#include <memory>

namespace treadle {
namespace {

// Declared here because nvJitLink.h binds its names to one minor version of the library.
using Handle = void *;
using Code = int;
constexpr int ptxInput = 2;

std::string nameOf(const ToolLibrary &linker, unsigned major) {
  unsigned minor = 0;
  if (auto *version = linker.library().find<Code(unsigned *, unsigned *)>("nvJitLinkVersion"))
    version(&major, &minor);
  return fmt::format("nvJitLink {}.{}", major, minor);
}

} // namespace

Assembly runNvJitLink(const CudaLibraryFile &library, const std::string &ptx,
                      const std::string &architecture) {
  // nvJitLink 13.0 always passes --compile-only to ptxas, which then drops the instruction (C7504).
  if (ptx.find("setmaxnreg") != std::string::npos)
    fail(ErrorKind::Unsupported,
         "nvJitLink would drop this kernel's setmaxnreg instructions and make it slow; install "
         "ptxas, from the CUDA toolkit or with `pip install nvidia-cuda-nvcc`");
  // Every release of a major version keeps the symbols of its first.
  const ToolLibrary linker(library.path, "nvJitLink", "__nvJitLink",
                           fmt::format("_{}_0", library.major));
  const std::string name = nameOf(linker, library.major);
  const std::string arch = "-arch=" + architecture;
  // Its own cache would start CUDA, which a process that is about to fork must not do.
  std::array<const char *, 3> options{arch.c_str(), "-Xptxas=-v", "-no-cache"};
  Handle handle = nullptr;
  Code code = linker.call("Create", &handle, static_cast<uint32_t>(options.size()), options.data());
  const auto destroy = [&](Handle *created) { linker.call("Destroy", created); };
  const std::unique_ptr<Handle, decltype(destroy)> owner(handle ? &handle : nullptr, destroy);
  if (code == 0)
    code = linker.call("AddData", handle, ptxInput, ptx.c_str(), ptx.size() + 1, "kernel.ptx");
  if (code == 0)
    code = linker.call("Complete", handle);
  std::string cubin = code == 0 ? linker.bytes(handle, "LinkedCubin") : "";
  if (cubin.empty())
    fail(ErrorKind::Unsupported, "{} failed for {} with error {}:\n{}", name, architecture, code,
         handle ? linker.text(handle, "ErrorLog") : "");
  return {std::move(cubin), linker.text(handle, "ErrorLog") + linker.text(handle, "InfoLog"), name};
}

} // namespace treadle
