#include "compiler/verify/Verify.h"

#include "compiler/reference/HostTensor.h"
#include "compiler/verify/Random.h"
#include "compiler/verify/Tolerance.h"
#include "compiler/verify/Usage.h"
#include "dialect/attn/Queries.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <fmt/ranges.h>

#include <cmath>
#include <cstring>

namespace treadle::compiler {
namespace {

/// Builds a report. Elements that the kernel may write are reset in a copy of its memory, so that
/// whatever then differs from the inputs is a stray write.
class Judge {
public:
  Judge(const Spec &spec, const Inputs &before, const Inputs &after)
      : spec_(spec), before_(before), after_(after), reset_(after) {}

  /// `error` is that of the value before it is stored.
  void compare(const std::string &name, const Tensor &tensor, const Index &index, double expected,
               double error) {
    double actual = elementAt(tensor, index);
    if (sizeOf(tensor.dtype) == 1)
      expected = std::clamp(expected, isFloat(tensor.dtype) ? -maxValue(tensor.dtype) : -128,
                            maxValue(tensor.dtype));
    compareValues(name, tensor, index, actual, expected, error);
  }

  /// The same for a tensor of i4. `index` counts its channels, not its bytes.
  void compareNibble(const std::string &name, const Tensor &tensor, const Index &index,
                     double expected, double error) {
    Index byte = index;
    byte[tensor.rank - 1] /= 2;
    compareValues(name, tensor, index,
                  nibbleOf(*addressOf(tensor, byte), index[tensor.rank - 1] % 2),
                  std::clamp(expected, -8.0, 7.0), error);
  }

  void compareValues(const std::string &name, const Tensor &tensor, const Index &index,
                     double actual, double expected, double error) {
    double tolerance =
        std::isfinite(expected) ? error + halfUlp(tensor.dtype, std::abs(expected) + error) : 0;
    double used = std::abs(actual - expected) / tolerance;
    if (std::isinf(actual) &&
        actual == roundTo(tensor.dtype, expected + std::copysign(error, actual)))
      used = 0;
    if (std::isnan(used))
      used = INFINITY;
    ++report_.compared;
    report_.wrong += used > 1 ? 1 : 0;
    if (used > mostUsed_) {
      mostUsed_ = used;
      report_.worst = {
          name, {index.begin(), index.begin() + tensor.rank}, actual, expected, tolerance};
    }
  }

  void skip(int64_t elements) { report_.skipped += elements; }

  /// The kernel may write the `count` elements of a row from `index` on.
  void allowWriting(const std::string &name, const Index &index, int64_t count) {
    const Tensor &from = before_.tensor(name);
    std::byte *source = addressOf(from, index);
    std::byte *target = addressOf(reset_.tensor(name), index);
    int64_t size = sizeOf(from.dtype);
    int64_t step = from.strides[std::max(from.rank - 1, 0)] * size;
    for (int64_t i = 0; i < count; ++i)
      std::memcpy(target + i * step, source + i * step, size);
  }

  VerifyReport finish() {
    for (auto [index, parameter] : llvm::enumerate(spec_.interface().parameters)) {
      std::span<const std::byte> was = before_.storage(index);
      std::span<const std::byte> is = reset_.storage(index);
      if (was.empty() || std::memcmp(was.data(), is.data(), was.size()) == 0)
        continue;
      const std::byte *changed = &*std::ranges::mismatch(was, is).in1;
      report_.strayWrites.push_back(fmt::format(
          "the kernel wrote to byte {} of '{}', which is no element of its results",
          changed - static_cast<std::byte *>(before_.tensor(parameter.name).data), parameter.name));
    }
    return report_;
  }

