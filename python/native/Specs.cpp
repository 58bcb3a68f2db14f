// The op specs that Python fills in. The scalings' fields have the names of Hugging Face's keys.
#include "compiler/ops/Variants.h"
#include "python/native/Attention.h"
#include "python/native/Bindings.h"
#include "python/native/View.h"
#include "treadle/ops.h"

#include <fmt/ranges.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

namespace treadle::python {
namespace {

void bindScalings(nb::module_ &module) {
  const char *original = "original_max_position_embeddings";
  nb::class_<LinearScaling>(module, "LinearScaling")
      .def(nb::init<>())
      .def_rw("factor", &LinearScaling::factor);
  nb::class_<DynamicScaling>(module, "DynamicScaling")
      .def(nb::init<>())
      .def_rw("factor", &DynamicScaling::factor)
      .def_rw("max_position_embeddings", &DynamicScaling::maxPositionEmbeddings);
  nb::class_<Llama3Scaling>(module, "Llama3Scaling")
      .def(nb::init<>())
      .def_rw("factor", &Llama3Scaling::factor)
      .def_rw("low_freq_factor", &Llama3Scaling::lowFreqFactor)
      .def_rw("high_freq_factor", &Llama3Scaling::highFreqFactor)
      .def_rw(original, &Llama3Scaling::originalMaxPositionEmbeddings);
  nb::class_<YarnScaling>(module, "YarnScaling")
      .def(nb::init<>())
      .def_rw("factor", &YarnScaling::factor)
      .def_rw(original, &YarnScaling::originalMaxPositionEmbeddings)
      .def_rw("attention_factor", &YarnScaling::attentionFactor)
      .def_rw("beta_fast", &YarnScaling::betaFast)
      .def_rw("beta_slow", &YarnScaling::betaSlow)
      .def_rw("mscale", &YarnScaling::mscale)
      .def_rw("mscale_all_dim", &YarnScaling::mscaleAllDim)
      .def_rw("truncate", &YarnScaling::truncate);
  nb::class_<LongRopeScaling>(module, "LongRopeScaling")
      .def(nb::init<>())
      .def_rw("short_factor", &LongRopeScaling::shortFactor)
      .def_rw("long_factor", &LongRopeScaling::longFactor)
      .def_rw(original, &LongRopeScaling::originalMaxPositionEmbeddings)
      .def_rw("factor", &LongRopeScaling::factor)
      .def_rw("attention_factor", &LongRopeScaling::attentionFactor);
}

void bindVariants(nb::module_ &module) {
  module.attr("CAUSAL") = variants::causal;
  module.attr("BEHIND") = variants::behind;
  module.attr("AHEAD") = variants::ahead;
  module.attr("SOFTCAP") = variants::softcap;
  module.attr("ALIBI") = variants::alibi;
  module.attr("CAUSAL_ALIBI") = variants::causalAlibi;
  module.attr("SINKS") = variants::sinks;
  module.attr("EIGHT_BITS") = variants::eightBits;
}

Storage storageOf(bool dense) { return dense ? Storage::Dense : Storage::Ragged; }

RopeSpec ropeSpec(std::string_view dtype, bool dense, int qHeads, int kHeads, int dim,
                  int rotaryDim, bool interleaved, double theta, RopeScaling scaling,
                  std::optional<std::string_view> cosSin, std::vector<int> sections, bool inPlace,
                  bool interleavedSections, std::optional<int> firstStillPair,
                  std::optional<std::pair<double, int>> queryScaling) {
  RopeSpec spec{.dtype = dtypeNamed(dtype),
                .qHeads = qHeads,
                .kHeads = kHeads,
                .dim = dim,
                .rotaryDim = rotaryDim,
                .interleaved = interleaved,
                .theta = theta,
                .scaling = std::move(scaling),
                .sections = std::move(sections),
                .inPlace = inPlace,
                .interleavedSections = interleavedSections,
                .firstStillPair = firstStillPair};
  spec.storage = storageOf(dense);
  if (cosSin)
    spec.cosSin = dtypeNamed(*cosSin);
  if (queryScaling)
    spec.queryScaling = QueryScaling{queryScaling->first, queryScaling->second};
  return spec;
}

using Name = std::optional<std::string_view>;

std::optional<DType> optionalDType(Name name) {
  return name ? std::optional(dtypeNamed(*name)) : std::nullopt;
}

template <typename Enum, size_t Count>
Enum oneOf(std::string_view what, std::string_view name,
           const std::array<std::string_view, Count> &names) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end())
    refuse("{} must be one of {}, but is '{}'", what, fmt::to_string(fmt::join(names, ", ")), name);
  return static_cast<Enum>(found - names.begin());
}

