// The launches of one call, and the scratch memory that they share.
#pragma once

#include "templates/kit/Formula.h"

#include "mlir/IR/BuiltinOps.h"

#include <map>
#include <optional>

namespace treadle::templates {

class Plan {
public:
  /// Each KernelBuilder adds a launch to `module`.
  explicit Plan(mlir::ModuleOp module) : module_(module) {}

  mlir::ModuleOp module() const { return module_; }
  /// The address of a buffer that overlaps no other, and is aligned to 16 bytes. A name that was
  /// used before gives the same buffer. It holds anything at the start of a call.
  Formula workspace(const std::string &name, const Formula &bytes) {
    return workspace_.reserve(name, bytes);
  }
  /// Likewise, but a caller's workspace may lack the room. The runtime then uses its own.
  Formula spareWorkspace(const std::string &name, const Formula &bytes);
  /// A contiguous tensor in such a buffer. It takes no room in calls where `isNeeded` is 0.
  TensorArgument tensor(const std::string &name, int itemBytes, const std::vector<Formula> &shape,
                        const Formula &isNeeded = 1);
  /// A buffer that starts as zeros, and that the launches must leave so.
  Formula counters(const std::string &name, const Formula &bytes) {
    return counters_.reserve(name, bytes);
  }
  /// The launches that `addLaunches` adds are left out of calls in which `condition` is 0.
  void when(const Formula &condition, llvm::function_ref<void()> addLaunches);
  /// How many of its `blocks` a launch that is added now starts.
  Formula started(const Formula &blocks) const {
    return condition_ ? select(*condition_, blocks, 0) : blocks;
  }
  /// Records the sizes in the last launch.
  void finish();

private:
  struct Arena {
    Formula base;
    std::optional<Formula> bytes;
    std::map<std::string, Formula> buffers;

    Formula reserve(const std::string &name, const Formula &size);
  };

  mlir::ModuleOp module_;
  Arena workspace_{Formula::scalar("$workspace")};
  Formula spareBytes_ = 0;
  std::optional<Formula> condition_;
  Arena counters_{Formula::scalar("$counters")};
};

} // namespace treadle::templates
