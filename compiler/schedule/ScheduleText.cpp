#include "compiler/schedule/ScheduleText.h"

#include "runtime/Fail.h"

#include "llvm/ADT/StringExtras.h"

#include <map>
#include <set>

namespace treadle {
namespace {

void eachField(HopperSchedule &s, auto visit) {
  visit("rows", s.rows);
  visit("keys", s.keys);
  visit("stages", s.stages);
  visit("slack", s.slack);
  visit("pack", s.pack);
  visit("cache_mb", s.cacheMegabytes);
  visit("q_buffers", s.queryBuffers);
  visit("q_in_registers", s.queryInRegisters);
  visit("ping_pong", s.pingPong);
  visit("overlap_tiles", s.overlapTiles);
  visit("hopeful", s.hopeful);
  visit("stage_tables", s.stageTables);
  visit("cluster", s.cluster);
}

void eachField(PortableSchedule &s, auto visit) {
  visit("rows", s.rows);
  visit("keys", s.keys);
  visit("stages", s.stages);
  visit("slack", s.slack);
  visit("pack", s.pack);
  visit("cache_mb", s.cacheMegabytes);
  visit("row_warps", s.rowWarps);
  visit("blocks_per_sm", s.blocksPerSm);
}

void eachField(DecodeSchedule &s, auto visit) {
  visit("decode.rows", s.rows);
  visit("decode.keys", s.keys);
  visit("decode.stages", s.stages);
  visit("decode.slack", s.slack);
  visit("decode.row_warps", s.rowWarps);
  visit("decode.key_warps", s.keyWarps);
  visit("decode.value_warps", s.valueWarps);
  visit("decode.teams", s.teams);
  visit("decode.blocks_per_sm", s.blocksPerSm);
  visit("decode.heads_together", s.headsTogether);
  visit("decode.least_span", s.leastSpan);
  visit("decode.least_busy", s.leastBusy);
  visit("decode.short_mb", s.shortMegabytes);
}

void eachTemplate(AttentionSchedule &schedule, auto visit) {
  if (schedule.hopper)
    visit("hopper_prefill:", *schedule.hopper);
  if (schedule.portable)
    visit("portable_prefill:", *schedule.portable);
  if (schedule.decode)
    visit("decode:", *schedule.decode);
}

void eachField(TransformSchedule &s, auto visit) {
  visit("transform.elements", s.elements);
  visit("transform.warps", s.warps);
  visit("transform.blocks_per_sm", s.blocksPerSm);
}

void eachTemplate(TransformSchedule &schedule, auto visit) { visit("row_transform:", schedule); }

std::string print(auto copy) {
  std::string text;
  eachTemplate(copy, [&](const char *name, auto &fields) {
    text += fmt::format("{}{}", text.empty() ? "" : "\n", name);
    eachField(fields,
              [&](const char *key, auto value) { text += fmt::format(" {}={:d}", key, value); });
  });
  return text;
}

/// `all` has every template of this kind of kernel.
void change(auto &schedule, auto all, std::string_view changes) {
  std::set<llvm::StringRef> headings;
  std::set<llvm::StringRef> keys;
  eachTemplate(all, [&](const char *name, auto &fields) {
    headings.insert(name);
    eachField(fields, [&](const char *key, auto) { keys.insert(key); });
  });

  llvm::SmallVector<llvm::StringRef> words;
  llvm::SplitString(changes, words, " \t\n,");
  std::map<llvm::StringRef, uint16_t> values;
  for (const llvm::StringRef word : words) {
    if (headings.contains(word))
      continue;
    const auto [key, value] = word.split('=');
    if (!keys.contains(key))
      fail(ErrorKind::Argument, "a schedule has no key '{}'; the keys are {}", key.str(),
           llvm::join(keys, ", "));
    if (value.getAsInteger(10, values[key]))
      fail(ErrorKind::Argument, "schedule key '{}' needs a whole number up to 65535, not '{}'",
           key.str(), value.str());
  }
  eachTemplate(schedule, [&](const char *, auto &fields) {
    eachField(fields, [&](const char *key, auto &field) {
      if (const auto found = values.find(key); found != values.end())
        field = found->second;
    });
  });
}

} // namespace

std::string toText(const AttentionSchedule &schedule) { return print(schedule); }
std::string toText(const TransformSchedule &schedule) { return print(schedule); }

void applyChanges(AttentionSchedule &schedule, std::string_view changes) {
  change(schedule, AttentionSchedule{HopperSchedule(), PortableSchedule(), DecodeSchedule()},
         changes);
}

void applyChanges(TransformSchedule &schedule, std::string_view changes) {
  change(schedule, TransformSchedule(), changes);
}

} // namespace treadle
