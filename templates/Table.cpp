#include "templates/Table.h"

#include <fmt/format.h>

using namespace mlir;

namespace treadle {

Val Table::given() const { return b_.param32(fmt::format("given({})", name_)) != 0; }

Val Table::extent(int axis) const { return b_.param32(fmt::format("{}.shape[{}]", name_, axis)); }

Val Table::read(ArrayRef<Val> indices, Type result) const {
  return b_.map([&] {
    Val address = b_.param64(name_ + ".address");
    Val valid = b_.boolean(true);
    for (auto [axis, index] : llvm::enumerate(indices)) {
      address = address + index * b_.param64(fmt::format("{}.stride[{}]", name_, axis));
      valid = valid && inRange(index, extent(static_cast<int>(axis)));
    }
    if (!stored_.isIndex())
      return b_.read(address, valid, stored_, result);
    const Val isWide = b_.param32(name_ + ".itemsize") == 8;
    const Val low = b_.read(address, valid, b_.i32Type(), b_.i32Type());
    const Val high = b_.read(address + 4, valid && isWide, b_.i32Type(), b_.i32Type());
    const Val overflows = isWide && high != select(low < 0, -1, 0);
    return cast(select(overflows, select(high < 0, INT32_MIN, INT32_MAX), low), result);
  });
}

std::pair<Val, Val> Table::range(ArrayRef<Val> first, ArrayRef<Val> last) const {
  constexpr int largestScan = 512;
  constexpr int readsInFlight = 8;
  // Each factor is capped, so the product cannot overflow.
  Val volume = b_.i64(1);
  for (auto [from, to] : llvm::zip_equal(first, last))
    volume = min(volume * (toI64(to) - from + 1), largestScan + 1);

  Val low = b_.i32(INT32_MIN);
  Val high = b_.i32(INT32_MAX);
  b_.when(volume <= largestScan, {low, high}, [&] {
    std::swap(low, high);
    std::vector<Val> indices = first;
    const std::function<void(size_t)> scan = [&](size_t axis) {
      if (axis == indices.size()) {
        const Val value = read(indices);
        low = min(low, value);
        high = max(high, value);
      } else if (first[axis].value() == last[axis].value()) {
        scan(axis + 1);
      } else {
        const int unrolled = axis + 1 == indices.size() ? readsInFlight : 1;
        const Val span = last[axis] - first[axis];
        b_.forRange(0, span + 1, unrolled, {low, high}, [&](Val offset) {
          for (int i = 0; i < unrolled; ++i) {
            indices[axis] = first[axis] + min(offset + i, span);
            scan(axis + 1);
          }
        });
      }
    };
    scan(0);
  });
  return {low, high};
}

} // namespace treadle
