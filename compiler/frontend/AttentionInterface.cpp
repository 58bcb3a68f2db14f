// How an attention kernel is called. docs/language.md lists the arguments.
#include "compiler/frontend/Interface.h"
#include "compiler/frontend/MaskFormula.h"

#include <fmt/format.h>

namespace treadle::frontend {
namespace {

using attn::ParameterAttr;
using attn::Storage;

constexpr int64_t shortQuery = 16;
constexpr int64_t usualPageSize = 16;

class AttentionInterface {
public:
  explicit AttentionInterface(attn::AttentionOp op)
      : op_(op), q_(op.getQ()), k_(op.getK()), raggedQ_(q_.getStorage() == Storage::Ragged),
        isIndexed_(k_.getStorage() == Storage::Indexed), batch_(batchOf()) {}

  Interface build() && {
    interface_.name = op_.getName().str();
    addHeads();
    NamedAxes named{{ParameterAttr::batchAxis, batch_}, {ParameterAttr::tokensAxis, tokens()}};
    if (!raggedQ_)
      named[ParameterAttr::queriesAxis] = "q.shape[1]";
    if (k_.getStorage() == Storage::Dense)
      named[ParameterAttr::keysAxis] = "k.shape[1]";
    for (const ParameterAttr declared : attn::parametersOf(op_))
      addScalarOrTable(interface_, declared, named);
    addQueryLayout();
    addKeyLayout();
    addResultsAndOptions();
    addTraits();
    return std::move(interface_);
  }

private:
  Formula batchOf() const {
    const Formula listed = "(given(q_lens) ? q_lens.shape[0] : max(q_starts.shape[0] - 1, 0))";
    if (!raggedQ_)
      return "q.shape[0]";
    return isIndexed_ ? fmt::format("(given(q_starts) ? {} : 1)", listed) : listed;
  }

  Formula tokens() const { return raggedQ_ ? "q.shape[0]" : "q.shape[0] * q.shape[1]"; }

  void add(std::string name, attn::HeadsAttr heads, std::vector<Formula> leading,
           std::optional<int64_t> dim = {}) {
    interface_.parameters.push_back(
        tensorParameter(std::move(name), heads.getElement(), std::move(leading),
                        {heads.getCount(), dim.value_or(heads.getDim())}));
  }

  void addIndex(std::string name, std::vector<Formula> shape, bool optional = false) {
    interface_.parameters.push_back(
        tensorParameter(std::move(name), mlir::IndexType::get(op_.getContext()), std::move(shape)));
    interface_.parameters.back().optional = optional;
  }

  static std::vector<Formula> leadingAxesOf(const std::string &name, attn::HeadsAttr heads) {
    if (heads.getStorage() == Storage::Ragged)
      return {name + ".shape[0]"};
    return {name + ".shape[0]", name + ".shape[1]"};
  }

  void addHeads() {
    add("q", q_, std::vector<Formula>(raggedQ_ ? 1 : 2), op_.storedQueryDim());
    std::vector<Formula> keys{""};
    if (k_.getStorage() == Storage::Dense)
      keys = {batch_, ""};
    else if (k_.hasPages())
      keys = {"", k_.getPageSize() != 0 ? std::to_string(k_.getPageSize()) : ""};
    add("k", k_, keys, op_.storedKeyDim());
    if (!op_.getValuesInKeys())
      add("v", op_.getV(), leadingAxesOf("k", k_));
    if (const auto rest = op_.getQueryRest())
      add("q_rest", q_, leadingAxesOf("q", q_), *rest);
    if (const auto rest = op_.getKeyRest())
      interface_.parameters.push_back(tensorParameter(
          "k_rest", q_.getElement(), leadingAxesOf("k", k_), {k_.getCount(), *rest}));
    addSteps("k_steps", op_.getKeyStepsAttr());
    addSteps("v_steps", op_.getValueStepsAttr());
  }

  void addSteps(std::string name, mlir::DenseI32ArrayAttr axes) {
    if (axes)
      interface_.parameters.push_back(
          tensorParameter(std::move(name), mlir::Float32Type::get(op_.getContext()),
                          leadingAxesOf("k", k_), llvm::to_vector_of<int64_t>(axes.asArrayRef())));
  }

