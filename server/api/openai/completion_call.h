#pragma once

#include "server/api/openai/request.h"
#include "server/api/transport/http/http_server.h"
#include "server/serving/server_state.h"

namespace bitsift::api::openai {

serving::CallRecord StartRecord(const HttpRequestHead& request, const char* method);

// Logs a request that is answered at once, with no Call, and gives the answer the request's id.
HttpAnswer EndCall(serving::ServerState& server, const serving::CallRecord& record,
                   const absl::Status& status, HttpAnswer answer);

// Runs a completion for a caller whose key has been checked.
HttpUpload StartCompletion(serving::ServerState& server, Endpoint endpoint,
                           const serving::CallRecord& record);

}  // namespace bitsift::api::openai
