#include "compiler/verify/MakeInputs.h"

#include "compiler/verify/BackwardInputs.h"
#include "compiler/verify/InlinedKernel.h"
#include "compiler/verify/LogitPattern.h"
#include "compiler/verify/Quantize.h"
#include "compiler/verify/Random.h"
#include "compiler/verify/Usage.h"
#include "dialect/attn/Gradients.h"
#include "runtime/Fail.h"

#include "llvm/Support/MathExtras.h"

#include <cmath>
#include <cstring>

namespace treadle::compiler {
namespace {

using attn::Coordinate;
using attn::ParameterAttr;
using attn::ParameterKind;
using attn::Storage;

constexpr int64_t maxLength = int64_t{1} << 30;
constexpr int64_t maxBatch = int64_t{1} << 24;
/// Unused tokens before each request, with Problem::gaps, and after the last.
constexpr int64_t gapTokens = 3;

void checkRange(std::string_view what, int64_t value, int64_t least, int64_t greatest) {
  if (value < least || value > greatest)
    fail(ErrorKind::Argument, "{} is {}, but must be from {} to {}", what, value, least, greatest);
}

double parseValue(const std::string &name, DType dtype, llvm::StringRef text) {
  if (dtype == DType::Bool && (text == "true" || text == "false"))
    return text == "true" ? 1 : 0;
  double value = 0;
  if (!text.getAsDouble(value) && (isFloat(dtype) || roundTo(dtype, value) == value))
    return value;
  fail(ErrorKind::Argument, "'{}' takes {} values, and \"{}\" is not one", name, nameOf(dtype),
       text.str());
}

class InputMaker {
public:
  InputMaker(const Spec &spec, const Problem &problem, Inputs &inputs)
      : spec_(spec), problem_(problem), inputs_(inputs), requests_(inputs.requests()),
        kernel_(kernelOf(spec)), usage_(findUsage(kernel_)), random_(problem.seed),
        batch_(std::ssize(requests_)) {
    for (const RequestSpan &request : requests_) {
      maxQ_ = std::max(maxQ_, request.qLength);
      maxKv_ = std::max(maxKv_, request.kvLength);
      qTokens_ = std::max(qTokens_, request.qStart + request.qLength);
      kvTokens_ = std::max(kvTokens_, request.kvStart + request.kvLength);
    }
  }

  void run() {
    namedAxes_[ParameterAttr::batchAxis] = batch_;
    auto attention = mlir::dyn_cast<attn::AttentionOp>(kernel_);
    if (attention) {
      makeHeads(attention);
      // An outline draws fewer numbers for its heads, and must have the same tables.
      random_ = Random(~problem_.seed);
    } else {
      measureTransform();
    }
    for (ParameterAttr parameter : attn::parametersOf(kernel_)) {
      if (parameter.getKind() == ParameterKind::Scalar)
        makeScalar(parameter);
      else if (!isBackward(spec_) || !isResultOfTransform(parameter))
        makeTensor(parameter);
    }
    if (isBackward(spec_))
      makeGradients();
    // Some tensors exist only once K and V have been stored.
    const auto isLate = [&](const std::string &name) {
      return attention && !attn::findParameter(kernel_, name) &&
             llvm::is_contained({"k_steps", "v_steps", "k_rest"}, name);
    };
    for (const auto &[name, text] : problem_.values)
      if (!isLate(name))
        setValue(name, text);
    if (attention && problem_.logits != Logits::Normal && !inputs_.isOutline())
      shapeLogits();
    if (attention && attention.getQueryRest())
      cutQueries(attention.storedQueryDim());
    if (attention) {
      storeCache("k", attention.storedKeyDim(), attention.getKeyStepsAttr());
      if (!attention.getValuesInKeys())
        storeCache("v", attention.getV().getDim(), attention.getValueStepsAttr());
    }
    for (const auto &[name, text] : problem_.values)
      if (isLate(name))
        setValue(name, text);
    if (attention && isBackward(spec_) && !inputs_.isOutline())
      runForward(spec_, inputs_, problem_.seed);
  }

private:
  bool isResultOfTransform(ParameterAttr parameter) const {
    auto transform = mlir::dyn_cast<attn::TransformOp>(kernel_);
    return transform && llvm::is_contained(transform.getOutputs(), parameter);
  }

