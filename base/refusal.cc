#include "base/refusal.h"

#include "absl/strings/cord.h"

namespace bitsift {
namespace {

constexpr const char* kReasonPayload = "bitsift/reason";
constexpr const char* kFieldPayload = "bitsift/field";

const char* GeneralReason(absl::StatusCode code) {
  using enum absl::StatusCode;
  switch (code) {
    case kInvalidArgument: return "invalid_request";
    case kFailedPrecondition: return "unsupported_by_model";
    case kNotFound: return "model_not_found";
    case kUnauthenticated: return "invalid_api_key";
    case kPermissionDenied: return "permission_denied";
    case kResourceExhausted: return "overloaded";
    case kUnavailable: return "not_serving";
    default: return "";
  }
}

}  // namespace

Refusal RefusalOf(const absl::Status& status) {
  const auto attached = status.GetPayload(kReasonPayload);
  if (!attached) return {.reason = GeneralReason(status.code())};
  return {std::string(*attached),
          std::string(status.GetPayload(kFieldPayload).value_or(absl::Cord()))};
}

absl::Status WithReason(absl::Status status, const char* reason, std::string_view field) {
  if (status.ok() || status.GetPayload(kReasonPayload)) return status;
  status.SetPayload(kReasonPayload, absl::Cord(reason));
  // Clang cannot link the constructor from std::string, a template, against Debian's Abseil.
  status.SetPayload(kFieldPayload, absl::Cord(absl::string_view(field.data(), field.size())));
  return status;
}

}  // namespace bitsift
