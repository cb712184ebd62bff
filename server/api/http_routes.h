#pragma once

#include "server/api/http_server.h"
#include "server/api/server_state.h"

namespace bitsift {

// Answers /livez, /readyz and /metrics.
HttpAnswer AnswerHttp(const ServerState& server, const HttpCall& request);

}  // namespace bitsift
