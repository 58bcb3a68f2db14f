#include "compiler/verify/Quantize.h"

#include "compiler/reference/HostTensor.h"
#include "compiler/verify/Elements.h"

#include <cmath>

namespace treadle::compiler {

void quantize(const Tensor &rows, const Tensor &stored, const Tensor *steps, Random &random) {
  const bool holdsNibbles = stored.dtype == DType::U8;
  // A little more than i4's 7, so that -8 occurs.
  const double greatest = holdsNibbles ? 16 : maxValue(stored.dtype);
  const int64_t groups = steps != nullptr && steps->rank == 3 ? steps->shape[2] : 1;
  std::vector<double> row(rows.shape[2]);
  for (int64_t token = 0; token < rows.shape[0]; ++token)
    for (int64_t head = 0; head < rows.shape[1]; ++head) {
      loadRow(rows, {token, head}, row);
      for (int64_t group = 0; steps != nullptr && group < groups; ++group) {
        const std::span part =
            std::span(row).subspan(group * row.size() / groups, row.size() / groups);
        double largest = 0x1p-10;
        for (const double value : part)
          largest = std::max(largest, std::abs(value));
        const double step = roundTo(DType::F32, largest / greatest * random.uniform(1, 4));
        storeElement(DType::F32, addressOf(*steps, Index{token, head, group}), step);
        for (double &value : part)
          value /= step;
      }
      for (int64_t column = 0; column < stored.shape[2]; ++column) {
        std::byte *address = addressOf(stored, Index{token, head, column});
        if (holdsNibbles)
          *address = packNibbles(row[2 * column], row[2 * column + 1]);
        else
          storeElement(stored.dtype, address, row[column]);
      }
    }
}

} // namespace treadle::compiler
