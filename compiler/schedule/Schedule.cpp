#include "compiler/schedule/Schedule.h"

#include "compiler/schedule/ShortCuts.h"
#include "dialect/attn/Attn.h"
#include "dialect/tile/Tile.h"
#include "runtime/Fail.h"
#include "templates/attention/parts/CommonSchedule.h"

#include "llvm/ADT/StringExtras.h"

#include <fmt/format.h>

#include <set>

using namespace mlir;

namespace treadle::compiler {
namespace {

/// Release 0.1.0 followed these. They never won, and are still accepted.
constexpr std::string_view retiredAttentionKeys[] = {"cluster", "q_in_registers"};

int traitOf(const CompileRequest &request, const char *name, int usual) {
  const auto found = request.traits.find(name);
  return found == request.traits.end() ? usual : static_cast<int>(found->second);
}

templates::Job jobOf(Operation *kernel, const CompileRequest &request) {
  const auto shapeClass = static_cast<ShapeClass>(traitOf(request, trait::shapeClass, 0));
  return {.kernel = kernel,
          .target = Target::named(request.target),
          .aligned = traitOf(request, trait::aligned, 1) != 0,
          .pageSize = traitOf(request, trait::pageSize, 16),
          .hasLongQueries = shapeClass == ShapeClass::Long,
          .hasOneTileOfQueries = shapeClass == ShapeClass::Decode,
          .deterministic = traitOf(request, trait::deterministic, 0) != 0,
          .keysMayOverlap = traitOf(request, trait::keysMayOverlap, 0) != 0};
}

} // namespace

Schedule::Schedule(Operation *kernel, const CompileRequest &request)
    : job_(jobOf(kernel, request)) {
  // Templates learn what fits by making their buffers.
  kernel->getContext()->loadDialect<tile::TileDialect>();
  if (isa<attn::AttentionOp>(kernel)) {
    // The templates' own choices depend on the common keys.
    job_.common = builtIn_ = templates::chooseCommonSchedule(job_);
    change(request.schedule);
  }
  const Fit fit = choose(request.schedule, false);
  if (fit == Fit::Whole || (fit != Fit::Broken && request.schedule.empty()))
    return;
  if (choose(request.schedule, true) <= fit && fit != Fit::Broken)
    choose(request.schedule, false);
  if (const std::string rule = brokenRule(); !rule.empty())
    fail(request.schedule.empty() ? ErrorKind::Internal : ErrorKind::Unsupported,
         "cannot follow the schedule '{}': {}", text(), rule);
}

Schedule::Fit Schedule::choose(std::string_view changes, bool isPlain) {
  job_.wantsPlainSchedule = isPlain;
  launches_.clear();
  idleWords_.clear();
  for (const templates::Template *source : templates::allTemplates())
    if (source->isFor(job_.kernel) && source->applies(job_))
      launches_.push_back({source, source->choose(job_)});
  change(changes);
  if (!brokenRule().empty())
    return Fit::Broken;
  if (!idleWords_.empty())
    return Fit::IdleKeys;
  return launches_.front().isChanged ? Fit::Whole : Fit::MissesFirstLaunch;
}

void Schedule::change(std::string_view changes) {
  std::set<StringRef> keys;
  std::set<std::string> headings;
  for (const templates::Template *source : templates::allTemplates())
    if (source->isFor(job_.kernel)) {
      headings.insert(fmt::format("{}:", source->name()));
      llvm::copy(source->keys(), std::inserter(keys, keys.end()));
    }

  if (isa<attn::AttentionOp>(job_.kernel)) {
    headings.emplace(templates::commonHeading);
    for (const auto &field : templates::commonFields)
      keys.insert(field.first);
  }

  SmallVector<StringRef> words;
  llvm::SplitString(changes, words, " \t\n,");
  for (const StringRef word : words) {
    if (headings.contains(word.str()))
      continue;
    const std::string_view key = word.split('=').first;
    const StringRef number = word.split('=').second;
    if (!keys.contains(key) &&
        !(isa<attn::AttentionOp>(job_.kernel) && llvm::is_contained(retiredAttentionKeys, key)))
      fail(ErrorKind::Argument, "a schedule has no key '{}'; the keys are {}", key,
           llvm::join(keys, ", "));
    uint16_t value = 0;
    if (number.getAsInteger(10, value))
      fail(ErrorKind::Argument, "schedule key '{}' needs a whole number up to 65535, not '{}'", key,
           number.str());
    bool isUsed = false;
    for (const auto &[name, member] : templates::commonFields)
      if (name == key) {
        job_.common.*member = value;
        isUsed = true;
      }
    for (Launch &launch : launches_)
      for (auto [name, setting] : llvm::zip_equal(launch.source->keys(), launch.values))
        if (name == key) {
          setting = value;
          isUsed = launch.isChanged = true;
        }
    if (!isUsed)
      idleWords_.push_back(word.str());
  }
}

std::string Schedule::brokenRule() const {
  templates::Rules rules;
  templates::checkCommonSchedule(job_.common, rules);
  for (const Launch &launch : launches_)
    launch.source->check(job_, launch.values, rules);
  return rules.broken();
}

std::string Schedule::text() const {
  std::string text;
  for (const Launch &launch : launches_) {
    text += fmt::format("{}{}:", text.empty() ? "" : "\n", launch.source->name());
    for (const auto [key, value] : llvm::zip_equal(launch.source->keys(), launch.values))
      text += fmt::format(" {}={}", key, value);
  }
  std::string common;
  for (const auto &[key, member] : templates::commonFields)
    if (job_.common.*member != 0 || builtIn_.*member != 0)
      common += fmt::format(" {}={}", key, job_.common.*member);
  return common.empty() ? text : fmt::format("{}\n{}{}", text, templates::commonHeading, common);
}

ScheduleReport Schedule::report() const {
  const Launch &first = launches_.front();
  auto [tokens, keys, notes] = first.source->describe(job_, first.values);
  if (auto attention = dyn_cast<attn::AttentionOp>(job_.kernel)) {
    llvm::append_range(notes, templates::notesOnCommonSchedule(job_));
    if (job_.common.surveyMegabytes == 0 && !attention.getKeep().getOps<attn::CallOp>().empty())
      notes.emplace_back("the mask calls CUDA C++, so only its other conditions can skip tiles");
  }
  for (const std::string &word : idleWords_)
    notes.push_back(fmt::format("The key {} has no effect: no launch here reads it.", word));
  return {text(), tokens, keys, notes};
}

std::vector<std::string> Schedule::candidates() const {
  const Launch &first = launches_.front();
  std::vector<std::string> candidates{""};
  for (const auto &axis : first.source->candidates(job_, first.values)) {
    std::vector<std::string> longer;
    for (const std::string &start : candidates)
      for (const std::string &choice : axis)
        longer.push_back(StringRef(fmt::format("{} {}", start, choice)).trim().str());
    candidates = std::move(longer);
  }
  std::set<std::string> seen{text()};
  std::erase_if(candidates, [&](const std::string &changes) {
    Schedule changed = *this;
    changed.change(changes);
    return !seen.insert(changed.text()).second || !changed.brokenRule().empty();
  });
  return candidates;
}

void Schedule::replaceKernel() const {
  takeShortCuts(job_.kernel, job_.target);
  templates::Plan plan(job_.kernel->getParentOfType<ModuleOp>());
  for (const Launch &launch : launches_)
    launch.source->emit(job_, launch.values, plan);
  plan.finish();
  job_.kernel->erase();
}

} // namespace treadle::compiler
