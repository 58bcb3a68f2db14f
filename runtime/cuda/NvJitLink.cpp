#include "runtime/Fail.h"
#include "runtime/cuda/Tools.h"

#include <array>
#include <memory>

namespace treadle {
namespace {

// Declared here because nvJitLink.h binds its names to one minor version of the library.
using Handle = void *;
using Code = int;
constexpr int ptxInput = 2;

class NvJitLink {
public:
  explicit NvJitLink(const CudaLibraryFile &file) : library_(file.path), major_(file.major) {}

  template <typename... Args>
  Code call(std::string_view name, Args... args) const {
    // Every release of a major version keeps the symbols of its first.
    const std::string symbol = fmt::format("__nvJitLink{}_{}_0", name, major_);
    auto *function = library_.find<Code(Args...)>(symbol.c_str());
    if (!function)
      fail(ErrorKind::Unsupported, "nvJitLink lacks {}", symbol);
    return function(args...);
  }

  /// `what` is "InfoLog", "ErrorLog" or "LinkedCubin".
  std::string output(Handle handle, const std::string &what) const {
    size_t size = 0;
    if (call("Get" + what + "Size", handle, &size) != 0 || size == 0)
      return "";
    std::string bytes(size, '\0');
    return call("Get" + what, handle, bytes.data()) == 0 ? bytes : "";
  }

  std::string log(Handle handle, const std::string &what) const {
    const std::string text = output(handle, what);
    return text.substr(0, text.find('\0'));
  }

  std::string name() const {
    unsigned major = major_;
    unsigned minor = 0;
    if (auto *version = library_.find<Code(unsigned *, unsigned *)>("nvJitLinkVersion"))
      version(&major, &minor);
    return fmt::format("nvJitLink {}.{}", major, minor);
  }

private:
  SharedLibrary library_;
  int major_;
};

} // namespace

Assembly runNvJitLink(const CudaLibraryFile &library, const std::string &ptx,
                      const std::string &architecture) {
  // nvJitLink 13.0 always passes --compile-only to ptxas, which then drops the instruction (C7504).
  if (ptx.find("setmaxnreg") != std::string::npos)
    fail(ErrorKind::Unsupported,
         "nvJitLink would drop this kernel's setmaxnreg instructions and make it slow; install "
         "ptxas, from the CUDA toolkit or with `pip install nvidia-cuda-nvcc`");
  const NvJitLink linker(library);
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
  std::string cubin = code == 0 ? linker.output(handle, "LinkedCubin") : "";
  if (cubin.empty())
    fail(ErrorKind::Unsupported, "{} failed for {} with error {}:\n{}", linker.name(), architecture,
         code, handle ? linker.log(handle, "ErrorLog") : "");
  return {std::move(cubin), linker.log(handle, "ErrorLog") + linker.log(handle, "InfoLog"),
          linker.name()};
}

} // namespace treadle
