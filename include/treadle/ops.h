// The common variants as plain structs. They only build spec text, which `sourceOf` shows.
//
// A struct holds what the generated code depends on. Everything else is an argument of the call,
// named in the comment of the field that adds it.
#pragma once

#include "treadle/error.h"
#include "treadle/source.h"
#include "treadle/tensor.h"

#include <array>
#include <compare>
#include <optional>
#include <variant>
#include <vector>

namespace treadle {

enum class Storage : uint8_t {
  Dense,  ///< [batch, seq, heads, dim]
  Ragged, ///< [tokens, heads, dim]
  Paged,  ///< [pages, page size, heads, dim]
};

/// How the scale of a tensor is passed. A value means `stored * scale`.
enum class Scale : uint8_t {
  None,
  Number,    ///< A float.
  PerTensor, ///< An f32 tensor [1].
  PerHead,   ///< An f32 tensor [heads].
};

/// Q, K or V.
struct HeadsSpec {
  DType dtype = DType::BF16;
  int heads = 0;
  int dim = 0;
  Storage storage = Storage::Dense;
  Scale scale = Scale::None; ///< Adds `q_scale`, `k_scale` or `v_scale`.
  /// Adds `k_steps` or `v_steps`: an f32 tensor of this one's shape less its last axis, with a
  /// factor for each token and head. The dtype may then be U8, for two i4 in a byte; `dim` counts
  /// the i4.
  bool steps = false;
  /// If not 0, the steps have a last axis of this size, for equal groups of channels.
  int stepGroups = 0;

  auto operator<=>(const HeadsSpec &) const = default;
};

/// A tensor [batch, query heads, query rows, keys] that is added to the scores.
struct BiasSpec {
  DType dtype = DType::F32;
  /// The axes that have size 1 and are repeated.
  std::array<bool, 4> broadcast{};

  auto operator<=>(const BiasSpec &) const = default;
};

enum class Alibi : uint8_t {
  None,
  PerHead,           ///< An f32 tensor [query heads].
  PerRequestAndHead, ///< An f32 tensor [batch, query heads].
};

/// Lists of the slots of a paged K and V that each query sees. A negative one is skipped.
enum class SlotLists : uint8_t {
  None,
  PerToken,         ///< An index tensor [tokens, k].
  PerRequestAndRow, ///< An index tensor [batch, seq, k], for a dense Q.
};

/// How the positions of queries or keys in a longer sequence are passed. Tensors are i32 or i64.
enum class Positions : uint8_t {
  None,
  Offset,             ///< An integer: the position of each request's first.
  OffsetTensor,       ///< The same as a tensor with no axes.
  PerToken,           ///< [tokens] if they are ragged, and else [seq] for all requests.
  PerRequestAndToken, ///< [batch, seq]. For paged keys, `seq` counts within a request.
};

/// What the tensor cores multiply.
enum class Precision : uint8_t {
  Exact,
  EightBit, ///< Q, K, V and the weights may be rounded to 8 bits, where that is faster.
};

/// A score is scaled, soft-capped, biased and masked, in that order. The kernel takes `q`, `k`,
/// `v`, `out` and the other arguments of every attention spec, and `scale`, which is
/// 1 / sqrt(q.dim) when left out.
struct AttentionSpec {
  HeadsSpec q{};
  HeadsSpec k{};
  HeadsSpec v{};
  /// V is the first `v.dim` channels of K, and there is no argument `v`.
  bool valuesInKeys = false;
  /// Aligned bottom-right.
  bool causal = false;
  /// Adds the integer `window`, and keeps |q.pos - k.pos| < window.
  bool window = false;
  /// Adds the float `softcap`.
  bool softcap = false;
  Alibi alibi = Alibi::None;      ///< Adds `alibi_slopes`.
  std::optional<BiasSpec> bias{}; ///< Adds `bias`.
  /// Adds `sinks`, a tensor [query heads] of this dtype.
  std::optional<DType> sinks{};
  /// By default Q's dtype if that has 16 bits, else V's if that has, else bf16.
  std::optional<DType> outDType{};
  Scale outScale = Scale::None; ///< Adds `out_scale`, which the result is divided by.
  /// Adds `indices`, in place of `page_table` and `kv_lens`.
  SlotLists indices = SlotLists::None;
  /// These add `q_positions` and `kv_positions`, which `causal`, `window` and ALiBi go by.
  Positions qPositions = Positions::None;
  Positions kvPositions = Positions::None;
  Precision precision = Precision::Exact;
  /// Adds `k_rest`, which holds this many channels of K after those of `k`, in Q's dtype.
  int kRestDim = 0;

