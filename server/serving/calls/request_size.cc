#include "server/serving/calls/request_size.h"

#include <algorithm>

#include "base/status.h"
#include "server/engine/request/check_request.h"
#include "server/serving/calls/limits.h"

namespace bitsift {
namespace {

constexpr size_t kOtherFieldsBytes = size_t{1} << 20;

int LongestContext(const ModelRegistry& models) {
  int context = 0;
  for (const auto& model : models.List()) context = std::max(context, model->limits().context);
  return context;
}

}  // namespace

size_t MaxRequestBytes(const ModelRegistry& models) {
  // Twice the most text leaves room for the framing of a chat's messages.
  return std::min(2 * kMaxBytesPerToken * LongestContext(models) + kOtherFieldsBytes,
                  kMaxMessageBytes);
}

absl::Status CheckRequestSize(const ModelRegistry& models, size_t bytes) {
  if (bytes <= kOtherFieldsBytes || bytes <= MaxRequestBytes(models)) return absl::OkStatus();
  return PromptTooLong(
      absl::StrFormat("the request has %d bytes, far more than fits in the context of %d tokens",
                      bytes, LongestContext(models)));
}

}  // namespace bitsift
