// Inside the library errors are thrown. Public entry points turn them into a Result with `guarded`.
#pragma once

#include "treadle/error.h"

#include <fmt/format.h>

#include <type_traits>

namespace treadle {

[[noreturn]] void throwError(ErrorKind kind, fmt::string_view format, fmt::format_args arguments);

template <typename... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<const Args &...> format,
                       const Args &...args) {
  throwError(kind, format, fmt::make_format_args(args...));
}

/// The exception in flight as an Error. Anything but an Error is reported as an internal one.
Error currentError();

template <typename Body>
auto guarded(Body &&body) -> Result<std::invoke_result_t<Body>> {
  try {
    if constexpr (std::is_void_v<std::invoke_result_t<Body>>) {
      body();
      return {};
    } else {
      return body();
    }
  } catch (...) {
    return currentError();
  }
}

} // namespace treadle
