#pragma once

#include "server/api/transport/http/http_server.h"
#include "server/serving/server_state.h"

namespace bitsift::api {

// Routes the probes, /metrics, the page and the APIs.
HttpRoute RouteHttp(serving::ServerState& server, const HttpRequestHead& request);

}  // namespace bitsift::api
