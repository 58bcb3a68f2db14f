#pragma once

#include "runtime/Fail.h"
#include "runtime/call/BoundCall.h"
#include "runtime/call/Executable.h"
#include "treadle/kernel.h"

namespace treadle::runtime {

/// The address of the caller's workspace, or 0 if it is not to be used.
inline uint64_t callersWorkspace(const CallOptions &options, const BoundCall &call,
                                 const ScratchSizes &sizes) {
  const size_t needed = sizes.workspace;
  if (!options.workspace || needed == 0)
    return 0;
  const auto address = reinterpret_cast<uint64_t>(options.workspace);
  if (options.workspaceBytes < needed && needed - options.workspaceBytes <= sizes.spare)
    return 0;
  if (options.workspaceBytes < needed)
    fail(ErrorKind::Argument, "the workspace must have {} bytes for this call, but has {}", needed,
         options.workspaceBytes);
  if (address % 16 != 0)
    fail(ErrorKind::Argument, "the workspace must start at a multiple of 16 bytes, but is at {:#x}",
         address);
  call.checkApartFromWorkspace(
      {static_cast<int64_t>(address), static_cast<int64_t>(address + needed)});
  return address;
}

} // namespace treadle::runtime