  const Spec &spec() const { return spec_; }
  const Inputs &before() const { return before_; }
  const Inputs &after() const { return after_; }

private:
  const Spec &spec_;
  const Inputs &before_;
  const Inputs &after_;
  Inputs reset_;
  VerifyReport report_;
  double mostUsed_ = -1;
};

const Tensor &allocateF64(Inputs &inputs, const std::string &name, bool holdsNibbles = false) {
  Tensor like = inputs.tensor(name);
  if (holdsNibbles)
    like.shape[like.rank - 1] *= 2;
  return inputs.allocate(name, DType::F64, {like.shape.begin(), like.shape.begin() + like.rank});
}

void judgeAttention(Judge &judge, attn::AttentionOp kernel, ExpectedRows *known) {
  const Tensor &out = judge.after().tensor("out");
  std::vector<Argument> arguments(judge.before().arguments().begin(),
                                  judge.before().arguments().end());
  // Results are judged row by row as the reference makes them, so its tensors have one element.
  double lastOutput = 0, rowLse = 0;
  const Tensor *lse = nullptr;
  for (auto [index, parameter] : llvm::enumerate(judge.spec().interface().parameters)) {
    auto *result = parameter.written ? std::get_if<Tensor>(&arguments[index]) : nullptr;
    if (!result)
      continue;
    *result = {parameter.name == "lse" ? &rowLse : &lastOutput, DType::F64, result->rank,
               result->shape};
    if (parameter.name == "lse")
      lse = &judge.after().tensor("lse");
  }

  const double share = affordableShare(judge.spec(), judge.before());
  Random random(0);
  auto indexOf = [&](int64_t request, int64_t token, int64_t head) {
    return out.rank == 4 ? Index{request, token, head} : Index{token, head};
  };
  const llvm::SmallVector<std::string> resultNames = kernel.rowResultNames();
  const auto compare = [&](Index index, const ExpectedRow &row) {
    for (const auto &[name, result] : llvm::zip_equal(resultNames, row.results))
      judge.compare(name, judge.after().tensor(name), index, result.first, result.second);
    if (lse)
      judge.compare("lse", *lse, index, row.lse.first, row.lse.second);
    for (const auto &[value, error] : row.outputs) {
      judge.compare("out", out, index, value, error);
      ++index[out.rank - 1];
    }
  };
  ErrorModel model(kernel);
  ReferenceHooks hooks;
  bool isFirst = true;
  int suspectsLeft = 16;
  hooks.wants = [&](int64_t request, int64_t token, int64_t head) {
    judge.allowWriting("out", indexOf(request, token, head), out.shape[out.rank - 1]);
    if (lse)
      judge.allowWriting("lse", indexOf(request, token, head), 1);
    for (const std::string &name : resultNames)
      judge.allowWriting(name, indexOf(request, token, head), 1);
    const bool isSampled = std::exchange(isFirst, false) || random.chance(share);
    if (known && known->contains({request, token, head})) {
      compare(indexOf(request, token, head), known->at({request, token, head}));
      return false;
    }
    if (isSampled ||
        judge.before().isDecisive(request, token - judge.before().requests()[request].qStart))
      return true;
    // A row that was never written, or that read a dead slot, is not left to chance.
    if (std::isnan(elementAt(out, indexOf(request, token, head))) && suspectsLeft-- > 0)
      return true;
    judge.skip(out.shape[out.rank - 1] + (lse ? 1 : 0) + std::ssize(resultNames));
    return false;
  };
  hooks.observe = [&](const AttentionRow &row) {
    ErrorModel::RowErrors errors = model.errorsOf(row);
    ExpectedRow expected{.lse = {rowLse, errors.lse + 0x1p-22 * std::abs(rowLse)}};
    for (int64_t channel = 0; channel < std::ssize(row.sums); ++channel)
      expected.outputs.emplace_back(row.outputAt(channel, row.sums[channel]),
                                    errors.outputs[channel]);
    for (const auto [value, error] : llvm::zip_equal(row.results, errors.results))
      expected.results.emplace_back(value, error);
    compare(indexOf(row.request, row.token, row.head), expected);
    if (known)
      known->emplace(std::array<int64_t, 3>{row.request, row.token, row.head}, std::move(expected));
  };
  runReference(judge.spec(), arguments, hooks);
}

/// Marks an element of the reference's results that it did not write.
constexpr double unwritten = 0x1.2345p900;

/// The reference's unrounded results, with every row of heads multiplied by `gain` first.
Inputs transformExactly(const Judge &judge, attn::TransformOp kernel, double gain) {
  Inputs exact = judge.before();
  for (auto [index, parameter] : llvm::enumerate(judge.spec().interface().parameters)) {
    attn::ParameterAttr declared = attn::findParameter(kernel, parameter.name);
    const bool holdsNibbles = attn::isNibble(declared.getElement());
    bool isRows = declared.followsTokens() && declared.getShape().size() == 2;
    if (!parameter.written && (!isRows || gain == 1))
      continue;
    const Tensor &stored = judge.before().tensor(parameter.name);
    bool isRead = !parameter.result && declared.followsTokens() && !holdsNibbles;
    fill(allocateF64(exact, parameter.name, holdsNibbles), [&](const Index &at) {
      return isRead ? elementAt(stored, at) * (isRows ? gain : 1) : unwritten;
    });
  }
  runReference(judge.spec(), exact.arguments());
  return exact;
}

void judgeTransform(Judge &judge, attn::TransformOp kernel) {
  namespace math = mlir::math;
  // Angles may be off by 1e-6, and the products of a rotation may cancel: so errors are in
  // proportion to the largest element of a row.
  constexpr double rowError = 0x1p-18;
  Inputs exact = transformExactly(judge, kernel, 1);
  // Where the spec itself rounds, an error that small may decide which way.
  std::vector<Inputs> nearby;
  bool rounds = false;
  kernel->getParentOp()->walk([&](mlir::Operation *op) {
    rounds |= mlir::isa<math::TruncOp, math::FloorOp, math::CeilOp, math::RoundEvenOp>(op) &&
              op->getResult(0).getType().isF32();
  });
  if (rounds)
    for (double sign : {-1, 1})
      nearby.push_back(transformExactly(judge, kernel, 1 + sign * 128 * rowError));

  for (const Parameter &parameter : judge.spec().interface().parameters) {
    if (!parameter.written)
      continue;
    const std::string &name = parameter.name;
    const Tensor &expected = exact.tensor(name);
    const Tensor &actual = judge.after().tensor(name);
    const bool holdsNibbles = attn::isNibble(attn::findParameter(kernel, name).getElement());
    int last = expected.rank - 1;
    int64_t width =
        attn::findParameter(kernel, name).getShape().size() == 2 ? expected.shape[last] : 1;
    forEachElement(width == 1 ? expected : narrow(expected, last, 0, 1), [&](Index at, void *row) {
      std::span values(static_cast<const double *>(row), width);
      if (values.front() == unwritten)
        return;
      judge.allowWriting(name, at, holdsNibbles ? width / 2 : width);
      // A lone number, such as a log of a sum, has no row to show the size of what made it.
      double largest = width == 1 ? 1 : 0;
      for (double value : values)
        largest = std::max(largest, std::isfinite(value) ? std::abs(value) : 0);
      for (double value : values) {
        double error = actual.dtype == DType::I32 ? 0 : rowError * largest;
        for (const Inputs &other : nearby)
          error += std::abs(elementAt(other.tensor(name), at) - value);
        if (holdsNibbles)
          judge.compareNibble(name, actual, at, value, error);
        else
          judge.compare(name, actual, at, value, error);
        ++at[last];
      }
    });
  }
}

/// The reference's unrounded gradients, or with hooks for them the variances of their errors.
Inputs gradientsBy(const Judge &judge, const ReferenceHooks &hooks) {
  Inputs exact = judge.before();
  for (const Parameter &parameter : judge.spec().interface().parameters)
    if (parameter.written)
      allocateF64(exact, parameter.name);
  runReference(judge.spec(), exact.arguments(), hooks);
  return exact;
}

void judgeGradients(Judge &judge, mlir::Operation *kernel) {
  // Each variance is of a bound that is 1.7 deviations of a rounding.
  constexpr double boundsAllowed = 3.5, transformError = 0x1p-18, flushed = 0x1p-80;
  ReferenceHooks hooks;
  auto attention = mlir::dyn_cast<attn::AttentionOp>(kernel);
  if (attention)
    hooks.variancesOf = std::bind_front(&ErrorModel::variancesOf, ErrorModel(attention));
  else
    hooks.relativeErrorOfTransform = transformError;
  const Inputs exact = gradientsBy(judge, {}), variances = gradientsBy(judge, hooks);

  for (const Parameter &parameter : judge.spec().interface().parameters) {
    if (!parameter.written)
      continue;
    const std::string &name = parameter.name;
    const Tensor &expected = exact.tensor(name), &variance = variances.tensor(name);
    const Tensor &actual = judge.after().tensor(name);
    const int last = std::max(expected.rank - 1, 0);
    const int64_t width = expected.rank == 0 ? 1 : expected.shape[last];
    if (width == 0)
      continue;
    forEachElement(width == 1 ? expected : narrow(expected, last, 0, 1), [&](Index at, void *row) {
      const std::span values(static_cast<const double *>(row), width);
      judge.allowWriting(name, at, width);
      // As in its forward pass, a transform's errors are in proportion to its largest elements.
      double largest = 0;
      for (const double value : values)
        largest = std::max(largest, !attention && std::isfinite(value) ? std::abs(value) : 0);
      for (const double value : values) {
        const double deviation = std::sqrt(elementAt(variance, at));
        judge.compare(name, actual, at, value,
                      boundsAllowed * deviation + transformError * largest +
                          (deviation > 0 ? flushed : 0));
        ++at[last];
      }
    });
  }
}

} // namespace

std::string VerifyReport::summary() const {
  std::string text = wrong == 0 ? fmt::format("{} elements agree with the reference", compared)
                                : fmt::format("{} of {} elements are wrong", wrong, compared);
  if (skipped > 0)
    text += fmt::format(", in a sample of the {} that there are", compared + skipped);
  if (compared > 0)
    text +=
        fmt::format("\nworst: {}[{}] is {:.7g}, expected {:.7g} within {:.2g}", worst.tensor,
                    fmt::join(worst.index, ", "), worst.actual, worst.expected, worst.tolerance);
  if (std::isnan(worst.expected))
    text += "\nthe spec itself gives NaN on these inputs; set its arguments to values that suit it";
  for (const std::string &stray : strayWrites)
    text += "\n" + stray;
  return text;
}

VerifyReport compareWithReference(const Spec &spec, const Inputs &before, const Inputs &after,
                                  ExpectedRows *known) {
  Judge judge(spec, before, after);
  if (isBackward(spec))
    judgeGradients(judge, kernelOf(spec));
  else if (auto attention = mlir::dyn_cast<attn::AttentionOp>(kernelOf(spec)))
    judgeAttention(judge, attention, known);
  else
    judgeTransform(judge, mlir::cast<attn::TransformOp>(kernelOf(spec)));
  return judge.finish();
}

VerifyReport verify(const Spec &spec, const Inputs &inputs, runtime::Device &device, int ordinal,
                    const Launcher &launch, ExpectedRows *known) {
  requireTwins(spec);
  DeviceInputs onDevice(inputs, device, ordinal);
  launch(onDevice.arguments());
  Inputs after = inputs;
  onDevice.download(after);
  return compareWithReference(spec, inputs, after, known);
}

} // namespace treadle::compiler
