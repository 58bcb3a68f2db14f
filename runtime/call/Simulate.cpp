#include "runtime/call/Simulate.h"

#include "runtime/call/Executable.h"
#include "runtime/call/Workspace.h"
#include "runtime/device/Targets.h"
#include "runtime/simulator/GuardedMemory.h"
#include "runtime/simulator/Simulator.h"

#include <algorithm>

namespace treadle::runtime {
namespace {

std::vector<MemoryRange> tensorRanges(const BoundCall &call) {
  std::vector<MemoryRange> ranges;
  for (const size_t index : call.signature().tensors) {
    const Parameter &parameter = call.signature().interface.parameters[index];
    const Extent &extent = call.extent(index);
    if (!extent.empty())
      ranges.push_back({static_cast<uint64_t>(extent.begin),
                        static_cast<uint64_t>(extent.end - extent.begin),
                        parameter.written || parameter.result, parameter.name.c_str()});
  }
  return ranges;
}

} // namespace

size_t simulate(KernelSource &source, BoundCall &call, std::string_view target,
                const CallOptions &options, bool launches) {
  constexpr int maxSms = 1024;
  if (options.simulatorSms < 1 || options.simulatorSms > maxSms)
    fail(ErrorKind::Argument, "the simulator's SM count must be from 1 to {}, but is {}", maxSms,
         options.simulatorSms);
  VariantRequest request = requestFor(target, usualCapability);
  request.traits = call.traits();
  const int capability = capabilityOf(request.target);
  const auto variant = source.variant(request);
  const auto device = makeSimulator({capability, options.simulatorSms, options.simulatorSeed});
  const sim::GuardedMemory zeros(zeroBlockBytes, std::byte{0});
  Executable executable(source.interface(), *variant, *device, [&] { return zeros.address(); });
  Executable::Run run(executable, call.inputs());
  const ScratchSizes sizes = run.scratchSizes();
  if (!launches)
    return sizes.workspace;

  // All ones is NaN in every float type, so a read of what was never written shows.
  const uint64_t supplied = callersWorkspace(options, call, sizes);
  const sim::GuardedMemory ownWorkspace(supplied != 0 ? 0 : sizes.workspace, std::byte{0xff});
  const uint64_t workspace = supplied != 0 ? supplied : ownWorkspace.address();
  const sim::GuardedMemory counters(sizes.counters, std::byte{0});
  std::vector<MemoryRange> memory = tensorRanges(call);
  memory.push_back({zeros.address(), zeroBlockBytes, false, "$zeros"});
  if (sizes.workspace > 0)
    memory.push_back({workspace, sizes.workspace, true, "$workspace"});
  if (sizes.counters > 0)
    memory.push_back({counters.address(), sizes.counters, true, "$counters"});
  run.launch(workspace, counters.address(), nullptr, memory);
  if (std::ranges::any_of(counters.bytes(), [](std::byte byte) { return byte != std::byte{0}; }))
    fail(ErrorKind::Device, "kernel '{}' did not leave its counters zero", source.interface().name);
  return sizes.workspace;
}

} // namespace treadle::runtime
