// The built-in variants as spec text, for the op spec and for the Python modules that write specs
// of their own. C++ and Python fill in the braces alike.
#pragma once

#include <string_view>

namespace treadle::variants {

/// Aligned bottom-right.
constexpr std::string_view causal = "k.pos <= q.pos";

/// How far a key lies behind its query, and ahead of it. A window limits one or both.
constexpr std::string_view behind = "q.pos - k.pos";
constexpr std::string_view ahead = "k.pos - q.pos";

/// Takes the score and the cap.
constexpr std::string_view softcap = "softcap({}, {})";

/// Takes the score and the slope.
constexpr std::string_view alibi = "{} - {} * abs(q.pos - k.pos)";
/// Without `abs` the term splits into a part per row and a part per key.
constexpr std::string_view causalAlibi = "{} - {} * (q.pos - k.pos)";

/// A whole clause, which reads the table `sinks`.
constexpr std::string_view sinks = "weights softmax(sink = sinks[q.head])";

/// A whole clause too.
constexpr std::string_view eightBits = R"(precision "8bit")";

} // namespace treadle::variants
