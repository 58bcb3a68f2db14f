// O = O + gain P V, on 8-bit tensor cores. Their own sums are too narrow to hold O, so each block's
// product starts from zero, in registers of its own. Slices of V's channels keep those few.
#pragma once

#include "templates/kit/KernelBuilder.h"

#include <deque>

namespace treadle::templates {

class SlicedProduct {
public:
  /// Starts the first slice of `channels`. `transposedV` is in shared memory, and `registers` are
  /// all that a thread has.
  SlicedProduct(KernelBuilder &b, Val P, Val transposedV, Val gain, Val O, int channels,
                int registers);

  /// Each as soon as there is room for it.
  void startRest();
  /// Adds the oldest slices to O until so many registers are free.
  void makeRoom(int registers);
  Val finish();

private:
  void startSlice();
  void addOldest();

  KernelBuilder &b_;
  Val P_, transposedV_, gain_, O_;
  int channels_, freeRegisters_;
  std::deque<Val> running_;
  std::vector<Val> added_;
  int startedChannels_ = 0, addedChannels_ = 0;
};

} // namespace treadle::templates
