#include "clients/cpp/replies.h"

#include <google/protobuf/util/json_util.h>

#include <cstdio>
#include <utility>

#include "base/check.h"
#include "base/status.h"
#include "base/utf8.h"
#include "clients/cpp/connect.h"

namespace bitsift {
namespace {

// The field must be a float or an int32.
void SetNumber(google::protobuf::Message& message, const std::string& name, double value) {
  const google::protobuf::FieldDescriptor* field = message.GetDescriptor()->FindFieldByName(name);
  DCHECK(field != nullptr);
  if (field->cpp_type() == google::protobuf::FieldDescriptor::CPPTYPE_INT32) {
    message.GetReflection()->SetInt32(&message, field, static_cast<int32_t>(value));
  } else {
    message.GetReflection()->SetFloat(&message, field, static_cast<float>(value));
  }
}

// Writes reasoning to standard error, between two lines that tell it from the answer.
class ReasoningPrinter {
 public:
  void Print(const std::string& reasoning) {
    if (reasoning.empty()) return;
    if (!std::exchange(open_, true)) absl::FPrintF(stderr, "(thinking)\n");
    absl::FPrintF(stderr, "%s", reasoning);
  }

  void End() {
    if (std::exchange(open_, false)) absl::FPrintF(stderr, "\n(end of thinking)\n");
  }

 private:
  bool open_ = false;
};

}  // namespace

absl::StatusOr<v1::GenerateRequest> MakeRequest(const ReplyFlags& flags) {
  v1::GenerateRequest request;
  request.set_model(flags.model);
  if (flags.system) {
    RETURN_IF_ERROR(CheckUtf8("--system", *flags.system));
    AddMessage("system", *flags.system, request);
  }
  if (flags.max_tokens) request.set_max_tokens(*flags.max_tokens);
  request.set_min_tokens(flags.min_tokens);
  request.set_priority(flags.priority);
  for (const auto& [name, value] : flags.sampling) {
    if (value) SetNumber(request, name, *value);
  }
  if (flags.weight_bits) request.set_weight_bits(*flags.weight_bits);
  if (flags.seed) request.set_seed(*flags.seed);
  for (const std::string& stop : flags.stop) {
    RETURN_IF_ERROR(CheckUtf8("--stop", stop));
    request.add_stop(stop);
  }
  request.mutable_stop_token_ids()->Add(flags.stop_token_ids.begin(), flags.stop_token_ids.end());
  request.set_ignore_eos(flags.ignore_eos);
  if (flags.thinking_budget) request.set_thinking_budget(*flags.thinking_budget);
  if (flags.thinking_budget || !flags.reasoning_effort.empty() ||
      !flags.template_variables.empty()) {
    RETURN_IF_ERROR(CheckUtf8("--reasoning-effort", flags.reasoning_effort));
    RETURN_IF_ERROR(CheckUtf8("--template-variables", flags.template_variables));
    request.mutable_chat()->set_reasoning_effort(flags.reasoning_effort);
    request.mutable_chat()->set_template_variables(flags.template_variables);
  }
  return request;
}

v1::ChatMessage& AddMessage(const std::string& role, const std::string& content,
                            v1::GenerateRequest& request) {
  v1::ChatMessage& message = *request.mutable_chat()->add_messages();
  message.set_role(role);
  message.set_content(content);
  return message;
}

absl::Status PrintMessageAsJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  options.always_print_primitive_fields = true;
  std::string json;
  const auto printed = google::protobuf::util::MessageToJsonString(message, &json, options);
  if (!printed.ok()) return absl::InternalError(printed.ToString());
  absl::PrintF("%s\n", json);
  return absl::OkStatus();
}

absl::StatusOr<v1::Model> FindModel(const Client& client, const ReplyFlags& flags) {
  ASSIGN_OR_RETURN(const v1::ListModelsResponse list,
                   ListModels(client, flags.server, flags.access));
  if (list.models().empty()) return absl::NotFoundError("the server has no model loaded");
  if (flags.model.empty() && list.models_size() == 1) return list.models(0);
  std::string names;
  for (const v1::Model& model : list.models()) {
    if (flags.model == model.name()) return model;
    absl::StrAppendFormat(&names, " \"%s\"", Printable(model.name()));
  }
  if (flags.model.empty()) return Invalid("give --model NAME, as the server has several:%s", names);
  return absl::NotFoundError(
      absl::StrFormat("no model is named \"%s\"; the server has%s", flags.model, names));
}

v1::GenerateResponse PrintReply(ReplyStream& stream) {
  v1::GenerateResponse reply;
  ReasoningPrinter reasoning;
  while (const std::optional<v1::GenerateResponse> piece = stream.Next()) {
    reasoning.Print(piece->reasoning());
    if (!piece->text().empty()) reasoning.End();
    absl::PrintF("%s", piece->text());
    std::fflush(stdout);
    AppendPiece(*piece, reply);
  }
  reasoning.End();
  if (stream.status().ok() || !reply.text().empty()) {
    absl::PrintF("\n");
    std::fflush(stdout);
  }
  return reply;
}

void NoteIfContextFilled(const v1::GenerateResponse& reply, const v1::Model& model) {
  const int tokens = reply.usage().prompt_tokens() + reply.usage().completion_tokens();
  if (reply.finish_reason() == v1::FINISH_REASON_LENGTH && tokens >= model.context_length()) {
    absl::FPrintF(stderr, "(cut off: the context of %d tokens is full)\n", model.context_length());
  }
}

}  // namespace bitsift
