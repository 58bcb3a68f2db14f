#include "compiler/lowering/LaunchPlan.h"

#include "runtime/Fail.h"
#include "runtime/call/LaunchProgram.h"

#include "llvm/ADT/MapVector.h"

#include <fmt/format.h>

using namespace mlir;

namespace treadle {
namespace {

using namespace runtime;

std::vector<Formula> formulasOf(ArrayAttr texts) {
  const auto values = texts.getAsValueRange<StringAttr>();
  return {values.begin(), values.end()};
}

LaunchArgument argumentOf(Operation *op) {
  using Kind = LaunchArgument::Type;
  if (auto map = dyn_cast<tile::TensorMapOp>(op))
    return {.type = Kind::TensorMap,
            .tensorMap = {static_cast<int>(map.getElementBytes()), map.getAddress().str(),
                          formulasOf(map.getExtents()), formulasOf(map.getStrides()),
                          map.getBox()}};
  auto param = cast<tile::ParamOp>(op);
  const Type type = param.getType();
  const Kind integer = type.isInteger(32) ? Kind::I32 : Kind::I64;
  const Kind real = type.isF32() ? Kind::F32 : Kind::F64;
  return {.type = type.isInteger() ? integer : real, .value = param.getFormula().str()};
}

/// Launches follow each other, so they share scratch memory.
void growTo(Formula &size, StringRef needed) {
  if (needed != "0")
    size = size == "0" ? needed.str() : fmt::format("max({}, {})", size, needed.str());
}

} // namespace

std::vector<std::vector<Operation *>> parametersOf(tile::KernelOp kernel) {
  llvm::MapVector<std::pair<Attribute, Type>, std::vector<Operation *>> groups;
  const auto add = [&](Operation *op) {
    groups[{op->getAttrDictionary(), op->getResult(0).getType()}].push_back(op);
  };
  // Tensor maps go first, where their alignment costs no padding.
  kernel.walk([&](tile::TensorMapOp op) { add(op); });
  kernel.walk([&](tile::ParamOp op) { add(op); });
  const auto ops = llvm::make_second_range(groups);
  return {ops.begin(), ops.end()};
}

Plan planOf(ModuleOp module) {
  Plan plan;
  for (auto kernel : module.getOps<tile::KernelOp>()) {
    Launch &launch = plan.launches.emplace_back();
    launch.entry = kernel.getName();
    launch.blocks = kernel.getBlocks();
    launch.threads = static_cast<int>(kernel.getThreads());
    launch.clusterSize = static_cast<int>(kernel.getClusterSize());
    launch.startsEarly = kernel.getStartsEarly();
    launch.sharedBytes = static_cast<int>(kernel.getSharedBytes());
    for (const auto &group : parametersOf(kernel))
      launch.arguments.push_back(argumentOf(group.front()));
    if (!guarded([&] { parameterOffsets(launch); }))
      fail(ErrorKind::Unsupported,
           "the addresses, sizes and strides of the tensors that '{}' uses take more than the {} "
           "bytes that a launch can pass; use fewer tensors, or split the kernel",
           launch.entry, maxParameterBytes);
    growTo(plan.workspaceBytes, kernel.getWorkspaceBytes());
    growTo(plan.spareBytes, kernel.getSpareBytes());
    growTo(plan.counterBytes, kernel.getCounterBytes());
  }
  return plan;
}

} // namespace treadle
