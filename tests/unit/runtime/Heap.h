// Counts what operator new hands out in this program.
#pragma once

#include <cstdint>

namespace treadle::test {

int64_t heapAllocations();
int64_t heapBytesInUse();

} // namespace treadle::test
