// What a request for a completion asks of the engine.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/engine/request.h"

namespace bitsift::openai {

enum class Endpoint { kCompletions, kChat };

struct CompletionRequest {
  // It checks the JSON's shape. The engine checks the values, for every API alike.
  static absl::StatusOr<CompletionRequest> Parse(Endpoint endpoint, std::string_view body);

  Endpoint endpoint = Endpoint::kCompletions;
  std::string model;
  std::vector<Request::Input> inputs;
  int choices = 1;   // for each input
  Request settings;  // with no input
  bool stream = false;
  bool streams_usage = false;
  bool usage_in_each_event = false;  // of its choice, so far
};

}  // namespace bitsift::openai
