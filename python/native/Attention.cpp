#include "python/native/Attention.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace treadle::python {
namespace {

/// The arguments of treadle.attention, in this order: those of the kernel that may be arrays, its
/// scalars, and the options.
// clang-format off
constexpr auto names = std::to_array<std::string_view>({
  "q", "k", "v", "alibi_slopes", "bias", "sinks", "q_starts", "q_lens", "kv_starts", "kv_lens",
  "page_table", "indices", "q_positions", "kv_positions",
  "q_scale", "k_scale", "v_scale", "k_steps", "v_steps", "k_rest", "out", "lse", "out_scale",
  "window", "scale", "softcap", "max_q_len", "batch_invariant",
  "causal", "out_dtype", "return_lse", "schedule", "stream", "workspace", "backend", "target",
  "check_values", "deterministic", "precision"});
// clang-format on

/// A place in `names`.
using Slot = size_t;

constexpr Slot slotNamed(std::string_view name) {
  return std::ranges::find(names, name) - names.begin();
}

/// A name that is not in the list does not compile.
consteval Slot operator""_slot(const char *name, size_t size) {
  return &names.at(slotNamed({name, size})) - names.data();
}

constexpr size_t positionalSlots = "v"_slot + 1;
constexpr size_t arraySlots = "window"_slot;
constexpr size_t kernelSlots = "causal"_slot;

/// Gives the end of `names` for an unknown keyword.
Slot slotOf(nb::handle keyword) {
  // Never freed: the interpreter may be gone by the time that statics are.
  static const auto interned = [] {
    std::array<PyObject *, names.size()> strings{};
    for (Slot slot = 0; slot < names.size(); ++slot)
      strings[slot] = PyUnicode_InternFromString(std::string(names[slot]).c_str());
    return strings;
  }();
  Slot slot = std::ranges::find(interned, keyword.ptr()) - interned.begin();
  // Only a keyword that was put together at run time is not interned.
  if (std::string_view text; slot == names.size() && nb::try_cast(keyword, text))
    slot = slotNamed(text);
  return slot;
}

using Objects = std::array<nb::handle, names.size()>;
/// For each slot, its place among a kernel's parameters, if it has one.
using Places = std::array<std::optional<size_t>, kernelSlots>;

/// False if the call does not fit the signature.
bool arrange(const nb::tuple &positional, const nb::dict &named, Objects &objects) {
  const size_t count = positional.size();
  if (count > positionalSlots)
    return false;
  objects.fill(Py_None);
  std::copy_n(positional.begin(), count, objects.begin());
  size_t missing = positionalSlots - count;
  PyObject *keyword = nullptr;
  PyObject *value = nullptr;
  for (Py_ssize_t next = 0; PyDict_Next(named.ptr(), &next, &keyword, &value);) {
    const Slot slot = slotOf(keyword);
    if (slot < count || slot == names.size())
      return false;
    objects[slot] = value;
    missing -= slot < positionalSlots ? 1 : 0;
  }
  return missing == 0;
}

constexpr int64_t greatestInt = std::numeric_limits<int>::max();

/// One call's arguments, and the spec that they ask for.
class Request {
public:
  /// If it only `describes` a call, arrays may be given as Views.
  Request(std::span<const nb::handle> objects, bool describes)
      : objects_(objects), describes_(describes),
        call(object("stream"_slot), object("workspace"_slot)) {
    call.choose({object("backend"_slot), object("target"_slot), object("check_values"_slot)});
    takeHeads();
    for (Slot slot = positionalSlots; slot < arraySlots; ++slot)
      if (!object(slot).is_none())
        values[slot] = take(slot);
    if (PyTuple_Check(object("window"_slot).ptr()) || PyList_Check(object("window"_slot).ptr()))
      refuse("'window' must be one integer, not a pair: FlashAttention's window_size=(left, 0) is "
             "causal=True with window=left + 1, and (n, n) is window=n + 1");
    for (Slot slot : {"window"_slot, "scale"_slot, "softcap"_slot, "max_q_len"_slot})
      if (!object(slot).is_none())
        values[slot] =
            scalarOf(names[slot], object(slot),
                     slot == "window"_slot || slot == "max_q_len"_slot ? DType::I32 : DType::F32);
    if (flagOf(names["batch_invariant"_slot], object("batch_invariant"_slot)))
      values["batch_invariant"_slot] = true;
    describeHeads();
    describePositions();
    describeScores();
    describeOutput();
    if (!object("precision"_slot).is_none())
      spec.precision = precisionNamed(textOf(names["precision"_slot], object("precision"_slot)));
  }