Scale scaleNamed(Name name) {
  constexpr auto names = std::to_array<std::string_view>({"none", "number", "tensor", "heads"});
  return oneOf<Scale>("the kind of a scale", name.value_or("none"), names);
}

Positions positionsNamed(Name name) {
  constexpr auto names =
      std::to_array<std::string_view>({"none", "number", "tensor", "tokens", "requests"});
  return oneOf<Positions>("the kind of positions", name.value_or("none"), names);
}

HeadsSpec headsSpec(std::string_view dtype, int heads, int dim, std::string_view layout, Name scale,
                    std::optional<int> steps) {
  constexpr auto names = std::to_array<std::string_view>({"dense", "ragged", "paged"});
  return {dtypeNamed(dtype),
          heads,
          dim,
          oneOf<Storage>("a layout", layout, names),
          scaleNamed(scale),
          steps.has_value(),
          steps.value_or(0)};
}

Source attentionSource(const HeadsSpec &q, const HeadsSpec &k, const HeadsSpec &v,
                       bool valuesInKeys, bool causal, bool window, bool softcap, Name alibi,
                       Name sinks, Name outDType, Name outScale, Name indices, Name qPositions,
                       Name kvPositions, std::string_view precision, int kRestDim) {
  constexpr auto alibis = std::to_array<std::string_view>({"none", "heads", "requests"});
  constexpr auto lists = std::to_array<std::string_view>({"none", "tokens", "requests"});
  return sourceOf(AttentionSpec{.q = q,
                                .k = k,
                                .v = v,
                                .valuesInKeys = valuesInKeys,
                                .causal = causal,
                                .window = window,
                                .softcap = softcap,
                                .alibi = oneOf<Alibi>("'alibi'", alibi.value_or("none"), alibis),
                                .sinks = optionalDType(sinks),
                                .outDType = optionalDType(outDType),
                                .outScale = scaleNamed(outScale),
                                .indices =
                                    oneOf<SlotLists>("'indices'", indices.value_or("none"), lists),
                                .qPositions = positionsNamed(qPositions),
                                .kvPositions = positionsNamed(kvPositions),
                                .precision = precisionNamed(precision),
                                .kRestDim = kRestDim})
      .value();
}

Source cacheWriteSource(std::string_view dtype, bool dense, int heads, int dim, int valueDim,
                        Name cacheDType, Name kScale, Name vScale, int kSteps, int vSteps,
                        int kRestDim) {
  return sourceOf(CacheWriteSpec{dtypeNamed(dtype), heads, dim, valueDim, optionalDType(cacheDType),
                                 scaleNamed(kScale), scaleNamed(vScale), storageOf(dense), kSteps,
                                 vSteps, kRestDim})
      .value();
}

Source ropeAndCacheWriteSource(const RopeSpec &rope, int valueDim, Name cacheDType, Name kScale,
                               Name vScale, int kSteps, int vSteps, Name qOutDType, Name qScale,
                               Name qNorm, Name kNorm) {
  return sourceOf(RopeAndCacheWriteSpec{rope, valueDim, optionalDType(cacheDType),
                                        optionalDType(qOutDType), optionalDType(qNorm),
                                        optionalDType(kNorm), scaleNamed(qScale),
                                        scaleNamed(kScale), scaleNamed(vScale), kSteps, vSteps})
      .value();
}

Source mergeSource(std::string_view dtype, bool dense, int heads, int dim, int parts) {
  MergeSpec spec{.dtype = dtypeNamed(dtype), .heads = heads, .dim = dim, .parts = parts};
  spec.storage = storageOf(dense);
  return sourceOf(spec).value();
}

} // namespace

void bindSpecs(nb::module_ &module) {
  using namespace nb::literals;
  bindScalings(module);
  bindVariants(module);
  const nb::class_<RopeSpec> rope(module, "RopeSpec");
  const nb::class_<HeadsSpec> heads(module, "HeadsSpec");
  module.def("heads_spec", headsSpec);
  module.def("attention_source", attentionSource);
  module.def("cache_write_source", cacheWriteSource);
  module.def("rope_and_cache_write_source", ropeAndCacheWriteSource);
  module.def("rope_source", [](const RopeSpec &spec) { return sourceOf(spec).value(); });
  module.def("rope_spec", ropeSpec, "dtype"_a, "dense"_a, "q_heads"_a, "k_heads"_a, "dim"_a,
             "rotary_dim"_a, "interleaved"_a, "theta"_a, "scaling"_a.none(), "cos_sin"_a.none(),
             "sections"_a, "in_place"_a, "interleaved_sections"_a, "first_still_pair"_a.none(),
             "query_scaling"_a.none());
  module.def("merge_source", mergeSource);
}

} // namespace treadle::python
