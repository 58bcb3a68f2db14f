#include "templates/attention/hopper/SlicedProduct.h"

namespace treadle::templates {
namespace {

/// For the softmax's state, the cursors and the addresses.
constexpr int otherRegisters = 24;

} // namespace

SlicedProduct::SlicedProduct(KernelBuilder &b, Val P, Val transposedV, Val gain, Val O,
                             int registers)
    : b_(b), P_(P), transposedV_(transposedV), gain_(gain), O_(O),
      freeRegisters_(registers - O.regs().getColumns() / 2 - P.regs().getColumns() / 8 -
                     otherRegisters - (getenv("TX") ? atoi(getenv("TX")) : 0)) {}

void SlicedProduct::start(int channels) {
  const int all = O_.regs().getColumns();
  for (int first = 0; first < all; first += channels) {
    const int count = std::min(channels, all - first);
    makeRoom(count / 2);
    running_.push_back(b_.mmaAsyncTransposed(P_, b_.viewRows(transposedV_, first, count)));
    freeRegisters_ -= count / 2;
  }
}

void SlicedProduct::makeRoom(int registers) {
  while (freeRegisters_ < registers && !running_.empty())
    addOldest();
}

Val SlicedProduct::finish() {
  while (!running_.empty())
    addOldest();
  return b_.join(added_);
}

void SlicedProduct::addOldest() {
  const Val sum = b_.mmaWait(running_.front());
  running_.pop_front();
  const int count = sum.regs().getColumns();
  added_.push_back(fma(sum, gain_, b_.columns(O_, addedChannels_, count)));
  addedChannels_ += count;
  freeRegisters_ += count / 2;
}

} // namespace treadle::templates
