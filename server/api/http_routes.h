#pragma once

#include "server/api/http_server.h"
#include "server/api/server_state.h"

namespace bitsift {

// Answers /livez, /readyz and /metrics.
HttpResponse AnswerHttp(const ServerState& server, const HttpRequest& request);

}  // namespace bitsift
