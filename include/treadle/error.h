#pragma once

#include "treadle/export.h"

#include <exception>
#include <optional>
#include <string>
#include <utility>
#include <variant>

namespace treadle {

enum class ErrorKind {
  Spec,        ///< The spec's text or constants are wrong.
  Argument,    ///< A call's arguments or options are wrong. Nothing was launched.
  Unsupported, ///< The request is valid, but this target or path cannot honour it.
  Device,      ///< The driver is missing or failed, or the simulator found a fault.
  File,        ///< A file is missing, damaged or cannot be written.
  Internal,    ///< A fault in Treadle itself.
};

struct SourceLocation {
  std::string file;
  int line = 0; ///< From 1. 0 when the error has no place in a spec.
  int column = 0;
};

/// Public functions return it inside a Result. It is thrown only by Result::value().
class TREADLE_API Error : public std::exception {
public:
  /// `message` is the whole text for a user, with the location and source line if there are any.
  Error(ErrorKind kind, std::string message, SourceLocation location = {})
      : kind_(kind), message_(std::move(message)), location_(std::move(location)) {}

  ErrorKind kind() const { return kind_; }
  const std::string &message() const { return message_; }
  const SourceLocation &location() const { return location_; }
  const char *what() const noexcept override { return message_.c_str(); }

private:
  ErrorKind kind_;
  std::string message_;
  SourceLocation location_;
};

/// A value, or the error that prevented it.
template <typename T>
class [[nodiscard]] Result {
public:
  Result(T value) : state_(std::move(value)) {}
  Result(Error error) : state_(std::move(error)) {}

  bool ok() const { return state_.index() == 0; }
  explicit operator bool() const { return ok(); }
  const Error &error() const { return std::get<Error>(state_); }

  /// Throws the error if there is one.
  T &value() & {
    if (!ok())
      throw Error(error());
    return std::get<T>(state_);
  }
  T value() && { return std::move(value()); }
  T &operator*() & { return value(); }
  T *operator->() { return &value(); }

private:
  std::variant<T, Error> state_;
};

template <>
class [[nodiscard]] Result<void> {
public:
  Result() = default;
  Result(Error error) : error_(std::move(error)) {}

  bool ok() const { return !error_; }
  explicit operator bool() const { return ok(); }
  const Error &error() const {
    return error_.value();
  } // NOLINT(bugprone-unchecked-optional-access)

  /// Throws the error if there is one.
  void value() const {
    if (error_)
      throw Error(*error_);
  }

private:
  std::optional<Error> error_;
};

using Status = Result<void>;

} // namespace treadle
