#pragma once

#include <string>

#include "bitsift/v1/inference.pb.h"

namespace bitsift {

// Which fields a server gets.
struct RequestDialect {
  // `ignore_eos` and the usage in every chunk, which vLLM added and OpenAI's own API refuses. That
  // API also wants a chat's limit as `max_completion_tokens`, which older servers do not know.
  bool extensions = true;
  std::string extra_body = "{}";  // a JSON object, applied as a merge patch (RFC 7396)
};

// "chat/completions" or "completions".
const char* RouteOf(const v1::GenerateRequest& request);

// The streamed form of a request that has a chat or a text, and only the settings that a load test
// can give.
std::string RequestBody(const v1::GenerateRequest& request, const RequestDialect& dialect);

}  // namespace bitsift
