// The envelopes of OpenAI's API: JSON bodies, server-sent events and errors.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "base/json.h"
#include "server/api/transport/http/http_server.h"

namespace bitsift::api::openai {

inline constexpr const char* kDoneEvent = "data: [DONE]\n\n";

HttpAnswer JsonAnswer(const OrderedJson& body);
std::string AsEvent(const std::string& json);

HttpAnswer ErrorAnswer(const absl::Status& error);
// The events that end a stream early.
std::string ErrorEvents(const absl::Status& error);

}  // namespace bitsift::api::openai
