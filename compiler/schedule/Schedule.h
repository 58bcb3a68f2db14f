// Which templates a kernel takes, and the value of each of their keys.
#pragma once

#include "compiler/Compile.h"
#include "templates/Template.h"

namespace treadle::compiler {

class Schedule {
public:
  /// The built-in one, with the request's changes. Throws an Error if those are not valid. A trait
  /// that the request leaves out is that of a long, aligned call on pages of 16.
  Schedule(mlir::Operation *kernel, const CompileRequest &request);

  /// One line of "key=value" words for each launch, which a request's changes may repeat. A last
  /// line has the common keys, except those that are 0 and built in so.
  std::string text() const;
  ScheduleReport report() const;
  /// Changes to the first launch that are valid and worth timing.
  std::vector<std::string> candidates() const;
  /// Puts the tile.kernel ops of its launches in the kernel's place.
  void replaceKernel() const;

private:
  struct Launch {
    const templates::Template *source;
    templates::KeyValues values;
    bool isChanged = false;
  };
  /// How well changes suit a choice of templates, from worst to best. They go to the plain choice,
  /// for which they may have been written, if they suit that better.
  enum class Fit : uint8_t { Broken, IdleKeys, MissesFirstLaunch, Whole };

  Fit choose(std::string_view changes, bool isPlain);

  /// A key that no template has is an error. Keys of a template that has no launch here are only
  /// noted, so that one string serves all of a kernel's shape classes.
  void change(std::string_view changes);
  std::string brokenRule() const;

  templates::Job job_;
  templates::CommonSchedule builtIn_;
  std::vector<Launch> launches_;
  std::vector<std::string> idleWords_;
};

} // namespace treadle::compiler