  void addValueRange(const std::string &tensor, std::string_view what, const Formula &most,
                     std::string_view meaning) {
    interface_.valueChecks.push_back(
        {tensor, fmt::format("$value >= 0 && $value <= {}", most),
         fmt::format("{} must be from 0 to {{{}}}, {}", what, most, meaning)});
  }

  void addRaggedValueChecks(const std::string &heads, const std::string &starts,
                            const std::string &lens) {
    addValueRange(starts, "a start", heads + ".shape[0]", "the number of tokens in " + heads);
    interface_.valueChecks.push_back(
        {starts, fmt::format("given({}) || $i == 0 || $value >= {}[$i - 1]", lens, starts),
         fmt::format("starts must not decrease, and the one before is {{{}[$i - 1]}}", starts)});
    addValueRange(lens, "this length", fmt::format("{}.shape[0] - {}[$i]", heads, starts),
                  fmt::format("the tokens of {} from its start on", heads));
  }

  void addStartsCheck(const std::string &starts, const std::string &lens) {
    interface_.checks.push_back(
        {fmt::format("given({1}) ? {0}.shape[0] >= {2} : {0}.shape[0] == {2} + 1", starts, lens,
                     batch_),
         fmt::format(
             "'{0}' has {{{0}.shape[0]}} entries, but a batch of {{{2}}} needs {{{2} + 1}}, "
             "or at least {{{2}}} with '{1}'",
             starts, lens, batch_)});
  }

  void addQueryLayout() {
    interface_.checks.push_back(fitsInIndex(tokens(), "the number of tokens in 'q'"));
    interface_.checks.push_back(fitsInIndex(batch_, "the number of requests"));
    if (!raggedQ_)
      return;
    addIndex("q_starts", {""}, /*optional=*/isIndexed_);
    addIndex("q_lens", {""}, /*optional=*/true);
    addStartsCheck("q_starts", "q_lens");
    if (isIndexed_) {
      interface_.checks.back().holds =
          fmt::format("!given(q_starts) || ({})", interface_.checks.back().holds);
      interface_.checks.push_back(
          {"given(q_starts) || !given(q_lens)", "'q_lens' needs 'q_starts'"});
    }
    addRaggedValueChecks("q", "q_starts", "q_lens");
  }

  void addKeyLayout() {
    if (isIndexed_) {
      addPageChecks();
      interface_.checks.push_back(
          fitsInIndex("k.shape[0] * k.shape[1]", "the number of slots in 'k'"));
      return;
    }
    const Storage storage = k_.getStorage();
    if (storage == Storage::Ragged)
      addIndex("kv_starts", {""});
    addIndex("kv_lens", {batch_}, /*optional=*/storage != Storage::Paged);
    if (storage == Storage::Dense) {
      interface_.checks.push_back(fitsInIndex("k.shape[1]", "the length of 'k'"));
      addValueRange("kv_lens", "a length", "k.shape[1]", "the length of k");
    } else if (storage == Storage::Ragged) {
      interface_.checks.push_back(fitsInIndex("k.shape[0]", "the number of tokens in 'k'"));
      addStartsCheck("kv_starts", "kv_lens");
      addRaggedValueChecks("k", "kv_starts", "kv_lens");
    } else {
      addPageTable();
    }
  }

  void addPageChecks() {
    interface_.checks.push_back(
        {"k.shape[1] > 0", "the page size, axis 1 of 'k', must be at least 1"});
    interface_.checks.push_back(fitsInIndex("k.shape[0]", "the number of pages in 'k'"));
  }

  void addPageTable() {
    const Formula capacity = "k.shape[1] * page_table.shape[1]";
    addIndex("page_table", {batch_, ""});
    addPageChecks();
    interface_.checks.push_back(fitsInIndex("max(k.shape[1], page_table.shape[1])",
                                            "the page size or the width of 'page_table'"));
    interface_.checks.push_back(
        fitsInIndex(capacity, "the page size times the width of 'page_table'"));
    addValueRange("kv_lens", "a length", capacity, "the keys that a row of page_table can hold");
    if (op_.listsKeys()) // A page that no list names may have been freed.
      return;
    interface_.valueChecks.push_back(
        {"page_table",
         "$j >= cdiv(kv_lens[$i], k.shape[1]) || ($value >= 0 && $value < k.shape[0])" +
             (op_.getKeep().empty() ? "" : fmt::format(" || !({})", pageIsSeen())),
         "k has {k.shape[0]} pages"});
  }

