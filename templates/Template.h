// A template writes one launch of a kernel, as its schedule says. A schedule is a few numbers that
// never change what is computed. docs/templates.md says how to write one.
#pragma once

#include "runtime/device/Targets.h"
#include "templates/kit/Plan.h"

#include <variant>

namespace treadle::templates {

/// The keys of a schedule that hold for all launches of an attention.
struct CommonSchedule {
  /// The most that the bits of a survey of the mask may take. With 0 there is no survey.
  int surveyMegabytes = 0;
  /// Whether to evaluate the mask again even if the workspace still holds its survey.
  int surveysAfresh = 0;
  /// When a spec with `precision "8bit"` is multiplied so: 0 never, 1 where it is faster, 2 always.
  int eightBits = 0;
};

/// A kernel after the `attn` passes, and the calls that its code is for.
struct Job {
  mlir::Operation *kernel;
  const Target &target;
  /// Whether rows are contiguous, and start and end on 16-byte boundaries.
  bool aligned;
  /// Of attention, from its traits.
  int pageSize;
  bool hasLongQueries, hasOneTileOfQueries;
  /// Of a backward pass, from its traits.
  bool deterministic, keysMayOverlap;
  CommonSchedule common = {};
  /// Leave out the special cases of the built-in choice, since the request's keys suit the usual
  /// one better.
  bool wantsPlainSchedule = false;
};

/// Keeps the first rule that a schedule breaks.
class Rules {
public:
  /// Whether this rule and all before it hold.
  bool require(bool holds, const std::string &rule);
  bool requireSharedBytes(int bytes, const Target &target);
  const std::string &broken() const { return broken_; }

private:
  std::string broken_;
};

/// Each axis lists alternatives, as "key=value" words. A tuning candidate takes one from each.
using Axes = std::vector<std::vector<std::string>>;

/// What `explain` says of a launch.
struct Description {
  /// Query tokens and keys in a tile of attention.
  int tileTokens = 0;
  int tileKeys = 0;
  /// Why a slow path was taken, a sentence each.
  std::vector<std::string> notes;
};

/// A schedule, as the value of each of a template's keys.
using KeyValues = std::vector<int>;

class Template {
public:
  virtual ~Template() = default;

  virtual std::string_view name() const = 0;
  virtual std::vector<std::string_view> keys() const = 0;
  /// Whether it is for this kind of kernel, and whether it has a launch in this job.
  virtual bool isFor(mlir::Operation *kernel) const = 0;
  virtual bool applies(const Job &job) const = 0;

  virtual KeyValues choose(const Job &job) const = 0;
  /// Users and tuning records may name any schedule. Those below see only one that has passed.
  virtual void check(const Job &job, const KeyValues &values, Rules &rules) const = 0;
  virtual Axes candidates(const Job &job, const KeyValues &values) const = 0;
  virtual Description describe(const Job &job, const KeyValues &values) const = 0;
  virtual void emit(const Job &job, const KeyValues &values, Plan &plan) const = 0;
};

/// In the order of their launches.
llvm::ArrayRef<const Template *> allTemplates();

/// A key, and the member of a schedule that it sets.
template <typename Schedule>
struct Field {
  std::string_view key;
  std::variant<int Schedule::*, bool Schedule::*> member;
};

/// Makes a Template of `T`, which has the same functions, static, on its own `Problem` and
/// `Schedule`, and `fields` in place of `keys`.
template <typename T>
class TemplateOf : public Template {
public:
  std::string_view name() const override { return T::name; }
  std::vector<std::string_view> keys() const override {
    std::vector<std::string_view> keys;
    for (const auto &field : T::fields)
      keys.push_back(field.key);
    return keys;
  }
  bool isFor(mlir::Operation *kernel) const override { return Problem::isFor(kernel); }
  bool applies(const Job &job) const override { return T::applies(Problem(job)); }

  KeyValues choose(const Job &job) const override {
    const Schedule schedule = T::choose(Problem(job));
    KeyValues values;
    for (const auto &field : T::fields)
      std::visit([&](auto member) { values.push_back(schedule.*member); }, field.member);
    return values;
  }
  void check(const Job &job, const KeyValues &values, Rules &rules) const override {
    T::check(Problem(job), scheduleOf(values), rules);
  }
  Axes candidates(const Job &job, const KeyValues &values) const override {
    return T::candidates(Problem(job), scheduleOf(values));
  }
  Description describe(const Job &job, const KeyValues &values) const override {
    return T::describe(Problem(job), scheduleOf(values));
  }
  void emit(const Job &job, const KeyValues &values, Plan &plan) const override {
    T::emit(Problem(job), scheduleOf(values), plan);
  }

private:
  using Problem = typename T::Problem;
  using Schedule = typename T::Schedule;

  static Schedule scheduleOf(const KeyValues &values) {
    Schedule schedule;
    auto value = values.begin();
    for (const auto &field : T::fields)
      std::visit([&](auto member) { schedule.*member = *value++; }, field.member);
    return schedule;
  }
};

} // namespace treadle::templates
