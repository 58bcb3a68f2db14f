// Keeps from ptxas the signed integer instructions that it assembles wrongly. The driver's own
// assembler has the same faults.
//
// - For sm_90 and sm_100 it fuses max(max(a, -b), c) into one VIMNMX3 that has lost the negation.
//   So too for min, for 16 bits, and with a third max(..., 0). Seen in 12.8 and 13.0, and reported
//   up to 13.3. Unsigned forms, and VIADDMNMX, are right.
// - For every GPU it misjudges the range of abs: it takes -abs(x) > -2 for false, seen from 12.8 to
//   13.5, and the abs of the least integer for positive, seen in 12.8 and 13.0.
#pragma once

#include <string>
#include <string_view>

namespace treadle {

/// A signed `max` into this register stays. Its operands come straight from the tensor cores, so
/// none is a negation.
inline constexpr std::string_view maxOfProducts = "%max_of_products";

/// The same program, with min, max and abs computed unsigned. It takes finished PTX, so that it
/// also sees what LLVM folded and what NVRTC wrote. Every target needs it, since a newer GPU may
/// assemble an older one's PTX.
std::string avoidAssemblerFaults(std::string_view ptx);

} // namespace treadle
