#include "runtime/Fail.h"

namespace treadle {

void throwError(ErrorKind kind, fmt::string_view format, fmt::format_args arguments) {
  std::string message = fmt::vformat(format, arguments);
  if (kind == ErrorKind::Internal)
    message = "internal error, a fault in Treadle itself: " + message;
  throw Error(kind, std::move(message));
}

Error currentError() {
  try {
    throw;
  } catch (const Error &error) {
    return error;
  } catch (const std::exception &other) {
    return {ErrorKind::Internal, fmt::format("internal error: {}", other.what())};
  } catch (...) {
    return {ErrorKind::Internal, "internal error: an unknown exception"};
  }
}

} // namespace treadle
