#include "runtime/plan/UpperBound.h"

#include "runtime/Fail.h"
#include "runtime/plan/Program.h"

#include <algorithm>
#include <cmath>

namespace treadle::runtime {
namespace {

using Range = UpperBound::Range;
using Number = long double;

constexpr Number infinity = std::numeric_limits<Number>::infinity();
const Range anything{-infinity, infinity};
const Range truthValue{0, 1};

Range hull(const Range &a, const Range &b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}

/// For a function that is monotonic in each argument. 0 * inf and inf / inf count as 0.
template <typename Function>
Range atCorners(const Range &a, const Range &b, Function function) {
  Range range{infinity, -infinity};
  for (const Number x : {a.low, a.high})
    for (const Number y : {b.low, b.high}) {
      const Number value = function(x, y);
      range = hull(range, std::isnan(value) ? Range{0, 0} : Range{value, value});
    }
  return range;
}

/// Holds every quotient and every remainder of `a`.
Range noFurtherFromZero(const Range &a) {
  const Number most = std::max(-a.low, a.high);
  return {-most, most};
}

Range quotient(const Range &a, Range b, bool roundsUp) {
  if (b.low < 1)
    return noFurtherFromZero(a);
  // A quotient by a number with no limit rounds up to 1, not to 0.
  b.high = std::min<Number>(b.high, std::numeric_limits<int64_t>::max());
  return atCorners(
      a, b, [&](Number x, Number y) { return roundsUp ? std::ceil(x / y) : std::trunc(x / y); });
}

Range apply(Program::Op op, const Range &a, const Range &b, const Range &c) {
  using enum Program::Op;
  switch (op) {
  case Add:
    return {a.low + b.low, a.high + b.high};
  case Subtract:
    return {a.low - b.high, a.high - b.low};
  case Multiply:
    return atCorners(a, b, std::multiplies());
  case Divide:
  case CeilDivide:
    return quotient(a, b, op == CeilDivide);
  case Remainder:
    return noFurtherFromZero(b);
  case Min:
    return {std::min(a.low, b.low), std::min(a.high, b.high)};
  case Max:
    return {std::max(a.low, b.low), std::max(a.high, b.high)};
  case Less:
  case LessEqual:
  case Equal:
  case NotEqual:
  case And:
  case Or:
    return truthValue;
  case Select:
    return hull(b, c);
  case Constant:
  case Input:
  case Element:
    break;
  }
  return anything;
}

} // namespace

UpperBound::UpperBound(const Interface &interface, const Shapes &largest, int sms)
    : interface_(interface), largest_(largest), sms_(sms) {
  for (const auto &[name, shape] : largest) {
    const auto parameter = std::ranges::find(interface.parameters, name, &Parameter::name);
    if (parameter == interface.parameters.end() || !parameter->isTensor)
      fail(ErrorKind::Argument, "kernel '{}' has no tensor '{}'", interface.name, name);
    if (shape.size() != parameter->shape.size() ||
        std::ranges::any_of(shape, [](int64_t size) { return size < 0; }))
      fail(ErrorKind::Argument, "the largest shape of '{}' must be {} sizes, none of them negative",
           name, parameter->shape.size());
  }
}

std::optional<int64_t> UpperBound::of(const Formula &formula) {
  const Range range = rangeOf(formula, 0);
  unlimited_ = range.unlimitedBy;
  if (range.high > std::numeric_limits<int64_t>::max())
    return std::nullopt;
  return static_cast<int64_t>(range.high);
}

Range UpperBound::rangeOf(const Formula &formula, int depth) {
  Program program(interface_, Program::Scope::Device);
  const Slot result = program.add(formula);
  std::vector<Range> ranges;
  for (const int64_t constant : program.initial_)
    ranges.push_back({static_cast<Number>(constant), static_cast<Number>(constant)});
  for (const Program::Part *part : {&program.steady_, &program.varying_}) {
    for (const Program::Step &load : part->loads)
      ranges[load.to] = rangeOfInput(load.source, depth);
    for (const Program::Step &step : part->steps) {
      Range range = apply(step.op, ranges[step.a], ranges[step.b], ranges[step.c]);
      if (std::isinf(range.high - range.low))
        for (const Slot operand : {step.a, step.b, step.c})
          range.unlimitedBy.insert(ranges[operand].unlimitedBy.begin(),
                                   ranges[operand].unlimitedBy.end());
      ranges[step.to] = range;
    }
  }
  return ranges[result];
}

Range UpperBound::rangeOfInput(size_t index, int depth) {
  using Field = ArgumentInputs::Field;
  const size_t first = FormulaInputs::indexOf(0, 0);
  if (index < first) // Only `$sms` is in scope.
    return {static_cast<Number>(sms_), static_cast<Number>(sms_)};
  const Parameter &parameter = interface_.parameters[(index - first) / Field::Count];
  const auto field = static_cast<int>((index - first) % Field::Count);
  if (field == Field::Given)
    return truthValue;
  if (field == Field::ItemSize)
    return {0, sizeof(int64_t)};
  if (!parameter.isTensor && parameter.dtypes.front() == DType::Bool)
    return truthValue;
  if (field < Field::Shape || field >= Field::Stride)
    return anything;

  const int axis = field - Field::Shape;
  if (const auto shape = largest_.find(parameter.name); shape != largest_.end())
    return {0, static_cast<Number>(shape->second.at(axis))};
  constexpr int deepestChainOfAxes = 4;
  if (!parameter.shape.at(axis).empty() && depth < deepestChainOfAxes) {
    const Range declared = rangeOf(parameter.shape[axis], depth + 1);
    return {0, declared.high, declared.unlimitedBy};
  }
  return {0, infinity, {parameter.name}};
}

} // namespace treadle::runtime