  /// Those that come in, and those that go out.
  void makeGradients() {
    const auto allocateLike = [&](const std::string &name) {
      const Tensor &like = inputs_.tensor(name);
      allocate(attn::gradientName(name), {like.shape.begin(), like.shape.begin() + like.rank},
               like.rank >= 3 && name != "lse");
    };
    if (auto attention = mlir::dyn_cast<attn::AttentionOp>(kernel_)) {
      allocateLike("out");
      if (problem_.withLse && attention.hasSoftmax())
        allocateLike("lse");
    }
    for (ParameterAttr result : attn::parametersOf(kernel_))
      if (isResultOfTransform(result) && result.getElement().isFloat())
        random_.fillNormal(allocate(attn::gradientName(result.getName()), shapeOf(result),
                                    result.getShape().size() == 2),
                           1);
    llvm::for_each(attn::gradientsOf(kernel_), allocateLike);
  }

  const Parameter &parameterNamed(std::string_view name) const {
    return *llvm::find_if(spec_.interface().parameters,
                          [&](const Parameter &parameter) { return parameter.name == name; });
  }

  DType dtypeOf(std::string_view name) const {
    const std::vector<DType> &dtypes = parameterNamed(name).dtypes;
    if (dtypes.size() > 1)
      return problem_.wideIndices ? DType::I64 : DType::I32;
    return dtypes.front();
  }

  const Tensor &allocate(std::string_view name, const std::vector<int64_t> &shape, bool isHeads) {
    bool keepsLayout = isHeads || problem_.layout != Layout::HeadsFirst;
    return inputs_.allocate(name, dtypeOf(name), shape,
                            keepsLayout ? problem_.layout : Layout::Contiguous);
  }

  void makeLengths(std::string_view name, int64_t RequestSpan::*field) {
    fill(allocate(name, {batch_}, false), [&](const Index &at) { return requests_[at[0]].*field; });
  }

  void makeStarts(std::string_view name, int64_t RequestSpan::*field, int64_t end) {
    fill(allocate(name, {batch_ + 1}, false),
         [&](const Index &at) { return at[0] < batch_ ? requests_[at[0]].*field : end; });
  }

  void fillHeads(const Tensor &tensor, bool entersDot) {
    random_.fillNormal(tensor, headDeviation(tensor.dtype, entersDot));
  }

  int64_t channelsOf(attn::HeadsAttr heads) const {
    return inputs_.isOutline() ? 0 : heads.getDim();
  }

  Tensor queriesOf(size_t request) const {
    const Tensor &all = inputs_.tensor("q");
    return all.rank == 3 ? narrow(all, 0, requests_[request].qStart, requests_[request].qLength)
                         : subtensor(all, static_cast<int64_t>(request));
  }

  void makeHeads(attn::AttentionOp attention) {
    attn::HeadsAttr q = attention.getQ();
    heads_ = q.getCount();
    dim_ = std::max(q.getDim(), attention.getV().getDim());
    bool isRagged = q.getStorage() == Storage::Ragged;
    if (isRagged) {
      makeStarts("q_starts", &RequestSpan::qStart, qTokens_);
      if (problem_.gaps)
        makeLengths("q_lens", &RequestSpan::qLength);
      inputs_["max_q_len"] = maxQ_;
      qTokens_ += problem_.gaps ? gapTokens : 0;
    }
    std::vector<int64_t> shape = isRagged ? std::vector{qTokens_} : std::vector{batch_, maxQ_};
    if (!isRagged)
      namedAxes_[ParameterAttr::queriesAxis] = maxQ_;
    namedAxes_[ParameterAttr::tokensAxis] = isRagged ? qTokens_ : batch_ * maxQ_;
    shape.push_back(heads_);
    if (attention.hasSoftmax() && (problem_.withLse || isBackward(spec_)))
      allocate("lse", shape, false);
    for (const std::string &name : attention.rowResultNames())
      if (!isBackward(spec_))
        allocate(name, shape, false);
    shape.push_back(channelsOf(attention.getV()));
    allocate("out", shape, true);
    shape.back() = channelsOf(q);
    allocate("q", shape, true);
    for (size_t request = 0; request < requests_.size(); ++request)
      fillHeads(queriesOf(request), true);
    makeKeysAndValues(attention);
  }

