// Warp specialisation: each warp of a block runs one role, with that role's share of the registers.
#pragma once

#include "templates/kit/KernelBuilder.h"

#include <functional>

namespace treadle::templates {

inline constexpr int warpsPerGroup = tile::warpgroupSize / tile::warpSize;
/// The rows of one wgmma.
inline constexpr int warpgroupRows = 64;

/// Some whole warpgroups. The first roles help, and the last takes the registers that they leave.
struct Role {
  int warpgroups = 1;
  /// Of each thread. Not for the last role.
  int registers = 0;
  /// Its argument counts from the role's first warp.
  std::function<void(Val warp)> body;
};

int threadsOf(llvm::ArrayRef<Role> roles);
int registersOfLast(llvm::ArrayRef<Role> roles);
void runRoles(KernelBuilder &b, llvm::ArrayRef<Role> roles);

/// Warpgroups that take turns, as at the tensor cores. Each has a named barrier, at which the one
/// before it arrives. One alone never waits.
class Turns {
public:
  Turns(KernelBuilder &b, int warpgroups, Val own)
      : b_(b), count_(warpgroups), firstBarrier_(b.reserveBarriers(warpgroups)), own_(own) {}

  /// Gives the first turn to warpgroup 0.
  void begin() const;
  void take(Here here = Here::current()) const;
  void pass(Here here = Here::current()) const;

private:
  KernelBuilder &b_;
  int count_, firstBarrier_;
  Val own_;
};

/// Warp `first + i` does job i, and the warps past the last job do nothing.
void runOnePerWarp(KernelBuilder &b, Val warp, llvm::ArrayRef<std::function<void()>> jobs,
                   int first = 0);

} // namespace treadle::templates
