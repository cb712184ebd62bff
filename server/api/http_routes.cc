#include "server/api/http_routes.h"

#include "absl/strings/str_cat.h"
#include "server/api/http_endpoints.h"
#include "server/api/page/page.h"
#include "server/serving/metrics.h"

namespace bitsift::api {
namespace {

HttpAnswer AnswerProbe(const absl::Status& status) {
  if (status.ok()) return {.body = "ok\n"};
  return {.status = 503, .body = absl::StrCat(status.message(), "\n")};
}

HttpAnswer AnswerMetrics(const serving::ServerState& server, const HttpRequestHead& request) {
  const auto key = server.keys.Get()->Check(request.authorization, serving::Right::kUse);
  if (!key.ok()) {
    return {.status = 401,
            .body = absl::StrCat(key.status().message(), "\n"),
            .headers = {{"WWW-Authenticate", "Bearer"}}};
  }
  return {.body = serving::RenderMetrics(server, *key),
          .content_type = serving::kMetricsContentType};
}

// Tools that are made for vLLM ask /health.
bool IsProbe(const std::string& path) {
  return path == "/livez" || path == "/readyz" || path == "/health";
}

HttpAnswer AnswerOperator(const serving::ServerState& server, const HttpRequestHead& request) {
  if (!IsProbe(request.path) && !IsPagePath(request.path) && request.path != "/metrics") {
    return {.status = 404,
            .body =
                "this port has a page at /, /livez, /readyz, /metrics, /tokenize, /detokenize, and "
                "the APIs under /v1\n"};
  }
  if (request.method != "GET" && request.method != "HEAD") {
    return {.status = 405, .body = "expected GET or HEAD\n", .headers = {{"Allow", "GET, HEAD"}}};
  }
  if (IsProbe(request.path)) {
    const serving::Health::Report health = server.health.report();
    return AnswerProbe(request.path == "/livez" ? health.live : health.ready);
  }
  if (request.lacks_certificate) {
    return {.status = 403, .body = "this server needs a client certificate\n"};
  }
  return request.path == "/metrics" ? AnswerMetrics(server, request) : AnswerPage(request.path);
}

// What lets an allowed origin's page read an answer.
HttpHeaders CorsHeaders(const serving::BrowserGuard& guard, const std::string& origin) {
  if (guard.origins.empty()) return {};
  HttpHeaders headers = {{"Vary", "Origin"}};
  if (!guard.Allows(origin)) return headers;
  headers.emplace_back("Access-Control-Allow-Origin", origin);
  // A browser's credentials include its client certificate, which is not for every page to use.
  if (guard.origins.contains(origin)) {
    headers.emplace_back("Access-Control-Allow-Credentials", "true");
  }
  headers.emplace_back("Access-Control-Expose-Headers", "X-Request-Id, Request-Id, Retry-After");
  return headers;
}

HttpAnswer AnswerPreflight(const HttpRequestHead& request) {
  // OpenAI's own client sends a dozen headers of its own, and "*" would not cover Authorization.
  return {.headers = {{"Access-Control-Allow-Methods", "GET, HEAD, POST"},
                      {"Access-Control-Allow-Headers", request.preflight_headers},
                      {"Access-Control-Allow-Private-Network", "true"},
                      {"Access-Control-Max-Age", "600"}}};
}

HttpRoute ChooseRoute(serving::ServerState& server, const HttpRequestHead& request) {
  // Browsers send an origin for scripts too. The page's own must load from any origin, so that the
  // page can say why its calls are refused.
  const std::string origin = IsPagePath(request.path) ? "" : request.origin;
  // Probes come by any name, and tell a page nothing.
  const absl::Status allowed =
      IsProbe(request.path) ? absl::OkStatus() : server.browsers.Check(origin, request.host);
  if (!allowed.ok()) return RefuseRequest(server, request, allowed);
  if (request.method == "OPTIONS" && server.browsers.Allows(request.origin)) {
    return AnswerPreflight(request);
  }
  if (IsApiPath(request.path)) return RouteApi(server, request);
  return AnswerOperator(server, request);
}

}  // namespace

HttpRoute RouteHttp(serving::ServerState& server, const HttpRequestHead& request) {
  HttpRoute route = ChooseRoute(server, request);
  const HttpHeaders cors = CorsHeaders(server.browsers, request.origin);
  std::visit([&](auto& way) { way.headers.insert(way.headers.end(), cors.begin(), cors.end()); },
             route);
  return route;
}

}  // namespace bitsift::api
