#include "server/api/http_routes.h"

#include "absl/strings/str_cat.h"
#include "server/api/metrics.h"
#include "server/api/openai/routes.h"

namespace bitsift {
namespace {

HttpAnswer AnswerProbe(const absl::Status& status) {
  if (status.ok()) return {.body = "ok\n"};
  return {.status = 503, .body = absl::StrCat(status.message(), "\n")};
}

HttpAnswer AnswerMetrics(const ServerState& server, const HttpCall& request) {
  if (request.lacks_certificate) {
    return {.status = 403, .body = "this server needs a client certificate\n"};
  }
  if (const auto key = server.keys.Check(request.authorization, Right::kUse); !key.ok()) {
    return {.status = 401,
            .body = absl::StrCat(key.status().message(), "\n"),
            .headers = {{"WWW-Authenticate", "Bearer"}}};
  }
  return {.body = RenderMetrics(server), .content_type = kMetricsContentType};
}

HttpAnswer AnswerOperator(const ServerState& server, const HttpCall& request) {
  // Tools that are made for vLLM ask /health.
  if (request.path != "/livez" && request.path != "/readyz" && request.path != "/health" &&
      request.path != "/metrics") {
    return {.status = 404,
            .body = "this port has /livez, /readyz, /metrics, and the OpenAI API under /v1\n"};
  }
  if (request.method != "GET" && request.method != "HEAD") {
    return {.status = 405, .body = "expected GET or HEAD\n", .headers = {{"Allow", "GET, HEAD"}}};
  }
  if (request.path == "/metrics") return AnswerMetrics(server, request);
  const Health::Report health = server.health.report();
  return AnswerProbe(request.path == "/livez" ? health.live : health.ready);
}

}  // namespace

HttpRoute RouteHttp(ServerState& server, const HttpCall& request) {
  if (request.path.starts_with("/v1/")) return openai::Route(server, request);
  return AnswerOperator(server, request);
}

}  // namespace bitsift
