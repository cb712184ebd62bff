#include "server/api/openai/endpoints.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"
#include "base/json_fields.h"
#include "base/status.h"
#include "kernels/quant/codec.h"
#include "server/api/openai/request.h"
#include "server/api/openai/response.h"

namespace bitsift::api::openai {
namespace {

absl::StatusOr<TranslatedRequest> Translate(Endpoint endpoint, std::string_view body,
                                            const serving::Call& call, serving::CallLog& log) {
  ASSIGN_OR_RETURN(CompletionRequest request, CompletionRequest::Parse(endpoint, body, log));
  auto writer = std::make_unique<ResponseWriter>(request, call);
  return TranslatedRequest{std::move(request), std::move(writer)};
}

// The values that a request's `weight_bits` may have.
std::vector<int> WeightBitsOf(Codec codec) {
  if (codec == Codec::kInt4Plus4) return {4, 8};
  return {InfoOf(codec).bits};
}

OrderedJson Describe(const serving::ServedModel& model) {
  return {{"id", model.name()},
          {"object", "model"},
          {"created", 0},
          {"owned_by", "bitsift"},
          {"max_model_len", model.limits().context},
          {"format", model.info().format},
          {"device", model.info().device.name},
          {"weight_bits", WeightBitsOf(model.limits().codec)},
          {"has_chat_template", model.text() != nullptr && model.text()->chat_status().ok()}};
}

}  // namespace

absl::StatusOr<TranslatedRequest> TranslateCompletion(std::string_view body,
                                                      const serving::Call& call,
                                                      serving::CallLog& log) {
  return Translate(Endpoint::kCompletions, body, call, log);
}

absl::StatusOr<TranslatedRequest> TranslateChat(std::string_view body, const serving::Call& call,
                                                serving::CallLog& log) {
  return Translate(Endpoint::kChat, body, call, log);
}

absl::StatusOr<std::string> DescribeModels(const serving::ModelRegistry& models,
                                           const std::string& path) {
  if (path.size() > kModelsPath.size() + 1) {
    const std::string name = absl::StrReplaceAll(path.substr(kModelsPath.size() + 1),
                                                 {{"%2F", "/"}, {"%40", "@"}, {"%3A", ":"}});
    ASSIGN_OR_RETURN(const serving::ModelRegistry::Lease model, models.Find(name));
    return ToJsonText(Describe(*model));
  }
  OrderedJson list = {{"object", "list"}, {"data", OrderedJson::array()}};
  for (const auto& model : models.List()) list["data"].push_back(Describe(*model));
  return ToJsonText(list);
}

}  // namespace bitsift::api::openai
