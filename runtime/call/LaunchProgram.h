#pragma once

#include "runtime/device/Parameters.h"
#include "runtime/plan/Program.h"

namespace treadle::runtime {

/// A Plan with its formulas parsed. Throws through invalidPlan() if it is not well formed.
struct LaunchProgram {
  struct Scalar {
    LaunchArgument::Type type;
    uint32_t offset;
    Slot value;
    const Formula *formula;
  };
  struct Map {
    const TensorMapRecipe *recipe;
    uint32_t offset;
    Slot address;
    std::vector<Slot> extents;
    std::vector<Slot> strides;
  };
  struct Entry {
    Slot blocks;
    uint32_t parameterBytes;
    /// Those that depend on shapes, strides and integers alone, and the rest.
    std::vector<Scalar> steadyScalars, varyingScalars;
    std::vector<Map> maps;
  };

  /// Both must outlive it.
  LaunchProgram(const Interface &interface, const Plan &plan);

  /// Apart from the rest, which needs the addresses of the memory whose sizes this gives.
  Program sizes;
  Slot workspaceBytes;
  Slot spareBytes;
  Slot counterBytes;
  Program values;
  std::vector<Entry> entries;
};

} // namespace treadle::runtime
