// Inside jinja/ an error unwinds as an exception, which keeps the recursive code plain. Template
// turns the exception into a status, so none reaches a caller.
#pragma once

#include <exception>
#include <string_view>
#include <utility>

#include "base/status.h"

namespace bitsift::text::jinja {

struct Error : std::exception {
  explicit Error(absl::Status cause) : status(std::move(cause)) {}

  absl::Status status;
};

template <typename... Args>
[[noreturn]] void Fail(const absl::FormatSpec<Args...>& format, const Args&... args) {
  throw Error(Invalid(format, args...));
}

// Throws UNIMPLEMENTED, for what may be valid Jinja but is outside our subset.
[[noreturn]] inline void Unsupported(std::string_view kind, std::string_view name) {
  throw Error(
      absl::UnimplementedError(absl::StrFormat("the %s '%.60s' is not supported", kind, name)));
}

}  // namespace bitsift::text::jinja