  auto operator<=>(const AttentionSpec &) const = default;
};

// The types of Hugging Face's `rope_scaling`, with its fields and defaults.

struct LinearScaling {
  double factor = 1;
};

/// Dynamic NTK. Adds the integer `seq_len`: the greatest position plus 1.
struct DynamicScaling {
  double factor = 1;
  int maxPositionEmbeddings = 0;
};

struct Llama3Scaling {
  double factor = 8;
  double lowFreqFactor = 1;
  double highFreqFactor = 4;
  int originalMaxPositionEmbeddings = 8192;
};

struct YarnScaling {
  double factor = 1;
  int originalMaxPositionEmbeddings = 0;
  /// By default derived from `factor`, and from `mscale` and `mscaleAllDim` if neither is 0.
  std::optional<double> attentionFactor{};
  double betaFast = 32;
  double betaSlow = 1;
  double mscale = 0;
  double mscaleAllDim = 0;
  bool truncate = true;
};

/// Adds the integer `seq_len`. The long factors apply when it is above the original maximum.
struct LongRopeScaling {
  /// One for each pair.
  std::vector<double> shortFactor{};
  std::vector<double> longFactor{};
  int originalMaxPositionEmbeddings = 0;
  /// The extended maximum over the original one.
  double factor = 1;
  /// By default derived from `factor`.
  std::optional<double> attentionFactor{};
};

using RopeScaling = std::variant<std::monostate, LinearScaling, DynamicScaling, Llama3Scaling,
                                 YarnScaling, LongRopeScaling>;

/// Multiplies every channel of Q by 1 + beta * log(1 + floor(position / period)). Adds the float
/// `llama_4_scaling_beta` and the integer `llama_4_scaling_period`.
struct QueryScaling {
  double beta = 0;
  int period = 0;
};

/// Rotates `q` and `k`, both [tokens, heads, dim], by `positions`, an i32 or i64 tensor [tokens].
struct RopeSpec {
  DType dtype = DType::BF16;
  int qHeads = 0;
  int kHeads = 0; ///< With 0 there is no K.
  int dim = 0;
  int rotaryDim = 0; ///< The leading channels that rotate. 0 means all.
  /// Pairs (2n, 2n + 1) instead of (n, n + rotaryDim / 2).
  bool interleaved = false;
  double theta = 1e4;
  RopeScaling scaling{};
  /// Adds `cos_sin`, a tensor [positions, rotaryDim] of this dtype that replaces `theta` and
  /// `scaling`. A row holds the cosines, then the sines.
  std::optional<DType> cosSin{};
  /// M-RoPE: how many consecutive pairs follow each axis. `positions` is then [tokens, axes].
  std::vector<int> sections{};
  /// Otherwise the results are `q_out` and `k_out`.
  bool inPlace = false;
  /// Dense puts [batch, seq] in the place of every [tokens].
  Storage storage = Storage::Ragged;
  /// The axes take turns: pair n follows axis n % axes until that axis has had its section, and
  /// axis 0 after that.
  bool interleavedSections = false;
  /// The pairs from this one on have frequency 0, as in Hugging Face's type "proportional".
  std::optional<int> firstStillPair{};
  std::optional<QueryScaling> queryScaling{};
};

/// Joins the attention results over disjoint sets of keys: `out0`, `out1`, ..., each
/// [tokens, heads, dim], and `lse0`, `lse1`, ..., each f32 [tokens, heads], into `out` and `lse`.
/// A part whose LSE is -inf or +inf is empty.
struct MergeSpec {
  DType dtype = DType::BF16;
  int heads = 0;
  int dim = 0;
  int parts = 2;
  /// Dense puts [batch, seq] in the place of every [tokens].
  Storage storage = Storage::Ragged;
};

/// Writes `k` and `v`, both [tokens, heads, dim], into `k_cache` and `v_cache`, both
/// [pages, page size, heads, dim], at `slots`, an i32 or i64 tensor [tokens]. A slot is
/// page * page size + offset. One outside the cache, such as -1, is skipped.
struct CacheWriteSpec {
  DType dtype = DType::BF16;
  int heads = 0;
  int dim = 0;
  /// By default `dim`. With 0 there is no V.
  std::optional<int> valueDim{};
  /// By default `dtype`.
  std::optional<DType> cacheDType{};
  Scale kScale = Scale::None; ///< Adds `k_scale`, which K is divided by.
  Scale vScale = Scale::None; ///< Adds `v_scale`.
  /// Dense puts [batch, seq] in the place of every [tokens].
  Storage storage = Storage::Ragged;
  /// The steps of each token and head, which are chosen so that its largest channel fills the
  /// cache's dtype. 1 adds `k_steps` or `v_steps`, f32 [pages, page size, heads]. More add such a
  /// tensor for each equal group of channels: `k_steps0`, `k_steps1`, ... With steps the cache may
  /// be U8, for two i4 in a byte.
  int kSteps = 0;
  int vSteps = 0;
  /// Adds `k_last`, [tokens, heads, kRestDim], which is written as it is to the cache `k_rest`.
  int kRestDim = 0;
};

/// All that lies between a layer's projections and its attention, in one launch: an RMS norm of
/// each head of Q and K, RoPE, quantization, and the write of K and V as in CacheWriteSpec.
struct RopeAndCacheWriteSpec {
  /// Describes Q and K. With `inPlace` Q is overwritten, and otherwise the result is `q_out`.
  RopeSpec rope{};
  /// By default `rope.dim`. With 0 there is no V.
  std::optional<int> valueDim{};
  /// By default `rope.dtype`.
  std::optional<DType> cacheDType{};
  std::optional<DType> qOutDType{};
  /// Adds `q_norm` or `k_norm`, a tensor [dim] of this dtype that holds the norm's weights; and the
  /// float `norm_eps`, which is 1e-6 when left out.
  std::optional<DType> qNorm{};
  std::optional<DType> kNorm{};
  Scale qScale = Scale::None; ///< Adds `q_scale`, which Q is divided by.
  Scale kScale = Scale::None; ///< Adds `k_scale`.
  Scale vScale = Scale::None; ///< Adds `v_scale`.
  /// As in CacheWriteSpec.
  int kSteps = 0;
  int vSteps = 0;
};

TREADLE_API Result<Source> sourceOf(const AttentionSpec &spec);
TREADLE_API Result<Source> sourceOf(const RopeSpec &spec);
TREADLE_API Result<Source> sourceOf(const MergeSpec &spec);
TREADLE_API Result<Source> sourceOf(const CacheWriteSpec &spec);
TREADLE_API Result<Source> sourceOf(const RopeAndCacheWriteSpec &spec);

} // namespace treadle
