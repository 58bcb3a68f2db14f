// Counts the instructions that a kernel runs, in the simulator.
#pragma once

#include "tests/unit/kernels/Harness.h"

namespace treadle::test {

/// How often threads run the lines that have one of `words`, in the launch `entry` and those after
/// it. The trial's layout is Padded, so that its output has a gap to count in.
double countLines(const Trial &trial, const std::string &target, const std::string &entry,
                  const std::vector<std::string> &words);

} // namespace treadle::test
