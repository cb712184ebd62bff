#pragma once

#include "server/api/transport/http/http_server.h"
#include "server/serving/server_state.h"

namespace bitsift::api::openai {

// Routes a request whose path starts with /v1/.
HttpRoute Route(serving::ServerState& server, const HttpRequestHead& request);

}  // namespace bitsift::api::openai