  nb::handle object(Slot slot) const { return objects_[slot]; }
  bool given(Slot slot) const { return !std::holds_alternative<std::monostate>(values[slot]); }

  void place(const Places &places, std::span<Argument> arguments) const {
    for (Slot slot = 0; slot < kernelSlots; ++slot) {
      if (!given(slot))
        continue;
      if (!places[slot])
        refuse("'{}' does not apply to a dense q: it describes a ragged one, with 'q_starts'",
               names[slot]);
      arguments[*places[slot]] = values[slot];
    }
  }

  /// Kernel::resultShape() would check the whole call a second time.
  Tensor shapeOfResult(Slot slot, DType dtype) {
    Tensor result = tensor("q"_slot);
    result.dtype = dtype;
    result.shape[result.rank - 1] = slot == "out"_slot ? spec.v.dim : 0;
    result.rank -= slot == "out"_slot ? 0 : 1;
    return result;
  }

private:
  Argument take(Slot slot) {
    if (describes_ && nb::isinstance<View>(object(slot)))
      return nb::cast<const View &>(object(slot)).tensor;
    if (slot < positionalSlots)
      return call.tensor(names[slot], object(slot));
    return call.argument(names[slot], object(slot), slot == "out"_slot || slot == "lse"_slot);
  }

  void takeHeads() {
    bool needsCast = false;
    for (Slot slot = 0; slot < positionalSlots; ++slot) {
      values[slot] = take(slot);
      needsCast |= tensor(slot).dtype == DType::F32;
    }
    if (needsCast && !describes_)
      call.autocast(objects_.first(positionalSlots),
                    std::array{&values["q"_slot], &values["k"_slot], &values["v"_slot]});
  }

  Tensor &tensor(Slot slot) {
    auto *found = std::get_if<Tensor>(&values[slot]);
    if (!found)
      refuse("'{}' must be an array, not a number", names[slot]);
    return *found;
  }

  HeadsSpec heads(Slot slot, Storage storage, Slot scale) {
    const Tensor &x = tensor(slot);
    if (x.rank != (storage == Storage::Ragged ? 3 : 4))
      refuse("'{}' must be {}, but has shape {}", names[slot], layoutOf(slot, storage),
             describeShape(x));
    auto size = [&](int axis) { return int(std::min(x.shape[x.rank + axis], greatestInt)); };
    return {x.dtype, size(-2), size(-1), storage, scaleKind(scale)};
  }

  static std::string layoutOf(Slot slot, Storage storage) {
    std::string_view starts = names[slot == "q"_slot ? "q_starts"_slot : "kv_starts"_slot];
    if (storage == Storage::Dense)
      return fmt::format("[batch, seq, heads, dim], or [tokens, heads, dim] with {}", starts);
    if (storage == Storage::Ragged)
      return fmt::format("[tokens, heads, dim] when {} is given", starts);
    return "[pages, page_size, heads, dim] when page_table or indices is given";
  }

  Scale scaleKind(Slot slot) {
    auto *x = std::get_if<Tensor>(&values[slot]);
    if (!x)
      return given(slot) ? Scale::Number : Scale::None;
    if (x->rank == 0) {
      x->rank = 1;
      x->shape[0] = 1;
    }
    return x->shape[0] == 1 ? Scale::PerTensor : Scale::PerHead;
  }

