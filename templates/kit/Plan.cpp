#include "templates/kit/Plan.h"

#include "dialect/tile/Tile.h"

#include "llvm/Support/SaveAndRestore.h"

namespace treadle::templates {

Formula Plan::Arena::reserve(const std::string &name, const Formula &size) {
  const Formula offset = bytes ? ceilDiv(*bytes, 16) * 16 : 0;
  const auto [buffer, isNew] = buffers.try_emplace(name, bytes ? base + offset : base);
  if (isNew)
    bytes = bytes ? offset + size : size;
  return buffer->second;
}

Formula Plan::spareWorkspace(const std::string &name, const Formula &bytes) {
  if (!workspace_.buffers.contains(name))
    spareBytes_ = spareBytes_ + bytes;
  return workspace(name, bytes);
}

TensorArgument Plan::tensor(const std::string &name, int itemBytes,
                            const std::vector<Formula> &shape, const Formula &isNeeded) {
  std::vector<Formula> strides;
  Formula bytes = itemBytes;
  for (const Formula &size : llvm::reverse(shape)) {
    strides.insert(strides.begin(), bytes);
    bytes = bytes * size;
  }
  return {workspace(name, bytes * isNeeded), shape, strides};
}

void Plan::when(const Formula &condition, llvm::function_ref<void()> addLaunches) {
  const llvm::SaveAndRestore outer(condition_, {condition_ ? *condition_ && condition : condition});
  addLaunches();
}

void Plan::finish() {
  auto last = mlir::cast<tile::KernelOp>(module_.getBody()->back());
  last.setWorkspaceBytes(workspace_.bytes.value_or(0).text());
  last.setSpareBytes(spareBytes_.text());
  last.setCounterBytes(counters_.bytes.value_or(0).text());
}

} // namespace treadle::templates
