#include "clients/cpp/replies.h"

#include <chrono>
#include <cstdio>

#include "base/status.h"
#include "clients/cpp/utf8.h"

namespace bitsift {

absl::StatusOr<v1::GenerateRequest> MakeRequest(const ReplyFlags& flags) {
  v1::GenerateRequest request;
  request.set_model(flags.model);
  if (flags.system) {
    RETURN_IF_ERROR(CheckUtf8("--system", *flags.system));
    AddMessage("system", *flags.system, request);
  }
  if (flags.max_tokens) request.set_max_tokens(*flags.max_tokens);
  if (flags.temperature) request.set_temperature(*flags.temperature);
  if (flags.top_p) request.set_top_p(*flags.top_p);
  if (flags.top_k) request.set_top_k(*flags.top_k);
  if (flags.min_p) request.set_min_p(*flags.min_p);
  if (flags.repetition_penalty) request.set_repetition_penalty(*flags.repetition_penalty);
  if (flags.presence_penalty) request.set_presence_penalty(*flags.presence_penalty);
  if (flags.frequency_penalty) request.set_frequency_penalty(*flags.frequency_penalty);
  if (flags.weight_bits) request.set_weight_bits(*flags.weight_bits);
  if (flags.seed) request.set_seed(*flags.seed);
  for (const std::string& stop : flags.stop) {
    RETURN_IF_ERROR(CheckUtf8("--stop", stop));
    request.add_stop(stop);
  }
  request.set_ignore_eos(flags.ignore_eos);
  return request;
}

void AddMessage(const std::string& role, const std::string& content, v1::GenerateRequest& request) {
  v1::ChatMessage& message = *request.mutable_chat()->add_messages();
  message.set_role(role);
  message.set_content(content);
}

absl::StatusOr<v1::Model> FindModel(const Client& client, const ReplyFlags& flags) {
  const absl::StatusOr<v1::ListModelsResponse> list =
      client.ListModels({.timeout = std::chrono::seconds(10)});
  if (absl::IsUnavailable(list.status()) || absl::IsDeadlineExceeded(list.status())) {
    return absl::UnavailableError(absl::StrFormat(
        "no server answers at %s; start one with `bitsift serve MODEL`, or give --server HOST:PORT",
        flags.server));
  }
  RETURN_IF_ERROR(WithContext(list.status(), flags.server + " did not list its models"));
  std::string names;
  for (const v1::Model& model : list->models()) {
    if (flags.model.empty() || flags.model == model.name()) return model;
    absl::StrAppendFormat(&names, " \"%s\"", model.name());
  }
  return absl::NotFoundError(
      absl::StrFormat("no model is named \"%s\"; the server has%s", flags.model, names));
}

v1::GenerateResponse PrintReply(ReplyStream& stream) {
  v1::GenerateResponse reply;
  while (const std::optional<v1::GenerateResponse> piece = stream.Next()) {
    absl::PrintF("%s", piece->text());
    std::fflush(stdout);
    AppendPiece(*piece, reply);
  }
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