  /// Tokens of K and V that belong to a request.
  struct LiveRun {
    int64_t outer = 0;
    int64_t first = 0;
    int64_t count = 0;
    int64_t request = 0;
    /// Of the first of them in the request.
    int64_t position = 0;

    bool isRagged = false;

    Tensor in(const Tensor &tensor) const {
      return narrow(isRagged ? tensor : subtensor(tensor, outer), 0, first, count);
    }
  };

  /// Gives requests their pages in any order. Returns the number of pages, some of them unused.
  int64_t makePageTable(int64_t pageSize) {
    int64_t pages = 2;
    for (const RequestSpan &request : requests_)
      pages += llvm::divideCeilSigned(request.kvLength, pageSize);
    const Tensor &table =
        allocate("page_table", {batch_, llvm::divideCeilSigned(maxKv_, pageSize) + 1}, false);
    std::vector<int64_t> order = random_.permutation(pages);
    fill(table, [&](const Index &at) {
      int64_t count = std::min(pageSize, requests_[at[0]].kvLength - at[1] * pageSize);
      if (count <= 0)
        return random_.pick<int64_t>({-1, INT32_MIN, INT32_MAX, pages, order.back()});
      return live_.emplace_back(LiveRun{order[live_.size()], 0, count, at[0], at[1] * pageSize})
          .outer;
    });
    return pages;
  }

  void makeKeysAndValues(attn::AttentionOp attention) {
    attn::HeadsAttr k = attention.getK();
    std::vector<int64_t> shape;
    bool needsLengths = problem_.gaps;
    if (k.getStorage() == Storage::Paged) {
      int64_t pageSize = k.getPageSize() > 0 ? k.getPageSize() : problem_.pageSize;
      shape = {makePageTable(pageSize), pageSize};
      needsLengths = true;
    } else if (k.getStorage() == Storage::Indexed) {
      shape = {maxKv_ / problem_.pageSize, problem_.pageSize};
      for (int64_t page = 0; page < shape.front(); ++page)
        live_.push_back({page, 0, problem_.pageSize, 0, page * problem_.pageSize});
      needsLengths = false;
    } else {
      for (int64_t i = 0; i < batch_; ++i)
        live_.push_back({i, requests_[i].kvStart, requests_[i].kvLength, i, 0,
                         k.getStorage() == Storage::Ragged});
      int64_t spare = problem_.gaps ? gapTokens : 0;
      if (k.getStorage() == Storage::Ragged) {
        makeStarts("kv_starts", &RequestSpan::kvStart, kvTokens_);
        shape = {kvTokens_ += spare};
      } else {
        shape = {batch_, maxKv_ + spare};
        namedAxes_[ParameterAttr::keysAxis] = shape.back();
        needsLengths |= llvm::any_of(live_, [&](const LiveRun &run) { return run.count < maxKv_; });
      }
    }
    if (needsLengths)
      makeLengths("kv_lens", &RequestSpan::kvLength);

    shape.insert(shape.end(), {k.getCount(), channelsOf(k)});
    // Each is made whole and as what it means. `storeCache` then gives it its form.
    auto make = [&](std::string_view name, bool hasSteps) {
      const bool holdsNibbles = dtypeOf(name) == DType::U8;
      const DType dtype = hasSteps ? DType::F16 : holdsNibbles ? DType::I8 : dtypeOf(name);
      const Tensor &tensor = inputs_.allocate(name, dtype, shape, problem_.layout);
      for (const LiveRun &run : live_)
        fillHeads(run.in(tensor), name == "k" || holdsNibbles);
    };
    make("k", attention.getKeySteps().has_value());
    shape.back() = channelsOf(attention.getV());
    if (!attention.getValuesInKeys())
      make("v", attention.getValueSteps().has_value());
  }