  /// A formula has no loops, so it asks the nearest query about the first and last key of a page.
  Formula pageIsSeen() {
    using enum attn::Coordinate;
    const Formula queries =
        raggedQ_ ? "(given(q_lens) ? q_lens[$i] : q_starts[$i + 1] - q_starts[$i])" : "q.shape[1]";
    const auto isSeen = [&](const Formula &key) {
      const Formula history = fmt::format("(kv_lens[$i] - {})", queries);
      return surelyKept(op_.getKeep().front(),
                        {{Request, "$i"},
                         {QHead, "0"},
                         {KHead, "0"},
                         {QLen, queries},
                         {KvLen, "kv_lens[$i]"},
                         {QStart, raggedQ_ ? "q_starts[$i]" : "0"},
                         {KvStart, "0"},
                         {QRow, fmt::format("max({} - {}, 0)", key, history)},
                         {QPos, fmt::format("max({}, {})", key, history)},
                         {KPos, key}});
    };
    return fmt::format("{} > 0 && ({} || {})", queries, isSeen("$j * k.shape[1]"),
                       isSeen("min(($j + 1) * k.shape[1], kv_lens[$i]) - 1"));
  }

  void addResultsAndOptions() {
    Parameter out = tensorParameter("out", op_.getOutType(), leadingAxesOf("q", q_),
                                    {q_.getCount(), op_.getV().getDim()});
    Parameter ofRow = tensorParameter("lse", mlir::Float32Type::get(op_.getContext()),
                                      leadingAxesOf("q", q_), {q_.getCount()});
    out.written = out.result = ofRow.written = ofRow.result = true;
    interface_.parameters.push_back(std::move(out));
    if (op_.hasSoftmax())
      interface_.parameters.emplace_back(ofRow).optional = true;
    for (const std::string &name : op_.rowResultNames())
      interface_.parameters.emplace_back(ofRow).name = name;
    interface_.parameters.push_back(
        {.name = "max_q_len", .dtypes = {DType::I32}, .optional = true});
    interface_.parameters.push_back(
        {.name = "batch_invariant", .dtypes = {DType::Bool}, .optional = true, .fallback = false});
  }

  void addTraits() {
    interface_.traits.push_back(
        {trait::shapeClass, shapeClassOf(op_), {0, 1, 2}, {"long", "short", "decode"}});
    std::vector<std::string> heads{"q", "k", "v", "out"};
    if (op_.getKeyRest())
      heads.emplace_back("k_rest");
    if (op_.getQueryRest())
      heads.emplace_back("q_rest");
    interface_.traits.push_back(alignment(interface_, heads));
    const attn::HeadsAttr v = op_.getV();
    if (v.getDim() * v.getElement().getIntOrFloatBitWidth() % 128 != 0) // V may be a slice of K.
      interface_.traits.back() = {trait::aligned, "0", {0}};
    if (k_.hasPages() && k_.getPageSize() == 0)
      interface_.traits.push_back({trait::pageSize, "k.shape[1]", {usualPageSize}});
  }

  attn::AttentionOp op_;
  attn::HeadsAttr q_;
  attn::HeadsAttr k_;
  bool raggedQ_;
  bool isIndexed_;
  Formula batch_;
  Interface interface_;
};

} // namespace

Formula shapeClassOf(attn::AttentionOp attention, bool mayBeLong) {
  const auto number = [](ShapeClass value) { return static_cast<int>(value); };
  const bool isRagged = attention.getQ().getStorage() == Storage::Ragged;
  const int64_t group = attention.getQ().getCount() / attention.getK().getCount();
  const Formula length = isRagged ? "(given(max_q_len) ? max_q_len : q.shape[0])" : "q.shape[1]";
  return fmt::format(
      "{0} <= {1}{2} ? {3} : ({0} <= {4} && !batch_invariant ? {5} : {6})", length,
      std::max<int64_t>(1, shortQuery / group), isRagged || mayBeLong ? " && !batch_invariant" : "",
      number(ShapeClass::Decode), shortQuery, number(ShapeClass::Short), number(ShapeClass::Long));
}

Interface attentionInterface(attn::AttentionOp attention) {
  return AttentionInterface(attention).build();
}

} // namespace treadle::frontend
