// What the op specs share in writing spec text.
#pragma once

#include "treadle/ops.h"

#include <string_view>
#include <vector>

namespace treadle {

/// The pieces of one kernel's declaration.
struct KernelText {
  /// "attention" or "transform".
  std::string kind;
  std::string name;
  std::vector<std::string> parameters{};
  /// What follows "->", if anything.
  std::string result{};
  std::vector<std::string> body{};
  /// Declarations that the kernel uses.
  std::string preamble{};

  Source source() const;
};

/// Declares a scale, and returns " * its value" with `operation` for the `*`; or nothing.
std::string applyScale(KernelText &kernel, char operation, std::string_view name, Scale scale,
                       int heads, std::string_view head);

/// "{\n  line\n  line\n}\n".
std::string block(const std::vector<std::string> &lines);

/// "ragged", for a type.
std::string_view nameOf(Storage storage);

/// "ragged bf16[8, 128]".
std::string headsType(Storage storage, DType dtype, int heads, int dim);

/// The name of a cache's elements in a spec. With steps, U8 stands for two i4.
std::string_view elementOfCache(DType dtype, bool hasSteps);

/// Throws an Error that names `field` unless `value` is finite and above 0.
void requirePositive(std::string_view field, double value);

/// A literal that reads back as exactly `value`, which must be finite.
std::string realLiteral(double value);

} // namespace treadle