  /// `dim` is that of the argument `name`. Further channels go to `k_rest`.
  void storeCache(const std::string &name, int64_t dim, mlir::DenseI32ArrayAttr axesOfSteps) {
    const bool hasRest = name == "k" && mlir::cast<attn::AttentionOp>(kernel_).getKeyRest();
    const bool holdsNibbles = dtypeOf(name) == DType::U8;
    if (!axesOfSteps && !hasRest && !holdsNibbles)
      return;
    const Inputs before = inputs_;
    const Tensor &whole = before.tensor(name);
    const int axis = whole.rank - 1;
    const int64_t all = whole.shape[axis], cut = std::min(dim, all);
    const auto make = [&](const std::string &part, std::optional<int64_t> last) {
      std::vector<int64_t> shape(whole.shape.begin(), whole.shape.begin() + axis);
      if (last)
        shape.push_back(*last);
      return allocate(part, shape, last.has_value());
    };
    const Tensor stored = make(name, holdsNibbles ? cut / 2 : cut);
    const Tensor rest = hasRest ? make("k_rest", all - cut) : Tensor();
    const Tensor steps =
        !axesOfSteps
            ? Tensor()
            : make(name + "_steps",
                   axesOfSteps.size() == 2 ? std::optional<int64_t>(axesOfSteps[1]) : std::nullopt);
    if (inputs_.isOutline())
      return;
    for (const LiveRun &run : live_) {
      const Tensor ofRun = axesOfSteps ? run.in(steps) : Tensor();
      quantize(narrow(run.in(whole), 2, 0, cut), run.in(stored), axesOfSteps ? &ofRun : nullptr,
               random_);
      if (hasRest)
        copyElements(narrow(run.in(whole), 2, cut, all - cut), run.in(rest));
    }
  }

  void shapeLogits() {
    const InlinedKernel inlined(spec_);
    const LogitPattern pattern(inlined.op(), problem_, inputs_);
    for (int64_t request = 0; request < batch_; ++request)
      pattern.shapeQueries(queriesOf(request), request);
    for (const LiveRun &run : live_)
      pattern.shapeKeys(run.in(inputs_.tensor("k")), run.position, requests_[run.request].kvLength);
  }

  /// Q has been made whole, and is now cut in two.
  void cutQueries(int64_t dim) {
    const Inputs before = inputs_;
    const Tensor &whole = before.tensor("q");
    const int axis = whole.rank - 1;
    const int64_t all = whole.shape[axis], cut = std::min(dim, all);
    for (const auto &[name, part] : {std::pair{"q", narrow(whole, axis, 0, cut)},
                                     {"q_rest", narrow(whole, axis, cut, all - cut)}})
      copyElements(part,
                   allocate(name, {part.shape.begin(), part.shape.begin() + part.rank}, true));
  }

  void measureTransform() {
    qTokens_ = 0;
    for (const RequestSpan &request : requests_)
      qTokens_ += request.qLength;
    namedAxes_[ParameterAttr::tokensAxis] = qTokens_;
    pageSize_ = problem_.pageSize;
    for (ParameterAttr parameter : attn::parametersOf(kernel_)) {
      llvm::ArrayRef<int64_t> shape = parameter.getShape();
      if (parameter.getKind() != ParameterKind::Table && !shape.empty()) {
        heads_ = std::max(heads_, shape.front());
        dim_ = std::max(dim_, shape.back());
      }
      if (parameter.getKind() == ParameterKind::Ragged)
        maxQ_ = qTokens_;
      if (parameter.getPageSize() > 0)
        pageSize_ = parameter.getPageSize();
    }
    // There is room for every number that picks a page or a slot to be different.
    pages_ = llvm::divideCeilSigned(qTokens_, pageSize_) + 2;
    for (ParameterAttr parameter : attn::parametersOf(kernel_)) {
      const Usage &usage = usage_[parameter.getName().str()];
      if (!usage.picksPage || usage.picksRow)
        continue;
      int64_t count = 1;
      for (int64_t size : shapeOf(parameter))
        count = llvm::SaturatingMultiply<uint64_t>(count, size) % maxLength;
      pages_ = std::max(pages_, count + 2);
    }
  }

