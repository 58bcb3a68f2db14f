// A variant loaded on a device, and the last steps of a call: pack the parameters and launch.
#pragma once

#include "runtime/call/LaunchProgram.h"
#include "runtime/device/Device.h"
#include "runtime/support/Pool.h"

namespace treadle::runtime {

struct ScratchSizes {
  size_t workspace = 0;
  size_t counters = 0;
  /// As in Plan.
  size_t spare = 0;
};

/// Thread-safe.
class Executable {
  struct Frame;

public:
  /// `zeroBlock` gives the address of `zeroBlockBytes` zeros on the device, when first needed.
  Executable(const Interface &interface, const Variant &variant, Device &device,
             std::function<uint64_t()> zeroBlock);
  ~Executable();

  /// One call. Allocates nothing once an earlier one has warmed the executable.
  class Run {
  public:
    Run(Executable &executable, FormulaInputs &inputs);
    ~Run();

    const ScratchSizes &scratchSizes() const { return sizes_; }
    /// Launches nothing unless the parameters of every launch are in range.
    void launch(uint64_t workspace, uint64_t counters, void *stream,
                std::span<const MemoryRange> memory = {});

  private:
    Executable &executable_;
    FormulaInputs &inputs_;
    Pool<Frame>::Loan frame_;
    ScratchSizes sizes_;
  };

private:
  void pack(Frame &frame, size_t index);

  Plan plan_;
  LaunchProgram program_;
  Device &device_;
  int smCount_;
  std::function<uint64_t()> zeroBlock_;
  std::unique_ptr<LoadedModule> module_;
  Pool<Frame> frames_;
};

} // namespace treadle::runtime
