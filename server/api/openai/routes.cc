#include "server/api/openai/routes.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"
#include "base/refusal.h"
#include "base/status.h"
#include "server/api/openai/answers.h"
#include "server/api/openai/completion_call.h"

namespace bitsift::api::openai {
namespace {

constexpr std::string_view kModelsPath = "/v1/models";

absl::Status Admit(const serving::ServerState& server, const HttpRequestHead& request,
                   serving::CallRecord& record) {
  if (request.lacks_certificate) {
    return WithReason(absl::PermissionDeniedError("this server needs a client certificate"),
                      reason::kNoCertificate);
  }
  const serving::Credentials credentials = {request.authorization, request.certificate};
  ASSIGN_OR_RETURN(record.caller,
                   serving::Caller::Identify(server.keys, credentials, serving::Right::kUse));
  // For the probes, the HTTP port is open before the models are loaded and after they have drained.
  const serving::Health::Phase phase = server.health.phase();
  const bool is_open =
      phase == serving::Health::Phase::kServing || phase == serving::Health::Phase::kStopping;
  return is_open ? absl::OkStatus() : server.health.report().ready;
}

OrderedJson Describe(const serving::ServedModel& model) {
  return {{"id", model.name()},
          {"object", "model"},
          {"created", 0},
          {"owned_by", "bitsift"},
          {"max_model_len", model.limits().context}};
}

absl::StatusOr<OrderedJson> DescribeModels(const serving::ModelRegistry& models,
                                           const std::string& path) {
  if (path.size() > kModelsPath.size() + 1) {
    const std::string name = absl::StrReplaceAll(path.substr(kModelsPath.size() + 1),
                                                 {{"%2F", "/"}, {"%40", "@"}, {"%3A", ":"}});
    ASSIGN_OR_RETURN(const serving::ModelRegistry::Lease model, models.Find(name));
    return Describe(*model);
  }
  OrderedJson list = {{"object", "list"}, {"data", OrderedJson::array()}};
  for (const auto& model : models.List()) list["data"].push_back(Describe(*model));
  return list;
}

HttpAnswer WrongMethod(const std::string& allowed) {
  HttpAnswer answer = ErrorAnswer(Invalid("expected the method %s", allowed));
  answer.status = 405;
  answer.headers.emplace_back("Allow", allowed);
  return answer;
}

}  // namespace

HttpRoute Route(serving::ServerState& server, const HttpRequestHead& request) {
  const bool is_models = request.path == kModelsPath || request.path.starts_with("/v1/models/");
  const bool is_chat = request.path == "/v1/chat/completions";
  if (!is_models && !is_chat && request.path != "/v1/completions") {
    return ErrorAnswer(absl::UnimplementedError(
        "this server has /v1/models, /v1/completions and /v1/chat/completions"));
  }
  if (const char* method = is_models ? "GET" : "POST"; request.method != method)
    return WrongMethod(method);

  const char* completions = is_chat ? "ChatCompletions" : "Completions";
  serving::CallRecord record = StartRecord(request, is_models ? "Models" : completions);
  if (const absl::Status admitted = Admit(server, request, record); !admitted.ok()) {
    return EndCall(server, record, admitted, ErrorAnswer(admitted));
  }
  if (!is_models)
    return StartCompletion(server, is_chat ? Endpoint::kChat : Endpoint::kCompletions, record);
  const absl::StatusOr<OrderedJson> models = DescribeModels(server.models, request.path);
  return EndCall(server, record, models.status(),
                 models.ok() ? JsonAnswer(*models) : ErrorAnswer(models.status()));
}

}  // namespace bitsift::api::openai
