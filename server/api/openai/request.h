// What a request for a completion asks of the engine.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "server/serving/calls/call.h"
#include "server/serving/calls/call_log.h"

namespace bitsift::api::openai {

enum class Endpoint { kCompletions, kChat };

struct CompletionRequest : serving::Submission {
  // Checks only the JSON's shape. The engine checks the values, for every API alike.
  static absl::StatusOr<CompletionRequest> Parse(Endpoint endpoint, std::string_view body,
                                                 serving::CallLog& log);

  Endpoint endpoint = Endpoint::kCompletions;
  bool streams_usage = false;
  bool usage_in_each_event = false;  // of its choice, so far
};

}  // namespace bitsift::api::openai