  void describeHeads() {
    if (given("page_table"_slot) && given("kv_starts"_slot))
      refuse("'kv_starts' and 'page_table' cannot both be given: K and V are ragged or paged");
    Storage queries = given("q_starts"_slot) ? Storage::Ragged : Storage::Dense;
    Storage keys = given("page_table"_slot)  ? Storage::Paged
                   : given("kv_starts"_slot) ? Storage::Ragged
                                             : Storage::Dense;
    if (given("indices"_slot)) {
      describeIndices();
      queries = tensor("q"_slot).rank == 3 ? Storage::Ragged : queries;
      keys = Storage::Paged;
    }
    spec.q = heads("q"_slot, queries, "q_scale"_slot);
    spec.k = heads("k"_slot, keys, "k_scale"_slot);
    spec.v = heads("v"_slot, keys, "v_scale"_slot);
    describeSteps(spec.k, "k_steps"_slot);
    describeSteps(spec.v, "v_steps"_slot);
    if (given("k_rest"_slot)) {
      spec.kRestDim = heads("k_rest"_slot, keys, "k_scale"_slot).dim;
      if (spec.kRestDim == 0)
        refuse("'k_rest' has no channels; pass None");
    }
    spec.valuesInKeys = spec.v.dim - spec.kRestDim < spec.k.dim && spec.v.dim <= spec.k.dim &&
                        startsAlike("k"_slot, "v"_slot) && valuesHaveStepsOfKeys();
    if (spec.valuesInKeys)
      values["v"_slot] = values["v_steps"_slot] = {};
  }

  /// Whether two tensors are one view, but for the length of its last axis.
  bool startsAlike(Slot first, Slot second) {
    const Tensor &a = tensor(first), &b = tensor(second);
    return a.data && a.data == b.data && a.dtype == b.dtype && a.rank == b.rank &&
           a.strides == b.strides &&
           std::equal(a.shape.begin(), a.shape.begin() + std::max(a.rank - 1, 0), b.shape.begin());
  }

  bool valuesHaveStepsOfKeys() {
    if (!spec.k.steps || !spec.v.steps)
      return spec.k.steps == spec.v.steps;
    if (!startsAlike("k_steps"_slot, "v_steps"_slot))
      return false;
    if (spec.k.stepGroups <= 1)
      return tensor("k_steps"_slot).shape == tensor("v_steps"_slot).shape;
    return int64_t{spec.k.dim} * spec.v.stepGroups == int64_t{spec.v.dim} * spec.k.stepGroups;
  }

  void describeSteps(HeadsSpec &heads, Slot slot) {
    if (!given(slot))
      return;
    const Tensor &steps = tensor(slot);
    heads.steps = true;
    if (steps.rank == (heads.storage == Storage::Ragged ? 3 : 4))
      heads.stepGroups = int(std::clamp<int64_t>(steps.shape[steps.rank - 1], 1, greatestInt));
    if (heads.dtype == DType::U8)
      heads.dim = int(std::min(2 * int64_t{heads.dim}, greatestInt));
  }

  void describeIndices() {
    for (Slot slot : {"page_table"_slot, "kv_starts"_slot, "kv_lens"_slot})
      if (given(slot))
        refuse("'{}' and 'indices' cannot both be given: 'indices' are slots of the whole cache, "
               "each page * page_size + offset",
               names[slot]);
    spec.indices =
        tensor("indices"_slot).rank == 3 ? SlotLists::PerRequestAndRow : SlotLists::PerToken;
  }

  Positions positionsKind(Slot slot) {
    const auto *x = std::get_if<Tensor>(&values[slot]);
    if (!x)
      return given(slot) ? Positions::Offset : Positions::None;
    return x->rank == 0   ? Positions::OffsetTensor
           : x->rank == 1 ? Positions::PerToken
                          : Positions::PerRequestAndToken;
  }

