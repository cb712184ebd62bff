#include "server/api/http_endpoints.h"

#include <algorithm>
#include <optional>
#include <string_view>

#include "absl/strings/str_join.h"
#include "base/refusal.h"
#include "base/status.h"
#include "server/api/anthropic/errors.h"
#include "server/api/anthropic/request.h"
#include "server/api/anthropic/writer.h"
#include "server/api/openai/answers.h"
#include "server/api/openai/endpoints.h"
#include "server/api/responses/request.h"
#include "server/api/responses/writer.h"
#include "server/api/tokenize/tokenize.h"
#include "server/api/transport/http/http_call.h"

namespace bitsift::api {
namespace {

constexpr HttpDialect kOpenAiDialect = {openai::ErrorBody};
constexpr HttpDialect kAnthropicDialect = {anthropic::ErrorBody, "Request-Id"};

// For an API whose reader and writer know nothing of a Call.
template <typename Request, typename Writer>
absl::StatusOr<TranslatedRequest> TranslateWith(std::string_view body, const serving::Call& call,
                                                serving::CallLog& log) {
  ASSIGN_OR_RETURN(Request request, Request::Parse(body, log));
  auto writer = std::make_unique<Writer>(request, call.record());
  return TranslatedRequest{std::move(request.submission), std::move(writer)};
}

struct HttpEndpoint {
  std::string_view path;
  const char* name;                    // the `method` of the log and the metrics
  std::optional<BodyHandler> handler;  // of a POST. The one GET has none.
};

constexpr HttpEndpoint kHttpEndpoints[] = {
    {openai::kModelsPath, "Models"},
    {"/v1/completions", "Completions", openai::TranslateCompletion},
    {"/v1/chat/completions", "ChatCompletions", openai::TranslateChat},
    {"/v1/responses", "Responses", &TranslateWith<responses::Request, responses::Writer>},
    {"/v1/responses/input_tokens", "CountTokens", tokenize::CountResponseTokens},
    {"/v1/messages", "Messages", &TranslateWith<anthropic::Request, anthropic::Writer>},
    {"/v1/messages/count_tokens", "CountTokens", tokenize::CountMessageTokens},
    {"/tokenize", "Tokenize", tokenize::Tokenize},
    {"/detokenize", "Detokenize", tokenize::Detokenize},
};

const HttpEndpoint* FindEndpoint(std::string_view path) {
  if (path.starts_with("/v1/models/")) path = openai::kModelsPath;
  const HttpEndpoint* found = std::ranges::find(kHttpEndpoints, path, &HttpEndpoint::path);
  return found == std::end(kHttpEndpoints) ? nullptr : found;
}

const HttpDialect& DialectOf(const HttpRequestHead& request) {
  return request.path.starts_with("/v1/messages") ? kAnthropicDialect : kOpenAiDialect;
}

absl::Status NoSuchEndpoint(const std::string& path) {
  if (path.starts_with("/v1/responses/")) {
    return absl::UnimplementedError(
        "this server stores no responses: it has POST /v1/responses and "
        "/v1/responses/input_tokens");
  }
  const auto show = [](std::string* text, const HttpEndpoint& one) { *text += one.path; };
  return absl::UnimplementedError("this server has " + absl::StrJoin(kHttpEndpoints, ", ", show));
}

HttpAnswer WrongMethod(const HttpDialect& dialect, const std::string& allowed) {
  HttpAnswer answer = ErrorAnswer(dialect, Invalid("expected the method %s", allowed));
  answer.status = 405;
  answer.headers.emplace_back("Allow", allowed);
  return answer;
}

serving::CallRecord RecordOf(const HttpRequestHead& request, const char* method) {
  return {.id = serving::ChooseCallId(request.request_id),
          .method = method,
          .peer = request.peer,
          .trace = serving::ParseTraceParent(request.traceparent)};
}

// Anthropic's clients send their key as X-Api-Key, and some send both headers with one of them a
// placeholder.
absl::StatusOr<serving::Caller> IdentifyHttpCaller(const serving::Keys& keys,
                                                   const HttpRequestHead& request) {
  if (request.lacks_certificate) {
    return WithReason(absl::PermissionDeniedError("this server needs a client certificate"),
                      reason::kNoCertificate);
  }
  const auto identify = [&](const std::string& authorization) {
    return serving::Caller::Identify(keys, {authorization, request.certificate, request.peer},
                                     serving::Right::kUse);
  };
  absl::StatusOr<serving::Caller> caller = identify(request.authorization);
  if (request.api_key.empty() || (caller.ok() && !request.authorization.empty())) return caller;
  return identify("Bearer " + request.api_key);
}

absl::Status AdmitHttpCaller(const serving::ServerState& server, const HttpRequestHead& request,
                             serving::CallRecord& record) {
  ASSIGN_OR_RETURN(record.caller, IdentifyHttpCaller(*server.keys.Get(), request));
  // For the probes, the HTTP port is open before the models are loaded and after they have drained.
  const serving::Health::Phase phase = server.health.phase();
  const bool is_open =
      phase == serving::Health::Phase::kServing || phase == serving::Health::Phase::kStopping;
  return is_open ? absl::OkStatus() : server.health.report().ready;
}

}  // namespace

bool IsApiPath(const std::string& path) {
  return path.starts_with("/v1/") || FindEndpoint(path) != nullptr;
}

HttpRoute RouteApi(serving::ServerState& server, const HttpRequestHead& request) {
  const HttpDialect& dialect = DialectOf(request);
  const HttpEndpoint* endpoint = FindEndpoint(request.path);
  if (endpoint == nullptr) return ErrorAnswer(dialect, NoSuchEndpoint(request.path));
  if (const char* method = endpoint->handler ? "POST" : "GET"; request.method != method) {
    return WrongMethod(dialect, method);
  }
  serving::CallRecord record = RecordOf(request, endpoint->name);
  if (const absl::Status admitted = AdmitHttpCaller(server, request, record); !admitted.ok()) {
    return AnswerAtOnce(server, dialect, record, admitted);
  }
  if (endpoint->handler) return StartHttpCall(server, dialect, record, *endpoint->handler);
  return AnswerAtOnce(server, dialect, record, openai::DescribeModels(server.models, request.path));
}

HttpAnswer RefuseRequest(serving::ServerState& server, const HttpRequestHead& request,
                         const absl::Status& error) {
  return AnswerAtOnce(server, DialectOf(request), RecordOf(request, "Http"), error);
}

}  // namespace bitsift::api
