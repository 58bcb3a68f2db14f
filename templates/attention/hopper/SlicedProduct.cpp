#include "templates/attention/hopper/SlicedProduct.h"

namespace treadle::templates {
namespace {

/// For the softmax's state, the cursors and the addresses.
constexpr int otherRegisters = 24;

} // namespace

SlicedProduct::SlicedProduct(KernelBuilder &b, Val P, Val transposedV, Val gain, Val O,
                             int channels, int registers)
    : b_(b), P_(P), transposedV_(transposedV), gain_(gain), O_(O), channels_(channels),
      freeRegisters_(registers - O.regs().getColumns() / 2 - P.regs().getColumns() / 8 -
                     otherRegisters) {
  startSlice();
}

void SlicedProduct::startSlice() {
  // The narrow one comes first, since S can take over the registers only of one that is as wide.
  const int count = (O_.regs().getColumns() - startedChannels_ - 1) % channels_ + 1;
  makeRoom(count / 2);
  running_.push_back(b_.mmaAsyncTransposed(P_, b_.viewRows(transposedV_, startedChannels_, count)));
  startedChannels_ += count;
  freeRegisters_ -= count / 2;
}

void SlicedProduct::startRest() {
  while (startedChannels_ < O_.regs().getColumns())
    startSlice();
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
