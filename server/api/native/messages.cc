#include "server/api/native/messages.h"

#include <span>
#include <utility>
#include <vector>

#include "base/check.h"
#include "base/status.h"
#include "server/sampling/settings.h"
#include "server/serving/models/tokenizing.h"
#include "server/text/chat/chat_json.h"

namespace bitsift::api {
namespace {

std::vector<int32_t> ToIds(const v1::Tokens& tokens) {
  return {tokens.ids().begin(), tokens.ids().end()};
}

text::Chat ToChat(const v1::Chat& source) {
  text::Chat chat = {.template_variables = source.template_variables(),
                     .reasoning_effort = text::CanonicalEffort(source.reasoning_effort()),
                     .continue_final_message = source.continue_final_message()};
  if (source.has_thinking()) chat.thinking = source.thinking();
  chat.messages.reserve(source.messages_size());
  for (const v1::ChatMessage& message : source.messages()) {
    chat.messages.push_back({.role = message.role(),
                             .content = message.content(),
                             .tool_call_id = message.tool_call_id(),
                             .reasoning = message.reasoning()});
    for (const v1::ToolCall& call : message.tool_calls()) {
      chat.messages.back().tool_calls.push_back({call.id(), call.name(), call.arguments()});
    }
  }
  for (const v1::Tool& tool : source.tools()) {
    chat.tools.push_back({tool.name(), tool.description(), tool.parameters(), tool.strict()});
  }
  return chat;
}

text::OutputFormat ToFormat(const v1::OutputFormat& format) {
  switch (format.kind_case()) {
    case v1::OutputFormat::kChoices:
      return text::OneOfTexts{{format.choices().texts().begin(), format.choices().texts().end()}};
    case v1::OutputFormat::kRegex: return text::MatchingRegex{format.regex()};
    case v1::OutputFormat::kJsonSchema:
      return text::MatchingSchema{format.json_schema(), !format.has_strict() || format.strict()};
    case v1::OutputFormat::KIND_NOT_SET: break;
  }
  return {};
}

absl::StatusOr<text::ToolChoice> ToToolChoice(const v1::ToolChoice& message) {
  text::ToolChoice choice = {.name = message.name(), .one_call = message.one_call()};
  choice.allowed.assign(message.allowed_tools().begin(), message.allowed_tools().end());
  switch (message.mode()) {
    case v1::TOOL_MODE_UNSPECIFIED: break;
    case v1::TOOL_MODE_NONE: choice.mode = text::ToolChoice::Mode::kNone; break;
    case v1::TOOL_MODE_REQUIRED: choice.mode = text::ToolChoice::Mode::kRequired; break;
    default: return Invalid("tool_choice: there is no mode %d", message.mode());
  }
  return choice;
}

v1::FinishReason ToMessage(engine::FinishReason reason) {
  if (reason == engine::FinishReason::kToolCalls) return v1::FINISH_REASON_TOOL_CALLS;
  return reason == engine::FinishReason::kStop ? v1::FINISH_REASON_STOP : v1::FINISH_REASON_LENGTH;
}

engine::SamplingOptions ToSampling(const v1::GenerateRequest& message) {
  engine::SamplingOptions options;
  const google::protobuf::Reflection& reflection = *v1::GenerateRequest::GetReflection();
  for (const sampling::SettingInfo& setting : sampling::kSettings) {
    const auto* field = v1::GenerateRequest::descriptor()->FindFieldByName(setting.name);
    DCHECK(field != nullptr);
    if (!reflection.HasField(message, field)) continue;
    if (setting.is_integer()) {
      options.values[setting] = reflection.GetInt32(message, field);
    } else {
      options.values[setting] = reflection.GetFloat(message, field);
    }
  }
  if (message.has_seed()) options.seed = message.seed();
  return options;
}

}  // namespace

absl::StatusOr<engine::Request> ToRequest(const v1::GenerateRequest& message) {
  engine::Request request;
  switch (message.input_case()) {
    case v1::GenerateRequest::kPrompt: request.input = message.prompt(); break;
    case v1::GenerateRequest::kTokens: request.input = ToIds(message.tokens()); break;
    case v1::GenerateRequest::kChat: request.input = ToChat(message.chat()); break;
    case v1::GenerateRequest::INPUT_NOT_SET:
      return Invalid("the request has no input: set one of prompt, tokens and chat");
  }
  if (message.has_max_tokens()) request.max_tokens = message.max_tokens();
  request.min_tokens = message.min_tokens();
  request.priority = message.priority();
  if (message.has_thinking_budget()) {
    if (!message.has_chat()) return Invalid("thinking_budget needs a chat, and not a prompt");
    request.thinking_budget = message.thinking_budget();
  }
  request.sampling = ToSampling(message);
  request.stop.assign(message.stop().begin(), message.stop().end());
  request.stop_token_ids.assign(message.stop_token_ids().begin(), message.stop_token_ids().end());
  request.logprobs = message.logprobs();
  request.ignore_eos = message.ignore_eos();
  if (message.has_weight_bits()) request.weight_bits = message.weight_bits();
  request.allowed_token_ids.assign(message.allowed_token_ids().begin(),
                                   message.allowed_token_ids().end());
  request.format = ToFormat(message.format());
  ASSIGN_OR_RETURN(request.tool_choice, ToToolChoice(message.tool_choice()));
  for (const auto& [token, bias] : message.logit_bias())
    request.logit_bias.push_back({token, bias});
  request.alternatives = message.top_logprobs();
  return request;
}

absl::StatusOr<engine::Request> ToRequest(const v1::ScoreRequest& message) {
  engine::Request request;
  request.task = engine::Task::kScore;
  if (message.has_weight_bits()) request.weight_bits = message.weight_bits();
  switch (message.input_case()) {
    case v1::ScoreRequest::kPrompt: request.input = message.prompt(); break;
    case v1::ScoreRequest::kTokens: request.input = ToIds(message.tokens()); break;
    case v1::ScoreRequest::INPUT_NOT_SET:
      return Invalid("the request has no input: set prompt or tokens");
  }
  return request;
}

v1::GenerateResponse ToGenerateResponse(engine::Output output) {
  v1::GenerateResponse message;
  message.set_reasoning(std::move(output.reasoning));
  message.set_text(std::move(output.text));
  message.mutable_token_ids()->Add(output.token_ids.begin(), output.token_ids.end());
  message.mutable_logprobs()->Add(output.logprobs.begin(), output.logprobs.end());
  for (const std::vector<TokenLogprob>& alternatives : output.alternatives) {
    v1::TopLogprobs& top = *message.add_top_logprobs();
    for (const auto [token, logprob] : alternatives) {
      top.add_token_ids(token);
      top.add_logprobs(logprob);
    }
  }
  for (text::ToolCallPart& part : output.tool_calls) {
    v1::ToolCall& call = *message.add_tool_calls();
    call.set_id(std::move(part.id));
    call.set_name(std::move(part.name));
    call.set_arguments(std::move(part.arguments));
  }
  if (!output.finished || !output.status.ok()) return message;
  message.set_finish_reason(ToMessage(output.finish_reason));
  v1::Usage& usage = *message.mutable_usage();
  usage.set_prompt_tokens(output.usage.prompt_tokens);
  usage.set_cached_tokens(output.usage.cached_tokens);
  usage.set_completion_tokens(output.usage.completion_tokens);
  usage.set_reasoning_tokens(output.usage.reasoning_tokens);
  usage.set_draft_tokens(output.usage.draft_tokens);
  usage.set_accepted_draft_tokens(output.usage.accepted_draft_tokens);
  for (std::string& warning : output.warnings) message.add_warnings(std::move(warning));
  return message;
}

v1::ScoreResponse ToScoreResponse(const engine::Output& output) {
  v1::ScoreResponse message;
  message.mutable_token_ids()->Assign(output.token_ids.begin(), output.token_ids.end());
  message.mutable_logprobs()->Assign(output.logprobs.begin(), output.logprobs.end());
  return message;
}

absl::StatusOr<v1::TokenizeResponse> Answer(const serving::ServedModel& model,
                                            const v1::TokenizeRequest& request) {
  ASSIGN_OR_RETURN(const text::ModelText* text, serving::TextOf(model));
  ASSIGN_OR_RETURN(const std::vector<int32_t> ids, request.has_chat()
                                                       ? text->EncodeChat(ToChat(request.chat()))
                                                       : text->tokenizer().Encode(request.text()));
  v1::TokenizeResponse response;
  response.mutable_ids()->Assign(ids.begin(), ids.end());
  return response;
}

absl::StatusOr<v1::DetokenizeResponse> Answer(const serving::ServedModel& model,
                                              const v1::DetokenizeRequest& request) {
  const std::span<const int32_t> ids(request.ids().data(), request.ids().size());
  v1::DetokenizeResponse response;
  ASSIGN_OR_RETURN(*response.mutable_text(), serving::Detokenize(model, ids));
  return response;
}

v1::ListModelsResponse ListModels(const serving::ModelRegistry& models) {
  v1::ListModelsResponse response;
  for (const auto& model : models.List()) *response.add_models() = ToMessage(*model);
  return response;
}

v1::Model ToMessage(const serving::ServedModel& model) {
  v1::Model entry;
  entry.set_name(model.name());
  entry.set_architecture(model.info().architecture);
  entry.set_format(model.info().format);
  entry.set_device(model.info().device.name);
  entry.set_context_length(model.limits().context);
  entry.set_vocabulary_size(model.limits().vocabulary);
  entry.set_has_chat_template(model.text() != nullptr && model.text()->chat_status().ok());
  return entry;
}

}  // namespace bitsift::api