  void describePositions() {
    spec.qPositions = positionsKind("q_positions"_slot);
    spec.kvPositions = positionsKind("kv_positions"_slot);
    if (spec.kvPositions < Positions::PerToken || spec.k.storage == Storage::Dense)
      return;
    // The kernel cannot tell how long these must be, and would read 0 past their end.
    const Tensor &k = tensor("k"_slot), &positions = tensor("kv_positions"_slot);
    const int64_t keys =
        given("page_table"_slot) ? k.shape[1] * tensor("page_table"_slot).shape[1] : k.shape[0];
    if (positions.shape[positions.rank - 1] < keys)
      refuse("'kv_positions' has shape {}, but needs an entry for each of the {} {}",
             describeShape(positions), keys,
             given("page_table"_slot) ? "keys that a row of 'page_table' can hold"
                                      : "tokens of 'k'");
  }

  void describeScores() {
    spec.causal = flagOf(names["causal"_slot], object("causal"_slot));
    spec.window = given("window"_slot);
    spec.softcap = given("softcap"_slot);
    if (auto *window = std::get_if<int64_t>(&values["window"_slot])) {
      if (*window < 1)
        refuse("'window' must be at least 1, or None for no window, but is {}", *window);
      *window = std::min(*window, greatestInt);
    }
    if (auto *cap = std::get_if<int64_t>(&values["softcap"_slot]))
      values["softcap"_slot] = double(*cap);
    if (auto *cap = std::get_if<double>(&values["softcap"_slot]);
        cap && !(*cap > 0 && *cap < INFINITY))
      refuse("'softcap' must be positive and finite, or None for no cap, but is {}", *cap);
    if (given("alibi_slopes"_slot))
      spec.alibi =
          tensor("alibi_slopes"_slot).rank == 2 ? Alibi::PerRequestAndHead : Alibi::PerHead;
    if (given("sinks"_slot))
      spec.sinks = tensor("sinks"_slot).dtype;
    if (given("bias"_slot))
      describeBias();
  }

  int64_t batch() {
    if (spec.q.storage == Storage::Dense)
      return tensor("q"_slot).shape[0];
    return given("q_lens"_slot) ? tensor("q_lens"_slot).shape[0]
                                : tensor("q_starts"_slot).shape[0] - 1;
  }

  /// Broadcasts the bias as NumPy would. The kernel checks the sizes that are not 1.
  void describeBias() {
    Tensor &bias = tensor("bias"_slot);
    if (!isFloat(bias.dtype))
      refuse("'bias' is added to the scores, so it must hold floats, not {}; -inf hides a key",
             nameOf(bias.dtype));
    if (bias.rank > 4)
      refuse("'bias' must broadcast to [batch, heads, queries, keys], but has shape {}",
             describeShape(bias));
    const Tensor given = bias;
    spec.bias = BiasSpec{bias.dtype};
    bias.rank = 4;
    for (int axis = 0; axis < 4; ++axis) {
      int from = axis + given.rank - 4;
      bool repeats = from < 0 || given.shape[from] == 1;
      // The batch axis repeats by its stride, so that a batch of one compiles nothing new.
      spec.bias->broadcast[axis] = repeats && axis > 0;
      bias.shape[axis] = !repeats   ? given.shape[from]
                         : axis > 0 ? 1
                                    : std::max(batch(), int64_t{0});
      bias.strides[axis] = repeats ? 0 : given.strides[from];
    }
  }

  void describeOutput() {
    spec.outScale = scaleKind("out_scale"_slot);
    if (!object("out_dtype"_slot).is_none())
      spec.outDType = dtypeNamed(textOf(names["out_dtype"_slot], object("out_dtype"_slot)));
    if (!given("out"_slot))
      return;
    DType actual = tensor("out"_slot).dtype;
    if (spec.outDType && spec.outDType != actual)
      refuse("'out' holds {}, but 'out_dtype' is {}", nameOf(actual), nameOf(*spec.outDType));
    spec.outDType = actual;
  }

  std::span<const nb::handle> objects_;
  bool describes_;

public:
  Call call;
  std::array<Argument, kernelSlots> values;
  AttentionSpec spec;
};

} // namespace

