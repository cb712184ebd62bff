// Returning errors.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"

namespace bitsift {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// An INVALID_ARGUMENT error with a formatted message.
template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

// `status`, with "context: " before its message. OK stays OK.
inline absl::Status WithContext(const absl::Status& status, const std::string& context) {
  if (status.ok()) return status;
  return {status.code(), absl::StrFormat("%s: %s", context, status.message())};
}

}  // namespace bitsift

#define BITSIFT_JOIN_TOKENS(a, b) a##b
#define BITSIFT_JOIN(a, b) BITSIFT_JOIN_TOKENS(a, b)
#define BITSIFT_UNIQUE(name) BITSIFT_JOIN(name, __LINE__)

#define RETURN_IF_ERROR(expression)                                         \
  do {                                                                      \
    if (absl::Status failure = (expression); !failure.ok()) return failure; \
  } while (false)

#define ASSIGN_OR_RETURN(target, expression)                                \
  auto BITSIFT_UNIQUE(result) = (expression);                               \
  if (!BITSIFT_UNIQUE(result).ok()) return BITSIFT_UNIQUE(result).status(); \
  target = *std::move(BITSIFT_UNIQUE(result))  // NOLINT(bugprone-macro-parentheses)
