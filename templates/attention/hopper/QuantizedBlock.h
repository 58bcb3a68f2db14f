// A consumer's view of the steps of one block of quantized K and V.
#pragma once

#include "templates/attention/parts/pipeline/Pipeline.h"

namespace treadle::templates {

class QuantizedBlock {
public:
  /// Once the slot of K at `cursor` has come. With `mayKeepStep`, a linear score on keys that share
  /// a step leaves that to the softmax, where it is free.
  QuantizedBlock(const Pipeline &pipeline, const Cursor &cursor, const Scoring &scoring,
                 bool mayKeepStep);

  /// Whether `applyKeySteps` changes anything.
  Val appliesSteps() const { return appliesSteps_; }
  /// It reads the slot for the last time.
  Val applyKeySteps(Val dots);
  /// What those dot products must still be multiplied by.
  std::optional<Val> keptStep() const {
    return mayKeepStep_ ? std::optional(keyStep_) : std::nullopt;
  }
  Val valueStep() const { return valueStep_; }

private:
  Val stepAt(int column) const;

  KernelBuilder &b_;
  bool mayKeepStep_;
  /// In shared memory, as QuantizedCopies lays them out.
  Val steps_;
  Val valueStep_, keyStep_, appliesSteps_;
};

} // namespace treadle::templates
