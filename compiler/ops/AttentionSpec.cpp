#include "compiler/ops/SpecText.h"
#include "compiler/ops/Variants.h"
#include "runtime/Fail.h"
#include "treadle/ops.h"

#include <fmt/ranges.h>

namespace treadle {
namespace {

bool isHeadDType(DType dtype) {
  return dtype == DType::F16 || dtype == DType::BF16 || dtype == DType::E4M3 ||
         dtype == DType::E5M2 || dtype == DType::I8;
}

std::string_view storageOf(const HeadsSpec &heads, bool isIndexed) {
  return isIndexed ? "indexed" : nameOf(heads.storage);
}

std::string headsParameter(std::string_view name, const HeadsSpec &heads, bool isIndexed = false) {
  if (!isHeadDType(heads.dtype) && !(heads.dtype == DType::U8 && heads.steps))
    fail(ErrorKind::Argument,
         "'{}' holds {}, but attention takes f16, bf16, e4m3, e5m2 or i8; convert it to bf16 "
         "(bfloat16) or f16 (float16)",
         name, nameOf(heads.dtype));
  requirePositive(fmt::format("the number of heads of {}", name), heads.heads);
  requirePositive(fmt::format("the head dim of {}", name), heads.dim);
  if (isIndexed && heads.storage != Storage::Paged)
    fail(ErrorKind::Argument, "'indices' are slots of a paged cache, but '{}' is {}", name,
         nameOf(heads.storage));
  return fmt::format("{}: {} {}[{}, {}]", name, storageOf(heads, isIndexed),
                     elementOfCache(heads.dtype, heads.steps), heads.heads, heads.dim);
}

void addCacheParts(KernelText &kernel, const AttentionSpec &spec, bool isIndexed) {
  if (spec.q.steps)
    fail(ErrorKind::Argument, "only k and v can have steps");
  for (const auto &[name, heads] : {std::pair{"k", spec.k}, {"v", spec.v}})
    if (heads.steps && !(spec.valuesInKeys && std::string_view(name) == "v"))
      kernel.parameters.push_back(
          fmt::format("{}_steps: {} f32[{}{}]", name, storageOf(heads, isIndexed), heads.heads,
                      heads.stepGroups == 0 ? "" : fmt::format(", {}", heads.stepGroups)));
  if (spec.kRestDim != 0)
    kernel.parameters.push_back(headsParameter(
        "k_rest", {spec.q.dtype, spec.k.heads, spec.kRestDim, spec.k.storage}, isIndexed));
}

std::string applyBias(KernelText &kernel, const BiasSpec &bias, int heads, const char *key) {
  std::array<std::string, 4> axes{"batch", std::to_string(heads), "q.len", "k.len"};
  std::array indices{"request", "q.head", "q.row", key};
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (bias.broadcast[axis]) {
      axes[axis] = "1";
      indices[axis] = "0";
    }
  }
  kernel.parameters.push_back(
      fmt::format("bias: {}[{}]", nameOf(bias.dtype), fmt::join(axes, ", ")));
  return fmt::format(" + bias[{}]", fmt::join(indices, ", "));
}

void addKeys(KernelText &kernel, const AttentionSpec &spec) {
  for (const auto &[name, isGiven] : {std::pair{"causal", spec.causal},
                                      {"window", spec.window},
                                      {"alibi_slopes", spec.alibi != Alibi::None},
                                      {"bias", spec.bias.has_value()},
                                      {"q_positions", spec.qPositions != Positions::None}})
    if (isGiven)
      fail(ErrorKind::Argument,
           "'{}' needs the positions of keys, but 'indices' are slots; leave hidden keys out of "
           "the lists, or list positions with a spec's 'keys' clause",
           name);
  const bool isDense = spec.q.storage == Storage::Dense;
  if (spec.indices == SlotLists::PerToken) {
    kernel.parameters.emplace_back("indices: index[tokens, _]");
    kernel.body.push_back(fmt::format("keys indices[{} + q.row, n] for n < size(indices, 1)",
                                      isDense ? "request * q.len" : "q.start"));
    return;
  }
  if (!isDense)
    fail(ErrorKind::Argument, "'q' is ragged, so 'indices' must be [tokens, k]");
  kernel.parameters.emplace_back("indices: index[batch, q.len, _]");
  kernel.body.emplace_back("keys indices[request, q.row, n] for n < size(indices, 2)");
}

/// `side` is "q" or "k".
void addPositions(KernelText &kernel, std::string_view side, Positions kind, Storage storage) {
  const std::string_view name = side == "q" ? "q_positions" : "kv_positions";
  const std::string_view index = side == "q" ? "q.row" : "k.pos";
  std::string type = kind == Positions::Offset ? "i32" : "index[]";
  std::string value = fmt::format("{} + {}", name, index);
  if (kind == Positions::PerRequestAndToken) {
    if (storage == Storage::Ragged)
      fail(ErrorKind::Argument, "'{}' is ragged, so '{}' must be [tokens]", side, name);
    type = fmt::format("index[batch, {}.len]", side);
    value = fmt::format("{}[request, {}]", name, index);
  } else if (kind == Positions::PerToken && storage == Storage::Ragged) {
    type = side == "q" ? "index[tokens]" : "index[_]";
    value = fmt::format("{}[{}.start + {}]", name, side, index);
  } else if (kind == Positions::PerToken) {
    type = fmt::format("index[{}.len]", side);
    value = fmt::format("{}[{}]", name, index);
  }
  kernel.parameters.push_back(fmt::format("{}: {}", name, type));
  kernel.body.push_back(fmt::format("let {}.pos = {}", side, value));
}

void addPositions(KernelText &kernel, const AttentionSpec &spec) {
  if (spec.qPositions != Positions::None)
    addPositions(kernel, "q", spec.qPositions, spec.q.storage);
  if (spec.kvPositions == Positions::None)
    return;
  if (spec.qPositions == Positions::None)
    fail(ErrorKind::Argument, "'kv_positions' needs 'q_positions'");
  kernel.body.emplace_back("let key = k.pos");
  addPositions(kernel, "k", spec.kvPositions, spec.k.storage);
}

void addKeep(KernelText &kernel, const AttentionSpec &spec) {
  std::vector<std::string> conditions;
  if (spec.causal)
    conditions.emplace_back(variants::causal);
  if (spec.window) {
    kernel.parameters.emplace_back("window: i32");
    conditions.push_back(fmt::format("{} < window", variants::behind));
    if (!spec.causal)
      conditions.push_back(fmt::format("{} < window", variants::ahead));
  }
  if (!conditions.empty())
    kernel.body.push_back(fmt::format("keep {}", fmt::join(conditions, " and ")));
}

void addScore(KernelText &kernel, const AttentionSpec &spec) {
  kernel.parameters.push_back(fmt::format("scale: f32 = 1 / sqrt({})", spec.q.dim));
  std::string score = "dot(q, k) * scale";
  score += applyScale(kernel, '*', "q_scale", spec.q.scale, spec.q.heads, "q.head");
  score += applyScale(kernel, '*', "k_scale", spec.k.scale, spec.k.heads, "k.head");
  if (spec.softcap) {
    kernel.parameters.emplace_back("softcap: f32");
    score = fmt::format(variants::softcap, score, "softcap");
  }
  if (spec.bias)
    score += applyBias(kernel, *spec.bias, spec.q.heads,
                       spec.kvPositions == Positions::None ? "k.pos" : "key");
  if (spec.alibi != Alibi::None) {
    const bool perRequest = spec.alibi == Alibi::PerRequestAndHead;
    kernel.parameters.push_back(
        fmt::format("alibi_slopes: f32[{}{}]", perRequest ? "batch, " : "", spec.q.heads));
    const char *slope = perRequest ? "alibi_slopes[request, q.head]" : "alibi_slopes[q.head]";
    score = spec.causal ? fmt::format(variants::causalAlibi, score, slope)
                        : fmt::format(variants::alibi, score, slope);
  }
  kernel.body.push_back("score " + score);
}

DType outDTypeOf(const AttentionSpec &spec) {
  if (spec.outDType && !isHeadDType(*spec.outDType) && spec.outDType != DType::F32)
    fail(
        ErrorKind::Argument,
        "the output cannot hold {}; choose f16, bf16, f32, e4m3, e5m2 or i8 for 'out' or its dtype",
        nameOf(*spec.outDType));
  if (spec.outDType)
    return *spec.outDType;
  for (DType dtype : {spec.q.dtype, spec.v.dtype})
    if (sizeOf(dtype) == 2)
      return dtype;
  return DType::BF16;
}

Source attentionSource(const AttentionSpec &spec) {
  const bool isIndexed = spec.indices != SlotLists::None;
  KernelText kernel{
      .kind = "attention",
      .name = "attention",
      .parameters = {headsParameter("q", spec.q), headsParameter("k", spec.k, isIndexed)},
      .result = std::string(nameOf(outDTypeOf(spec)))};
  kernel.parameters.push_back(spec.valuesInKeys ? fmt::format("v: k[:{}]", spec.v.dim)
                                                : headsParameter("v", spec.v, isIndexed));
  if (isIndexed)
    addKeys(kernel, spec);
  addPositions(kernel, spec);
  addKeep(kernel, spec);
  addScore(kernel, spec);
  if (spec.sinks == DType::Bool)
    fail(ErrorKind::Argument, "'sinks' are logits, so they must hold numbers, not bool");
  if (spec.sinks) {
    kernel.parameters.push_back(fmt::format("sinks: {}[{}]", nameOf(*spec.sinks), spec.q.heads));
    kernel.body.emplace_back(variants::sinks);
  }
  std::string factors = applyScale(kernel, '*', "v_scale", spec.v.scale, spec.k.heads, "k.head");
  factors += applyScale(kernel, '/', "out_scale", spec.outScale, spec.q.heads, "q.head");
  if (!factors.empty())
    kernel.body.push_back("output out" + factors);
  addCacheParts(kernel, spec, isIndexed);
  if (spec.precision == Precision::EightBit)
    kernel.body.emplace_back(variants::eightBits);
  return kernel.source();
}

} // namespace

Result<Source> sourceOf(const AttentionSpec &spec) {
  return guarded([&] { return attentionSource(spec); });
}

} // namespace treadle
