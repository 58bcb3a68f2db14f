#pragma once

#include "compiler/Compile.h"
#include "templates/transform/RowTransform.h"

namespace treadle {

/// A transform with its schedule, which is the same on every target.
class ScheduledTransform {
public:
  /// Throws an Error if `changes` are not valid.
  ScheduledTransform(attn::TransformOp op, bool aligned, std::string_view changes);

  void emit(mlir::ModuleOp module) const { emitRowTransform(module, op_, aligned_, schedule_); }
  ScheduleReport report() const;
  std::vector<std::string> candidates() const;

private:
  attn::TransformOp op_;
  bool aligned_;
  TransformSchedule schedule_;
};

} // namespace treadle