  /// A size for an axis that may have any, which holds most indices that the kernel computes.
  int64_t sizeFor(const IndexSources &index, const Usage &usage) const {
    std::pair<bool, int64_t> sizes[] = {
        {index.has(Coordinate::Entry), maxKv_ / usage.keysEach},
        {index.has(Coordinate::Request) || index.search, batch_ + 1},
        {index.has(Coordinate::QHead) || index.has(Coordinate::KHead), heads_},
        {index.has(Coordinate::Channel) || index.pair, dim_},
        {index.has(Coordinate::QRow), maxQ_},
        {index.has(Coordinate::QStart), qTokens_},
        {index.has(Coordinate::KPos) || index.has(Coordinate::QPos) || index.data, maxKv_},
        {index.has(Coordinate::KvStart), kvTokens_}};
    int64_t size = 4;
    for (auto [applies, needed] : sizes)
      size = std::max(size, applies ? needed : 0);
    return size;
  }

  std::vector<int64_t> shapeOf(ParameterAttr parameter) {
    const Usage &usage = usage_[parameter.getName().str()];
    std::vector<int64_t> shape;
    if (parameter.getKind() == ParameterKind::Dense)
      shape = {batch_, maxQ_};
    if (parameter.getKind() == ParameterKind::Ragged)
      shape = {qTokens_};
    if (parameter.getKind() == ParameterKind::Paged)
      shape = {pages_, parameter.getPageSize() > 0 ? parameter.getPageSize() : pageSize_};
    for (auto [axis, size] : llvm::enumerate(parameter.getShape())) {
      if (size >= 0)
        shape.push_back(size);
      else if (auto named = namedAxes_.find(size); named != namedAxes_.end())
        shape.push_back(named->second);
      else
        shape.push_back(usage.isSearched ? batch_ + 1 : sizeFor(usage.axes[axis], usage));
    }
    if (attn::isNibble(parameter.getElement()))
      shape.back() /= 2;
    return shape;
  }

  /// Only a name tells a slope or a RoPE base from any other factor.
  std::optional<double> plausibleReal(llvm::StringRef name) {
    if (name.contains("theta") || name.contains("base"))
      return 10000;
    if (name.contains("drop"))
      return 0.25;
    if (name.contains("eps"))
      return 1e-6;
    if (name.contains("cap") || name.contains("limit"))
      return random_.uniform(2, 6);
    if (name.contains("slope") || name.contains("freq"))
      return std::exp2(random_.uniform(-8, -1));
    if (name.ends_with("_scale") || name.contains("step"))
      return random_.uniform(0.25, 1.25);
    if (name.contains("scale"))
      return random_.uniform(0.05, 0.2);
    return std::nullopt;
  }

  void makeScalar(ParameterAttr parameter) {
    llvm::StringRef name = parameter.getName();
    Argument &argument = inputs_[name];
    if (!std::holds_alternative<std::monostate>(argument))
      return;
    DType dtype = dtypeOf(name);
    if (dtype == DType::Bool)
      argument = true;
    else if (isFloat(dtype))
      argument = roundTo(dtype, plausibleReal(name).value_or(random_.uniform(0.5, 1.5)));
    else
      argument = random_.between(maxKv_ / 8 + 1, maxKv_ / 2 + 1);
  }

  void makeTensor(ParameterAttr parameter) {
    std::string name = parameter.getName().str();
    bool isHeads = parameter.getKind() != ParameterKind::Table && parameter.getShape().size() == 2;
    const Tensor &tensor = allocate(name, shapeOf(parameter), isHeads);
    const Usage &usage = usage_[name];
    if (parameterNamed(name).result || parameter.getKind() == ParameterKind::Paged)
      return;
    if (isHeads)
      fillHeads(tensor, false);
    else if (parameter.getElement().isInteger(64))
      fillWideIntegers(tensor, usage);
    else if (!isFloat(tensor.dtype))
      fillIntegers(tensor, usage);
    else if (plausibleReal(name) || (usage.isFactor && tensor.rank <= 1))
      fill(tensor,
           [&](const Index &) { return plausibleReal(name).value_or(random_.uniform(0.5, 1.5)); });
    else
      random_.fillNormal(tensor, 1);
  }

