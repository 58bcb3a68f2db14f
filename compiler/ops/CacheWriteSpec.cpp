#include "compiler/ops/Rotation.h"
#include "compiler/ops/SpecText.h"
#include "runtime/Fail.h"
#include "runtime/Numeric.h"

namespace treadle {
namespace {

/// K or V.
struct Rows {
  std::string name;
  int dim, steps;
  Scale scale;
  /// The expression that is stored.
  std::string value;
};

/// Declares and assigns the steps, and gives the value over them.
std::string applySteps(KernelText &kernel, const Rows &rows, DType stored, int heads) {
  constexpr int mostGroups = 32;
  if (sizeOf(stored) != 1)
    fail(ErrorKind::Argument, "'{0}_cache' holds {1}, which takes no '{0}_steps'", rows.name,
         nameOf(stored));
  if (rows.steps < 0 || rows.steps > mostGroups || rows.dim % rows.steps != 0)
    fail(ErrorKind::Argument,
         "'{}_steps' has {} groups, but needs from 1 to {} that divide the head dim of {}",
         rows.name, rows.steps, mostGroups, rows.dim);
  // i4 saturates at 7, which is within half a step of 7.5.
  const double greatest = stored == DType::U8 ? 7.5 : maxValue(stored);
  const std::string row = rows.name + "_row";
  kernel.body.push_back(fmt::format("let {} = {}", row, rows.value));
  std::string ofChannel;
  for (int group = 0; group < rows.steps; ++group) {
    const std::string number = rows.steps == 1 ? "" : std::to_string(group);
    const std::string step = fmt::format("{}_step{}", rows.name, number);
    const std::string isOwn = fmt::format("channel // {} == {}", rows.dim / rows.steps, group);
    kernel.parameters.push_back(fmt::format("{}_steps{}: paged f32[{}]", rows.name, number, heads));
    kernel.body.push_back(fmt::format(
        "let {} = max(row_max(abs({})), 1e-20) / {}", step,
        rows.steps == 1 ? row : fmt::format("select({}, {}, 0)", isOwn, row), greatest));
    kernel.body.push_back(fmt::format("{}_steps{}[slots] <- {}", rows.name, number, step));
    ofChannel = group == 0 ? step : fmt::format("select({}, {}, {})", isOwn, step, ofChannel);
  }
  return fmt::format("quantize({}, {})", row, ofChannel);
}

/// Declares K, V, their caches, the slots and the scales. `keys` is the expression that is stored.
void addWrite(KernelText &kernel, const CacheWriteSpec &spec, const std::string &keys) {
  const int valueDim = spec.valueDim.value_or(spec.dim);
  requirePositive("the number of heads of k", spec.heads);
  requirePositive("the head dim", spec.dim);
  if (valueDim != 0)
    requirePositive("the head dim of v", valueDim);
  else if (spec.vScale != Scale::None)
    fail(ErrorKind::Argument, "there is a scale for v, but no v");
  if (valueDim == 0 && spec.vSteps != 0)
    fail(ErrorKind::Argument, "there are steps for v, but no v");

  std::vector<Rows> all{{"k", spec.dim, spec.kSteps, spec.kScale, keys}};
  if (valueDim != 0)
    all.push_back({"v", valueDim, spec.vSteps, spec.vScale, "v"});
  const DType stored = spec.cacheDType.value_or(spec.dtype);
  for (const Rows &rows : all)
    kernel.parameters.push_back(fmt::format(
        "{}: {}", rows.name, headsType(spec.storage, spec.dtype, spec.heads, rows.dim)));
  for (const Rows &rows : all)
    kernel.parameters.push_back(fmt::format("{}_cache: paged {}[{}, {}]", rows.name,
                                            elementOfCache(stored, rows.steps != 0), spec.heads,
                                            rows.dim));
  kernel.parameters.push_back(fmt::format("slots: {} index[]", nameOf(spec.storage)));
  for (Rows &rows : all) {
    rows.value += applyScale(kernel, '/', rows.name + "_scale", rows.scale, spec.heads, "head");
    if (rows.steps != 0)
      rows.value = applySteps(kernel, rows, stored, spec.heads);
    kernel.body.push_back(fmt::format("{}_cache[slots] <- {}", rows.name, rows.value));
  }
  if (spec.kRestDim == 0)
    return;
  for (const auto &[name, storage] :
       {std::pair{"k_last", spec.storage}, {"k_rest", Storage::Paged}})
    kernel.parameters.push_back(
        fmt::format("{}: {}", name, headsType(storage, spec.dtype, spec.heads, spec.kRestDim)));
  kernel.body.emplace_back("k_rest[slots] <- k_last");
}

Source cacheWriteSource(const CacheWriteSpec &spec) {
  KernelText kernel{.kind = "transform", .name = "write_cache"};
  addWrite(kernel, spec, "k");
  return kernel.source();
}

std::string normalised(std::string_view name, const std::optional<DType> &weights) {
  return weights ? fmt::format("rmsnorm({0}, {0}_norm[channel], norm_eps)", name)
                 : std::string(name);
}

Source ropeAndCacheWriteSource(const RopeAndCacheWriteSpec &spec) {
  const RopeSpec &rope = spec.rope;
  const Rotation rotation(rope);
  const DType qOutDType = spec.qOutDType.value_or(rope.dtype);
  if (rope.inPlace && qOutDType != rope.dtype)
    fail(ErrorKind::Argument, "'q' holds {}, so it cannot be overwritten with {}",
         nameOf(rope.dtype), nameOf(qOutDType));

  KernelText kernel{
      .kind = "transform",
      .name = "rope_and_write_cache",
      .parameters = {"q: " + headsType(rope.storage, rope.dtype, rope.qHeads, rope.dim)},
      .preamble = rotation.declaration()};
  addWrite(kernel,
           {rope.dtype, rope.kHeads, rope.dim, spec.valueDim, spec.cacheDType, spec.kScale,
            spec.vScale, rope.storage, spec.kSteps, spec.vSteps},
           rotation.ofKeys(normalised("k", spec.kNorm)));
  kernel.body.push_back(fmt::format(
      "{} <- {}{}", rope.inPlace ? "q" : "q_out", rotation.ofQueries(normalised("q", spec.qNorm)),
      applyScale(kernel, '/', "q_scale", spec.qScale, rope.qHeads, "head")));
  std::ranges::copy(rotation.parameters(), std::back_inserter(kernel.parameters));
  for (const auto &[name, weights] : {std::pair{"q", spec.qNorm}, std::pair{"k", spec.kNorm}})
    if (weights)
      kernel.parameters.push_back(fmt::format("{}_norm: {}[{}]", name, nameOf(*weights), rope.dim));
  if (spec.qNorm || spec.kNorm)
    kernel.parameters.emplace_back("norm_eps: f32 = 1e-6");
  if (!rope.inPlace)
    kernel.result =
        fmt::format("(q_out: {})", headsType(rope.storage, qOutDType, rope.qHeads, rope.dim));
  return kernel.source();
}

} // namespace

Result<Source> sourceOf(const CacheWriteSpec &spec) {
  return guarded([&] { return cacheWriteSource(spec); });
}

Result<Source> sourceOf(const RopeAndCacheWriteSpec &spec) {
  return guarded([&] { return ropeAndCacheWriteSource(spec); });
}

} // namespace treadle
