// A consumer's O = O + P V. It trails the scores by a block, so it takes the slot of V before the
// cursor's.
#pragma once

#include "templates/attention/hopper/SlicedProduct.h"
#include "templates/attention/parts/pipeline/Pipeline.h"

namespace treadle::templates {

class ValueProduct {
public:
  /// It follows `cursor`. `registers` are all that a thread has.
  ValueProduct(const Pipeline &pipeline, const Cursor &cursor, int registers)
      : p_(pipeline), b_(pipeline.b), cursor_(cursor), registers_(registers) {}

  /// If so, a step calls `startSlices` and `finishSlices` in place of `start`.
  bool isSliced() const { return hasBytes() && p_.schedule.slice != 0; }

  /// `gain` is what an 8-bit P is worth, and is absent otherwise.
  void setWeights(Val weights, Val gain);
  void clearWeights();
  void clearSum();

  Val waitForValues() const;
  void releaseValues() const;

  Val start() const;
  /// Gives the new O.
  Val finish(Val pending) const;
  SlicedProduct startSlices(Val V) const;
  void finishSlices(SlicedProduct &product);
  /// All of it, for a tile's last block.
  Val finishAlone();

  Variables variables() { return {P, hasBytes() ? gain_ : Variables(), O}; }

  /// P is in the type and order that the tensor cores take.
  Val P, O;

private:
  bool hasBytes() const { return p_.operands.weighsBytes(); }

  const Pipeline &p_;
  KernelBuilder &b_;
  const Cursor &cursor_;
  int registers_;
  Val gain_;
};

} // namespace treadle::templates
