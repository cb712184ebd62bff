#pragma once

#include "server/api/openai/request.h"
#include "server/api/transport/http/http_server.h"
#include "server/serving/server_state.h"

namespace bitsift::openai {

CallRecord StartRecord(const HttpRequestHead& request, const char* method);

// Logs a request that is answered at once, with no Call, and gives the answer the request's id.
HttpAnswer EndCall(ServerState& server, const CallRecord& record, const absl::Status& status,
                   HttpAnswer answer);

// Runs a completion for a caller whose key has been checked.
HttpUpload StartCompletion(ServerState& server, Endpoint endpoint, const CallRecord& record);

}  // namespace bitsift::openai