  void fillIntegers(const Tensor &tensor, const Usage &usage) {
    auto fillBetween = [&](int64_t low, int64_t high) {
      fill(tensor, [&](const Index &) { return random_.between(low, high); });
    };
    if (usage.isSearched) {
      int64_t steps = std::max<int64_t>(tensor.shape[0] - 1, 1);
      fill(tensor, [&](const Index &at) { return qTokens_ * at[0] / steps; });
    } else if (usage.picksPage) {
      // No two tokens share a slot, and some have none.
      std::vector<int64_t> free = random_.permutation(pages_ * (usage.picksRow ? pageSize_ : 1));
      size_t taken = 0;
      fill(tensor, [&](const Index &) {
        return taken == free.size() || random_.chance(0.02) ? -1 : free[taken++];
      });
    } else if (usage.picksRow) {
      fillBetween(0, pageSize_ - 1);
    } else if (usage.picksKey && tensor.dtype != DType::Bool) {
      // Some entries are unused, and some of those hold wild numbers.
      const int64_t choices = llvm::divideCeilSigned(std::max<int64_t>(maxKv_, 1), usage.keysEach);
      fill(tensor, [&](const Index &) {
        return random_.chance(0.1) ? random_.pick<int64_t>({-1, -1, INT32_MIN + 1, INT32_MAX})
                                   : random_.between(0, choices - 1);
      });
    } else if (tensor.dtype == DType::Bool ||
               (usage.isFlag && !usage.isIdentity && !usage.isAmount)) {
      fill(tensor, [&](const Index &) { return random_.chance(0.7); });
    } else if (usage.isIdentity) {
      double meanRun = std::max(static_cast<double>(maxKv_) / 5, 2.0);
      int64_t id = 0;
      fill(tensor, [&](const Index &) { return (id += random_.chance(1 / meanRun)) % 128; });
    } else if (usage.isBits) {
      auto greatest = static_cast<int64_t>(std::min<double>(maxValue(tensor.dtype), INT32_MAX));
      fillBetween(tensor.dtype == DType::U8 ? 0 : -greatest, greatest);
    } else if (usage.isInMask || usage.isIndex) {
      fillBetween(0, std::max<int64_t>(maxKv_ - 1, 0));
    } else {
      // A transform's integers are positions.
      fillBetween(0, mlir::isa<attn::TransformOp>(kernel_) ? (1 << 20) - 1 : 7);
    }
    if (mlir::isa<attn::AttentionOp>(kernel_))
      sprinkleBorderline(tensor, usage);
  }

  /// Makes each comparison of a table with a constant come out both ways.
  void sprinkleBorderline(const Tensor &tensor, const Usage &usage) {
    const std::vector<double> values(usage.borderline.begin(), usage.borderline.end());
    // Flags and ids hold 0 and 1 already.
    if (values.empty() || (!usage.isAmount && values.front() >= 0 && values.back() <= 1))
      return;
    fill(tensor, [&](const Index &at) {
      return random_.chance(0.25) ? values[random_.between(0, std::ssize(values) - 1)]
                                  : elementAt(tensor, at);
    });
  }

  /// Ids and bits go into the high word, which a kernel that reads 32 bits would miss.
  void fillWideIntegers(const Tensor &tensor, const Usage &usage) {
    fillIntegers(tensor, usage);
    if (usage.isIndex || usage.picksPage || usage.picksRow || !(usage.isIdentity || usage.isBits))
      return;
    fill(tensor, [&](const Index &at) {
      return usage.isIdentity ? elementAt(tensor, at) * 0x1p32 : elementAt(tensor, at) * 0x200001;
    });
  }

