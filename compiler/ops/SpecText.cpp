#include "compiler/ops/SpecText.h"

#include "runtime/Fail.h"

#include <fmt/ranges.h>

#include <cmath>

namespace treadle {

Source KernelText::source() const {
  return {.text = fmt::format("{}{} {}(\n    {}){}{} {}", preamble, kind, name,
                              fmt::join(parameters, ",\n    "), result.empty() ? "" : " -> ",
                              result, block(body)),
          .file = fmt::format("<{}>", name)};
}

std::string applyScale(KernelText &kernel, char operation, std::string_view name, Scale scale,
                       int heads, std::string_view head) {
  if (scale == Scale::None)
    return {};
  if (scale == Scale::Number) {
    kernel.parameters.push_back(fmt::format("{}: f32", name));
    return fmt::format(" {} {}", operation, name);
  }
  const bool perHead = scale == Scale::PerHead;
  kernel.parameters.push_back(fmt::format("{}: f32[{}]", name, perHead ? heads : 1));
  return fmt::format(" {} {}[{}]", operation, name, perHead ? head : "0");
}

std::string block(const std::vector<std::string> &lines) {
  return fmt::format("{{\n  {}\n}}\n", fmt::join(lines, "\n  "));
}

std::string_view nameOf(Storage storage) {
  constexpr std::array names{"dense", "ragged", "paged"};
  return names.at(static_cast<size_t>(storage));
}

std::string headsType(Storage storage, DType dtype, int heads, int dim) {
  return fmt::format("{} {}[{}, {}]", nameOf(storage), nameOf(dtype), heads, dim);
}

std::string_view elementOfCache(DType dtype, bool hasSteps) {
  return dtype == DType::U8 && hasSteps ? "i4" : nameOf(dtype);
}

void requirePositive(std::string_view field, double value) {
  if (!std::isfinite(value) || value <= 0)
    fail(ErrorKind::Argument, "{} must be a finite number above 0, but is {}", field, value);
}

std::string realLiteral(double value) {
  std::string text = fmt::format("{}", value);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

} // namespace treadle
