// A consumer's view of the steps of one block of quantized K and V.
#pragma once

#include "templates/attention/parts/pipeline/Pipeline.h"

namespace treadle::templates {

class QuantizedBlock {
public:
  /// What the product Q K^T must start from, if anything. An i32 that starts from the bits of
  /// 1.5 * 2^23 is also the f32 of that plus the sum, and so needs no conversion.
  static Val startOfDots(const Pipeline &pipeline);

  /// Once the slot of K at `cursor` has come. With `mayStayEncoded`, a linear score on keys that
  /// share a step leaves the decoding to the softmax, where it is free.
  QuantizedBlock(const Pipeline &pipeline, const Cursor &cursor, const Scoring &scoring,
                 bool mayStayEncoded);

  /// From the integers. It reads the slot for the last time.
  Val dotsOf(Val product);
  /// Of those.
  std::optional<Encoding> encoding() const {
    return mayStayEncoded_ ? std::optional(encoding_) : std::nullopt;
  }
  Val valueStep() const { return valueStep_; }

private:
  Val stepAt(int column) const;

  KernelBuilder &b_;
  bool isBiased_, mayStayEncoded_;
  /// In shared memory, as QuantizedCopies lays them out.
  Val steps_;
  Val valueStep_;
  Encoding encoding_;
  Val decodes_;
};

} // namespace treadle::templates