  void setValue(const std::string &name, const std::string &text) {
    Argument &argument = inputs_[name];
    const Parameter &parameter = parameterNamed(name);
    // Beyond 2^53, a double would lose the last bits.
    if (int64_t whole = 0;
        dtypeOf(name) == DType::I64 && !llvm::StringRef(text).getAsInteger(10, whole)) {
      if (const auto *table = std::get_if<Tensor>(&argument)) {
        forEachElement(*table, [&](const Index &, std::byte *address) {
          std::memcpy(address, &whole, sizeof whole);
        });
        return;
      }
      if (!parameter.isTensor) {
        argument = whole;
        return;
      }
    }
    double value = parseValue(name, dtypeOf(name), text);
    if (const auto *tensor = std::get_if<Tensor>(&argument); tensor && !parameter.result)
      fill(*tensor, [&](const Index &) { return value; });
    else if (parameter.isTensor)
      fail(ErrorKind::Argument, "'{}' is not an input of this call, so it takes no value", name);
    else if (dtypeOf(name) == DType::Bool)
      argument = value != 0;
    else if (isFloat(dtypeOf(name)))
      argument = roundTo(dtypeOf(name), value);
    else
      argument = static_cast<int64_t>(value);
  }

  const Spec &spec_;
  const Problem &problem_;
  Inputs &inputs_;
  std::span<const RequestSpan> requests_;
  mlir::Operation *kernel_;
  std::map<std::string, Usage> usage_;
  Random random_;
  int64_t batch_;
  int64_t maxQ_ = 0, maxKv_ = 0, qTokens_ = 0, kvTokens_ = 0;
  int64_t heads_ = 0, dim_ = 0;
  std::map<int64_t, int64_t> namedAxes_;
  std::vector<LiveRun> live_;
  /// Of a transform's caches.
  int64_t pages_ = 0, pageSize_ = 0;
};

} // namespace

double headDeviation(DType dtype, bool entersDot) {
  // Integers stay small in Q and K, so that the softmax is not all on one key.
  return isFloat(dtype) ? 1 : entersDot ? 2 : 40;
}

std::vector<RequestSpan> placeRequests(const Spec &spec, const Problem &problem) {
  const std::vector<int64_t> &qLengths = problem.qLengths, &kvLengths = problem.kvLengths;
  if (!qLengths.empty() && !kvLengths.empty() && qLengths.size() != kvLengths.size())
    fail(ErrorKind::Argument, "there are {} query lengths but {} key lengths", qLengths.size(),
         kvLengths.size());
  int64_t listed = std::max(std::ssize(qLengths), std::ssize(kvLengths));
  int64_t batch = listed > 0 ? listed : problem.batch;
  checkRange("the batch size", batch, 0, maxBatch);
  checkRange("the page size", problem.pageSize, 1, maxLength);

  auto attention = mlir::dyn_cast<attn::AttentionOp>(kernelOf(spec));
  bool raggedQ = attention && attention.getQ().getStorage() == Storage::Ragged;
  bool raggedKv = attention && attention.getK().getStorage() == Storage::Ragged;
  int64_t gap = problem.gaps ? gapTokens : 0;
  std::vector<RequestSpan> requests;
  RequestSpan last;
  for (int64_t i = 0; i < batch; ++i) {
    last = {raggedQ ? last.qStart + last.qLength + gap : 0,
            qLengths.empty() ? problem.qLength : qLengths[i],
            raggedKv ? last.kvStart + last.kvLength + gap : 0,
            kvLengths.empty() ? problem.kvLength : kvLengths[i]};
    checkRange("a query length", last.qLength, 0, maxLength);
    checkRange("a key length", last.kvLength, 0, maxLength);
    if (attention && !raggedQ && i > 0 && last.qLength != requests.front().qLength)
      fail(ErrorKind::Argument, "q is dense, so query lengths must be equal, not {} and {}",
           requests.front().qLength, last.qLength);
    requests.push_back(last);
  }
  // All requests have the whole cache as their keys.
  if (attention && attention.getK().getStorage() == Storage::Indexed && batch > 0) {
    const int64_t longest = std::ranges::max(requests, {}, &RequestSpan::kvLength).kvLength;
    for (RequestSpan &request : requests)
      request.kvLength = llvm::divideCeilSigned(longest, problem.pageSize) * problem.pageSize;
  }
  return requests;
}

void makeArguments(const Spec &spec, const Problem &problem, Inputs &inputs) {
  InputMaker(spec, problem, inputs).run();
}

} // namespace treadle::compiler
