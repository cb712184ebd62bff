#include "server/api/openai/answers.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "base/json_fields.h"
#include "base/refusal.h"
#include "base/utf8.h"

namespace bitsift::api::openai {
namespace {

// A place in the queue opens whenever a reply ends. The clients add their own jitter and back off.
constexpr const char* kRetryAfterSeconds = "1";

struct ErrorKind {
  int status;
  const char* type;
  const char* code = nullptr;  // where OpenAI has one for all such errors
};

ErrorKind KindOf(absl::StatusCode code) {
  using enum absl::StatusCode;
  constexpr const char* kTheirs = "invalid_request_error";
  switch (code) {
    case kInvalidArgument:
    case kFailedPrecondition: return {400, kTheirs};
    case kUnauthenticated: return {401, kTheirs};
    case kPermissionDenied: return {403, kTheirs};
    case kNotFound: return {404, kTheirs};
    case kUnimplemented: return {404, kTheirs, "unknown_url"};
    case kOutOfRange: return {413, kTheirs};
    case kResourceExhausted: return {429, "rate_limit_error", "rate_limit_exceeded"};
    case kUnavailable: return {503, "server_error"};
    default: return {500, "server_error"};
  }
}

OrderedJson TextOrNull(const std::string& text) {
  return text.empty() ? OrderedJson() : OrderedJson(text);
}

}  // namespace

HttpAnswer JsonAnswer(const OrderedJson& body) {
  return {.body = ToJsonText(body), .content_type = "application/json"};
}

std::string AsEvent(const std::string& json) { return absl::StrCat("data: ", json, "\n\n"); }

HttpAnswer ErrorAnswer(const absl::Status& error) {
  const ErrorKind kind = KindOf(error.code());
  const Refusal refusal = RefusalOf(error);
  HttpAnswer answer =
      JsonAnswer({{"error",
                   {{"message", WholeCharacters(std::string(error.message()))},
                    {"type", kind.type},
                    {"param", TextOrNull(refusal.field)},
                    {"code", TextOrNull(kind.code != nullptr ? kind.code : refusal.reason)}}}});
  answer.status = kind.status;
  if (absl::IsUnauthenticated(error)) answer.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (absl::IsResourceExhausted(error))
    answer.headers.emplace_back("Retry-After", kRetryAfterSeconds);
  return answer;
}

std::string ErrorEvents(const absl::Status& error) {
  return AsEvent(ErrorAnswer(error).body) + kDoneEvent;
}

}  // namespace bitsift::api::openai
