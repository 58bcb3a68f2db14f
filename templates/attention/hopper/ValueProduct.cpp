#include "templates/attention/hopper/ValueProduct.h"

namespace treadle::templates {

void ValueProduct::setWeights(Val weights, Val gain) {
  P = b_.convert(hasBytes() ? b_.regroup(weights) : weights, p_.operands.p);
  gain_ = gain;
}

void ValueProduct::clearWeights() {
  const Val weights = b_.splat(0.0, warpRows, p_.schedule.keys, fragment);
  setWeights(weights, hasBytes() ? b_.splat(0.0, warpRows, 1, fragment) : Val());
}

void ValueProduct::clearSum() { O = b_.splat(0.0, warpRows, p_.problem.v.paddedDim(), fragment); }

Val ValueProduct::waitForValues() const {
  const auto V = p_.v.ready[cursor_.previous()];
  V.wait();
  return V.tile();
}

void ValueProduct::releaseValues() const {
  p_.v.ready[cursor_.previous()].release(tile::warpgroupSize);
}

Val ValueProduct::start() const {
  const Val V = waitForValues();
  return hasBytes() ? b_.mmaAsyncTransposed(P, V) : b_.mmaAsync(P, V, O);
}

Val ValueProduct::finish(Val pending) const {
  if (isSliced())
    return O;
  const Val sum = b_.mmaWait(pending);
  releaseValues();
  return hasBytes() ? fma(sum, gain_, O) : sum;
}

SlicedProduct ValueProduct::startSlices(Val V) const {
  return {b_, P, V, gain_, O, p_.schedule.slice, registers_};
}

void ValueProduct::finishSlices(SlicedProduct &product) {
  O = product.finish();
  releaseValues();
}

Val ValueProduct::finishAlone() {
  if (!isSliced())
    return finish(start());
  SlicedProduct product = startSlices(waitForValues());
  product.startRest();
  finishSlices(product);
  return O;
}

} // namespace treadle::templates
