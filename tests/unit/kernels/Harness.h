// Runs generated kernels on the GPU if there is one, else in the simulator.
//
//   TREADLE_BACKEND=simulator   uses the simulator even so
//   TREADLE_TEST_SPECS=N        the number of random specs
//   TREADLE_TEST_INTEGERS=N     the number of kernels of random integer expressions, and of masks
//   TREADLE_TEST_SEED=N         the seed of the first of either
//   TREADLE_TEST_SCHEDULES=N    the number of tuning candidates for each kind of call
#pragma once

#include "compiler/verify/Elements.h"
#include "compiler/verify/Verify.h"
#include "tests/unit/support/AttentionText.h"
#include "treadle/source.h"

#include <gtest/gtest.h>

namespace treadle::test {

using namespace compiler;
using namespace runtime;

int fromEnvironment(const char *name, int fallback);

bool onGpu();
/// Those of "sm_90a" and "sm_80" that can run here.
std::vector<std::string> targets();

struct Platform {
  std::string target;
  /// For the simulator.
  int sms = 3;
  uint64_t seed = 0;
  /// On the device. If empty, the runtime's own.
  std::span<std::byte> workspace = {};
};

/// A spec with made-up inputs, which a test may change before it runs them.
class Trial {
public:
  Trial(Source source, const Problem &problem, Platform platform);
  Trial(const AttentionText &text, const Problem &problem, Platform platform)
      : Trial(Source{text.str()}, problem, std::move(platform)) {}

  Device &device() const { return *device_; }
  void launch(std::span<const Argument> onDevice) const;
  /// The arguments after a call.
  Inputs run() const;
  testing::AssertionResult matchesReference(const Inputs &after) const;
  testing::AssertionResult matchesReference() const { return matchesReference(run()); }

  const Source source;
  const std::shared_ptr<const Spec> spec;
  Inputs inputs;

private:
  Platform platform_;
  std::string description_;
  std::shared_ptr<Device> device_;
};

/// For tests whose only parameter is the target.
class OnEachTarget : public testing::TestWithParam<std::string> {
protected:
  Platform platform(int sms = 3) const { return {GetParam(), sms}; }
};

#define TREADLE_ON_EACH_TARGET(Suite)                                                              \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::ValuesIn(targets()),                                \
                           [](const auto &info) { return info.param; })

void set(const Tensor &tensor, const std::vector<int64_t> &values);
/// The elements' bytes, in row-major order.
std::string bitsOf(const Tensor &tensor);

} // namespace treadle::test