Precision precisionNamed(std::string_view name) {
  if (name != "exact" && name != "8bit")
    refuse("'precision' must be 'exact' or '8bit', not '{}'", name);
  return name == "8bit" ? Precision::EightBit : Precision::Exact;
}

struct Attention::Entry {
  Key key;
  Kernel kernel;
  nb::str spec;
  Places places;
};

std::shared_ptr<const Attention::Entry> Attention::find(const AttentionSpec &spec,
                                                        std::string_view schedule) {
  if (latest_ && latest_->key.first == spec && latest_->key.second == schedule)
    return latest_;
  Key key(spec, schedule);
  if (auto found = kernels_.find(key); found != kernels_.end())
    return latest_ = found->second;
  Source source = sourceOf(spec).value();
  source.schedule = schedule;
  Kernel kernel = withoutGil([&] {
    // Only the op spec's errors speak of arguments, and only a Source can have a schedule.
    Result<Kernel> usual = jit_.compile(spec);
    return usual && !schedule.empty() ? jit_.compile(source) : usual;
  });
  auto entry = std::make_shared<Entry>(Entry{key, kernel, nb::str(source.text.c_str())});
  for (Slot slot = 0; slot < kernelSlots; ++slot)
    if (Result<size_t> place = entry->kernel.indexOf(names[slot]))
      entry->places[slot] = *place;
  if (kernel.parameters().size() > kernelSlots)
    throw Error(ErrorKind::Internal, "the spec has a parameter that treadle.attention has not");
  if (kernels_.size() >= JitOptions().keptKernels)
    kernels_.clear();
  return latest_ = kernels_[key] = entry;
}

void Attention::forget() {
  kernels_.clear();
  latest_.reset();
}

nb::object Attention::call(const nb::tuple &positional, const nb::dict &named) {
  Objects objects;
  if (!arrange(positional, named, objects))
    return nb::not_implemented();
  return unlessDispatched([&] { return run(objects); });
}

nb::tuple Attention::describe(const nb::dict &named) {
  Objects objects;
  if (!arrange(nb::tuple(), named, objects))
    refuse("the arguments do not fit treadle.attention");
  const Request request(objects, true);
  const std::shared_ptr<const Entry> entry = find(request.spec, "");
  std::vector<Argument> values(entry->kernel.parameters().size());
  request.place(entry->places, values);
  nb::dict given;
  for (size_t index = 0; index < values.size(); ++index) {
    const char *name = entry->kernel.parameters()[index].name.c_str();
    std::visit(
        [&]<typename T>(const T &value) {
          if constexpr (std::is_same_v<T, Tensor>)
            given[name] = nb::make_tuple(shapeOf(value), tupleOf(value.strides, value.rank));
          else if constexpr (std::is_arithmetic_v<T>)
            given[name] = value;
        },
        values[index]);
  }
  return nb::make_tuple(sourceOf(request.spec).value(), given);
}

nb::object Attention::run(std::span<const nb::handle> objects) {
  Request request(objects, false);
  const std::shared_ptr<const Entry> entry =
      find(request.spec, textOf(names["schedule"_slot], request.object("schedule"_slot)));
  std::array<Argument, kernelSlots> storage;
  const std::span values = std::span(storage).first(entry->kernel.parameters().size());
  request.place(entry->places, values);
  auto result = [&](Slot slot) {
    if (request.given(slot))
      return nb::borrow(request.object(slot));
    const size_t place = entry->places[slot].value();
    const DType dtype = entry->kernel.parameters()[place].dtypes.front();
    return request.call.allocate(names[slot], request.shapeOfResult(slot, dtype), values[place]);
  };
  nb::object results = result("out"_slot);
  if (flagOf(names["return_lse"_slot], request.object("return_lse"_slot)))
    results = nb::make_tuple(results, result("lse"_slot));
  request.call.run(entry->kernel, entry->spec, values);
  return results;
}

} // namespace treadle::python
