// The rules that both the verifiers and the language's checker enforce, in the language's words.
#include "dialect/attn/Queries.h"

#include <fmt/format.h>

namespace treadle::attn {
namespace {

using Verdict = std::optional<Violation>;

constexpr int64_t maxLatentKeyDim = 576;
constexpr int64_t maxLatentValueDim = 512;

std::string_view spelling(mlir::Type stored) {
  const std::optional<DType> dtype = dtypeOf(stored);
  if (!dtype)
    return isNibble(stored) ? "i4" : "an unknown type";
  return stored.isIndex() ? "index" : nameOf(*dtype);
}

Verdict checkExtents(const std::string &name, int64_t heads, int64_t dim, int64_t maxDim) {
  if (heads < 1 || heads > maxHeads)
    return Violation{name, fmt::format("'{}' has {} heads", name, heads),
                     fmt::format("the number of heads is from 1 to {}", maxHeads)};
  if (dim < 1 || dim > maxDim)
    return Violation{name, fmt::format("'{}' has a head dim of {}", name, dim),
                     fmt::format("its head dim is from 1 to {}", maxDim)};
  return std::nullopt;
}

Verdict checkWholeBytes(const std::string &name, mlir::Type stored, int64_t dim) {
  if (isNibble(stored) && dim % 2 != 0)
    return Violation{name, fmt::format("'{}' holds i4, but has a head dim of {}", name, dim),
                     "a byte holds two channels, so their number must be even"};
  return std::nullopt;
}

Verdict checkOneOfHeads(const std::string &name, HeadsAttr heads, int64_t maxDim) {
  if (!isHeadElement(heads.getElement()) && (name == "q" || !isNibble(heads.getElement())))
    return Violation{name, fmt::format("'{}' cannot hold {}", name, spelling(heads.getElement())),
                     "q, k and v hold f16, bf16, e4m3, e5m2 or i8, and k and v also i4"};
  return checkExtents(name, heads.getCount(), heads.getDim(), maxDim);
}

Verdict checkKeysAgainstValues(HeadsAttr k, HeadsAttr v, bool valuesInKeys) {
  if (k.getStorage() != v.getStorage() || k.getPageSize() != v.getPageSize())
    return Violation{"v", "k and v are stored differently",
                     "give both the same storage kind and page size"};
  if (k.getCount() != v.getCount())
    return Violation{"v", fmt::format("k has {} heads, but v has {}", k.getCount(), v.getCount()),
                     "give both the same number"};
  if (valuesInKeys && (v.getDim() > k.getDim() || v.getElement() != k.getElement()))
    return Violation{"v", "v is not a slice of k",
                     fmt::format("take at most its {} channels", k.getDim())};
  return std::nullopt;
}

/// `dim` is that of the argument `tensor`.
Verdict checkSteps(const std::string &tensor, HeadsAttr heads, int64_t dim,
                   mlir::DenseI32ArrayAttr axes) {
  if (!axes)
    return std::nullopt;
  const std::string name = tensor + "_steps";
  if (heads.getElement().getIntOrFloatBitWidth() > 8)
    return Violation{
        name,
        fmt::format("{} holds {}, which takes no steps", tensor, spelling(heads.getElement())),
        "steps are for e4m3, e5m2, i8 and i4"};
  if (axes.empty() || axes.size() > 2 || axes[0] != heads.getCount())
    return Violation{name, fmt::format("'{}' must have the heads of {}", name, tensor),
                     fmt::format("write f32[{0}], or f32[{0}, groups]", heads.getCount())};
  if (axes.size() == 2 && (axes[1] < 1 || dim % axes[1] != 0))
    return Violation{
        name,
        fmt::format("the {} channels of {} do not make {} equal groups", dim, tensor, axes[1]),
        "the number of groups must divide the head dim"};
  return std::nullopt;
}

Verdict checkKeyRest(AttentionOp op) {
  const int64_t dim = op.storedKeyDim();
  if (op.getQ().getElement().getIntOrFloatBitWidth() != 16)
    return Violation{"k_rest", "with 'k_rest', q must hold f16 or bf16", "pass K as one tensor"};
  if (dim <= 0 || dim % 64 != 0)
    return Violation{"k_rest", "with 'k_rest', the head dim of k must be a multiple of 64",
                     "pass K as one tensor"};
  if (op.getValuesInKeys() && op.getV().getDim() > dim)
    return Violation{"v", "v reaches into 'k_rest'",
                     fmt::format("take at most the {} channels of k", dim)};
  return std::nullopt;
}

bool isRowElement(mlir::Type stored) { return isHeadElement(stored) || stored.isF32(); }

Violation wrongElement(ParameterAttr tensor) {
  const std::string name = tensor.getName().str();
  return {name, fmt::format("'{}' cannot hold {}", name, spelling(tensor.getElement())),
          "targets and rows hold f16, bf16, f32, e4m3, e5m2 or i8; a result with axes [heads] may "
          "hold i32, and a target with axes [heads, dim] i4"};
}

Verdict checkTokenTensor(ParameterAttr tensor) {
  const std::string name = tensor.getName().str();
  const llvm::ArrayRef<int64_t> shape = tensor.getShape();
  if (shape.size() > 2)
    return Violation{name, fmt::format("'{}' has {} axes after its tokens", name, shape.size()),
                     "write [heads, dim], [heads] or []"};
  if (isNibble(tensor.getElement()) ? shape.size() != 2
                                    : shape.size() == 2 && !isRowElement(tensor.getElement()))
    return wrongElement(tensor);
  if (Verdict broken = checkWholeBytes(name, tensor.getElement(), shape.empty() ? 0 : shape.back()))
    return broken;
  return checkExtents(name, shape.empty() ? 1 : shape[0], shape.size() == 2 ? shape[1] : 1,
                      maxTransformDim);
}

Verdict checkTarget(StoreOp store, ParameterAttr target) {
  const std::string name = store.getTensor().str();
  const bool paged = target.getKind() == ParameterKind::Paged;
  if ((!paged && !target.followsTokens()) || target.getShape().empty())
    return Violation{name, fmt::format("'{}' cannot be assigned", name),
                     "a target is dense, ragged or paged, with axes [heads, dim] or [heads]"};
  const bool isResult =
      llvm::is_contained(store->getParentOfType<TransformOp>().getOutputs(), target);
  if (!isRowElement(target.getElement()) && !isNibble(target.getElement()) &&
      !(isResult && target.getElement().isInteger(32)))
    return wrongElement(target);
  if (store.getSlot().size() != (paged ? 2U : 0U))
    return Violation{name,
                     fmt::format("'{}' is {}paged, so it takes {} slot", name, paged ? "" : "not ",
                                 paged ? "a" : "no"),
                     fmt::format("write {}{} <- ...", name, paged ? "[slot]" : "")};
  return std::nullopt;
}

Verdict checkInputs(StoreOp store) {
  const std::string name = store.getTensor().str();
  const RowShape shape = shapeOf(store);
  llvm::SmallVector<mlir::StringAttr> others;
  for (StoreOp other : store->getBlock()->getOps<StoreOp>())
    if (other != store)
      others.push_back(other.getTensorAttr());
  if (llvm::is_contained(others, store.getTensorAttr()))
    return Violation{name, fmt::format("'{}' is assigned twice", name),
                     "combine the two assignments"};
  for (const ParameterAttr input : inputsOf(store)) {
    const std::string read = input.getName().str();
    if (llvm::is_contained(others, input.getName()))
      return Violation{name,
                       fmt::format("'{}' is computed from '{}', which is assigned too", name, read),
                       fmt::format("write the new '{}' to a result instead", read)};
    if (llvm::is_contained(store->getParentOfType<TransformOp>().getOutputs(), input))
      return Violation{name, fmt::format("'{}' is a result, and cannot be read", read),
                       "make it a parameter, which is updated in place"};
    if (isNibble(input.getElement()))
      return Violation{name, fmt::format("'{}' holds i4, and cannot be read", read),
                       "a transform only writes i4"};
    const llvm::ArrayRef<int64_t> axes = input.getShape();
    if (!axes.empty() && axes[0] != shape.heads)
      return Violation{
          name, fmt::format("'{}' has {} heads, but '{}' has {}", name, shape.heads, read, axes[0]),
          "the tensors in one assignment must agree"};
    if (axes.size() == 2 && axes[1] != shape.dim)
      return Violation{name,
                       fmt::format("'{}' is computed from rows of {} channels, but '{}' has {}",
                                   name, shape.dim, read, axes[1]),
                       "the tensors in one assignment must agree"};
  }
  return std::nullopt;
}

Verdict checkRopesBesideNibbles(StoreOp store) {
  const std::string name = store.getTensor().str();
  for (mlir::Operation *op : sliceOf(store.getValue()))
    if (auto rotate = llvm::dyn_cast<RotateOp>(op)) {
      const PairingAttr pairing = rotate.getPairing();
      if (pairing.getOffset() % 2 != 0 ||
          (pairing.getOrder() == PairOrder::Halves && pairing.getDim() % 4 != 0))
        return Violation{name, fmt::format("a rope cuts a byte of '{}' in two", name),
                         "with i4, a rope and each of its halves start at an even channel"};
    }
  return std::nullopt;
}

bool clash(PairingAttr a, PairingAttr b) {
  return a != b && a.getOffset() < b.getOffset() + b.getDim() &&
         b.getOffset() < a.getOffset() + a.getDim();
}

} // namespace

Verdict checkRowOps(mlir::Operation *assignment, const std::string &name) {
  const int64_t dim = shapeOf(assignment).dim;
  llvm::SmallSetVector<PairingAttr, 2> pairings;
  for (mlir::Operation *op : sliceOf(assignment->getOperands())) {
    if (llvm::isa<ReduceOp>(op) && dim == 0)
      return Violation{name, fmt::format("'{}' reduces a row, but reads none", name),
                       "reduce a value computed from a [heads, dim] tensor"};
    auto rotate = llvm::dyn_cast<RotateOp>(op);
    if (!rotate)
      continue;
    const int64_t end = rotate.getPairing().getOffset() + rotate.getPairing().getDim();
    if (end > dim)
      return Violation{name,
                       fmt::format("a rope turns channels up to {}, but the row has {}", end, dim),
                       "lower the rotary dim or its offset"};
    pairings.insert(rotate.getPairing());
    if (llvm::any_of(pairings,
                     [&](PairingAttr other) { return clash(other, rotate.getPairing()); }))
      return Violation{name, fmt::format("'{}' pairs some channels in two ways", name),
                       "ropes in one assignment turn the same pairs, or separate channels"};
  }
  return std::nullopt;
}

Verdict checkHeads(HeadsAttr q, HeadsAttr k, HeadsAttr v, bool valuesInKeys) {
  if (Verdict broken = checkOneOfHeads("q", q, maxLatentKeyDim))
    return broken;
  if (Verdict broken = checkOneOfHeads("k", k, maxLatentKeyDim))
    return broken;
  if (Verdict broken = checkOneOfHeads("v", v, maxLatentValueDim))
    return broken;
  if (q.hasPages())
    return Violation{"q", "q cannot be " + stringifyStorage(q.getStorage()).str(),
                     "make it dense or ragged"};
  if (q.getDim() != k.getDim())
    return Violation{"k",
                     fmt::format("q has a head dim of {}, but k of {}", q.getDim(), k.getDim()),
                     "give both the same head dim"};
  if (q.getCount() % k.getCount() != 0)
    return Violation{
        "k", fmt::format("{} query heads cannot share {} KV heads", q.getCount(), k.getCount()),
        "the number of query heads must be a multiple of the number of KV heads"};
  llvm::SmallSetVector<mlir::Type, 3> wide;
  for (const HeadsAttr heads : {q, k, v})
    if (heads.getElement().getIntOrFloatBitWidth() == 16)
      wide.insert(heads.getElement());
  if (wide.size() > 1)
    return Violation{"k", "q, k and v mix f16 and bf16", "use one of the two"};
  return checkKeysAgainstValues(k, v, valuesInKeys);
}

Verdict checkCache(AttentionOp attention) {
  const HeadsAttr k = attention.getK(), v = attention.getV();
  if (Verdict broken = attention.getKeyRest() ? checkKeyRest(attention) : std::nullopt)
    return broken;
  if (Verdict broken = checkWholeBytes("k", k.getElement(), attention.storedKeyDim()))
    return broken;
  if (Verdict broken = checkSteps("k", k, attention.storedKeyDim(), attention.getKeyStepsAttr()))
    return broken;
  if (attention.getValuesInKeys() && attention.getValueSteps())
    return Violation{"v_steps", "v is a slice of k, so there can be no 'v_steps'",
                     "its channels have their steps in 'k_steps'"};
  if (attention.getValuesInKeys())
    return std::nullopt;
  if (Verdict broken = checkWholeBytes("v", v.getElement(), v.getDim()))
    return broken;
  return checkSteps("v", v, v.getDim(), attention.getValueStepsAttr());
}

Verdict checkKeyList(AttentionOp attention) {
  if (!attention.listsKeys() && attention.getK().getStorage() == Storage::Indexed)
    return Violation{"k", "k is indexed, but no clause says which of its slots a query sees",
                     "add one such as: keys indices[q.start + q.row, n] for n < size(indices, 1)"};
  if (!attention.listsKeys())
    return std::nullopt;
  const mlir::Value length = attention.getKeys().front().getTerminator()->getOperand(1);
  if (variesBy(length, ByQuery) || variesBy(length, ByHead) || variesBy(length, ByKey))
    return Violation{"", "the lists of keys of one request must be equally long",
                     "count up to the longest, and give -1 for the entries that a list lacks"};
  return std::nullopt;
}

Verdict checkTransformParameters(TransformOp transform) {
  const ParameterAttr leader = leaderOf(transform);
  if (!leader)
    return Violation{"", "the transform has no dense or ragged parameter",
                     "its tokens come from one, such as q: ragged bf16[32, 128]"};
  for (const ParameterAttr parameter : parametersOf(transform)) {
    if (!parameter.followsTokens() && parameter.getKind() != ParameterKind::Paged)
      continue;
    if (Verdict broken = checkTokenTensor(parameter))
      return broken;
    if (parameter.followsTokens() && leader.getKind() != parameter.getKind())
      return Violation{parameter.getName().str(),
                       fmt::format("'{}' is {}, but '{}' is {}", parameter.getName().str(),
                                   stringifyParameterKind(parameter.getKind()).str(),
                                   leader.getName().str(),
                                   stringifyParameterKind(leader.getKind()).str()),
                       "a transform's tensors are all dense or all ragged"};
  }
  return std::nullopt;
}

Verdict checkStore(StoreOp store) {
  auto transform = store->getParentOfType<TransformOp>();
  const ParameterAttr target = findParameter(transform, store.getTensor());
  if (Verdict broken = checkTarget(store, target))
    return broken;
  if (Verdict broken = checkInputs(store))
    return broken;
  const std::string name = store.getTensor().str();
  const auto variations = variationsIn(transform.getBody());
  if (target.getShape().size() == 1 && (variations.lookup(store.getValue()) & ByChannel) != 0)
    return Violation{name, fmt::format("'{}' has one value per head, but is given a row", name),
                     "reduce the row with row_sum, row_mean or row_max"};
  for (const mlir::Value part : store.getSlot())
    if ((variations.lookup(part) & ~(ByToken | ByQuery)) != 0)
      return Violation{name, fmt::format("the slot of '{}' varies within a token", name),
                       "compute it without heads, channels or rows"};
  if (Verdict broken =
          isNibble(target.getElement()) ? checkRopesBesideNibbles(store) : std::nullopt)
    return broken;
  return checkRowOps(store, name);
}

} // namespace treadle::attn
