// Machine-readable codes for why a request was refused. An error's message may quote the request,
// so it must not be logged. A code never holds a client's text, and is safe to log.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace bitsift {

namespace reason {
// OpenAI's names, which its clients know.
inline constexpr const char* kContextLengthExceeded = "context_length_exceeded";
inline constexpr const char* kInvalidValue = "invalid_value";
inline constexpr const char* kUnsupportedParameter = "unsupported_parameter";

inline constexpr const char* kMalformedRequest = "malformed_request";
inline constexpr const char* kRequestTooLarge = "request_too_large";
inline constexpr const char* kInvalidChat = "invalid_chat";
inline constexpr const char* kInvalidFormat = "invalid_format";
inline constexpr const char* kTooManyChoices = "too_many_choices";
inline constexpr const char* kNoCertificate = "no_client_certificate";
inline constexpr const char* kForeignOrigin = "origin_not_allowed";
inline constexpr const char* kForeignHost = "host_not_allowed";
inline constexpr const char* kQueueFull = "queue_full";
inline constexpr const char* kTooManyCalls = "too_many_calls";
inline constexpr const char* kKeyLimit = "key_limit";
inline constexpr const char* kSlowReader = "slow_reader";
}  // namespace reason

struct Refusal {
  std::string reason;  // empty if the status is no refusal
  std::string field;   // empty unless one field of the request is at fault
};

// The refusal that WithReason attached to `status`, or else a general reason for its status code.
Refusal RefusalOf(const absl::Status& status);

// Attaches a refusal to an error that has none yet. OK stays OK. `field` must not be text that a
// client chose.
absl::Status WithReason(absl::Status status, const char* reason, std::string_view field = "");

template <typename T>
absl::StatusOr<T> WithReason(absl::StatusOr<T> result, const char* reason,
                             std::string_view field = "") {
  if (result.ok()) return result;
  return WithReason(std::move(result).status(), reason, field);
}

}  // namespace bitsift
