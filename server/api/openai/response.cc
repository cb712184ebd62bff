#include "server/api/openai/response.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/utf8.h"
#include "server/api/json/json_settings.h"
#include "server/api/openai/answers.h"

namespace bitsift::api::openai {
namespace {

// How OpenAI shows a token that is only part of a character.
std::string Shown(const std::string& bytes) {
  if (!FindInvalidUtf8(bytes)) return bytes;
  std::string shown = "bytes:";
  for (const char byte : bytes)
    absl::StrAppendFormat(&shown, "\\x%02x", static_cast<uint8_t>(byte));
  return shown;
}

std::span<const TokenLogprob> AlternativesAt(const engine::ScoredTokens& tokens, size_t index) {
  if (tokens.alternatives.empty()) return {};
  return tokens.alternatives[index];
}

OrderedJson UsageJson(const engine::Usage& usage) {
  return {{"prompt_tokens", usage.prompt_tokens},
          {"completion_tokens", usage.completion_tokens},
          {"total_tokens", usage.prompt_tokens + usage.completion_tokens},
          {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}},
          {"completion_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
          {"draft_tokens", usage.draft_tokens},
          {"accepted_draft_tokens", usage.accepted_draft_tokens}};
}

}  // namespace

ResponseWriter::ResponseWriter(const CompletionRequest& request, const serving::Call& call)
    : call_(call),
      id_((request.endpoint == Endpoint::kChat ? "chatcmpl-" : "cmpl-") + call.record().id),
      created_(absl::ToUnixSeconds(absl::Now())),
      chat_(request.endpoint == Endpoint::kChat),
      stream_(request.stream),
      streams_usage_(request.streams_usage),
      usage_in_each_event_(request.usage_in_each_event),
      logprobs_(request.settings.logprobs),
      choices_per_input_(request.choices),
      progress_(request.replies()) {
  for (const engine::Request::Input& input : request.inputs) {
    const auto* text = std::get_if<std::string>(&input);
    if (text != nullptr && request.settings.echo) echoed_texts_.push_back(*text);
  }
}

std::string ResponseWriter::Events(std::span<const engine::Output> choices) {
  std::string events;
  for (int i = 0; i < std::ssize(choices); ++i) {
    if (choices[i].finished || !choices[i].token_ids.empty()) AppendEvent(i, choices[i], events);
  }
  return events;
}

void ResponseWriter::AppendEvent(int choice, const engine::Output& part, std::string& events) {
  Progress& progress = progress_[choice];
  progress.tokens += std::ssize(part.token_ids);
  const bool is_plain =
      progress.started && !part.finished && part.tool_calls.empty() && part.logprobs.empty();
  if (is_plain && part.text.empty() && part.reasoning.empty()) return;
  if (is_plain && (part.text.empty() || part.reasoning.empty()) && !usage_in_each_event_)
    return AppendFramedEvent(choice, part, events);
  events += Event(choice, part);
}

// Most events of a choice differ only in their text, or only in their reasoning, so the JSON tree
// of each kind is built and written once.
void ResponseWriter::AppendFramedEvent(int choice, const engine::Output& part,
                                       std::string& events) {
  const bool is_text = part.reasoning.empty();
  const auto member = is_text ? &engine::Output::text : &engine::Output::reasoning;
  Frame& frame = is_text ? progress_[choice].text_frame : progress_[choice].reasoning_frame;
  if (frame.before.empty()) {
    constexpr std::string_view kQuotedStandIn = "\"?\"";
    engine::Output stand_in;
    stand_in.*member = "?";
    const std::string event = Event(choice, stand_in);
    // From the end, since only the model's name, which comes earlier, could look the same.
    const size_t place = event.rfind(kQuotedStandIn);
    frame = {event.substr(0, place), event.substr(place + kQuotedStandIn.size())};
  }
  absl::StrAppend(&events, frame.before, ToJsonText(part.*member), frame.after);
}

std::string ResponseWriter::Event(int choice, const engine::Output& part) {
  OrderedJson event = Envelope();
  event["choices"].push_back(Choice(choice, part));
  if (streams_usage_) event["usage"] = nullptr;
  if (usage_in_each_event_) {
    engine::Usage so_far = part.usage;
    so_far.completion_tokens = progress_[choice].tokens;
    event["usage"] = UsageJson(so_far);
    // The engine counts the tokens of reasoning only at the end.
    if (!part.finished) event["usage"].erase("completion_tokens_details");
  }
  if (finished_choices_ == progress_.size() && !streams_usage_) AddWarnings(event);
  return AsEvent(ToJsonText(event));
}

std::string ResponseWriter::LastEvents() {
  if (!streams_usage_) return kDoneEvent;
  OrderedJson event = Envelope();
  event["usage"] = UsageJson(call_.usage());
  AddWarnings(event);
  return AsEvent(ToJsonText(event)) + kDoneEvent;
}

std::string ResponseWriter::ErrorEvents(const absl::Status& error) {
  return AsEvent(ToJsonText(ErrorBody(error))) + kDoneEvent;
}

std::string ResponseWriter::Whole(std::span<const engine::Output> choices) {
  OrderedJson response = Envelope();
  response["usage"] = UsageJson(call_.usage());
  for (int i = 0; i < std::ssize(choices); ++i)
    response["choices"].push_back(Choice(i, choices[i]));
  AddWarnings(response);
  return ToJsonText(response);
}

OrderedJson ResponseWriter::Envelope() const {
  const char* chat_object = stream_ ? "chat.completion.chunk" : "chat.completion";
  return {{"id", id_},
          {"object", chat_ ? chat_object : "text_completion"},
          {"created", created_},
          {"model", call_.record().model},
          {"choices", OrderedJson::array()}};
}

void ResponseWriter::AddWarnings(OrderedJson& response) const {
  if (!warnings_.empty()) response["warnings"] = warnings_;
}

OrderedJson ResponseWriter::Choice(int choice, const engine::Output& part) {
  Progress& progress = progress_[choice];
  const bool first = !std::exchange(progress.started, true);
  if (part.finished) ++finished_choices_;
  if (part.finished && warnings_.empty()) warnings_ = part.warnings;
  OrderedJson json = {{"index", choice}};
  OrderedJson logprobs;
  if (chat_) {
    json[stream_ ? "delta" : "message"] = Message(part, first);
    if (logprobs_) logprobs["content"] = ChatLogprobs(part);
  } else {
    json["text"] = (part.prompt ? Echo(choice, part.prompt->token_ids) : "") + part.text;
    if (logprobs_) {
      for (const char* list : {"tokens", "token_logprobs", "top_logprobs", "text_offset"}) {
        logprobs[list] = OrderedJson::array();
      }
      if (part.prompt) AddTextLogprobs(*part.prompt, progress, logprobs);
      AddTextLogprobs(part, progress, logprobs);
    }
  }
  const bool ended_well = part.finished && part.status.ok();
  json["finish_reason"] = ended_well ? OrderedJson(NameOf(part.finish_reason)) : OrderedJson();
  json["logprobs"] = std::move(logprobs);
  return json;
}

OrderedJson ResponseWriter::Message(const engine::Output& part, bool first) const {
  OrderedJson message = OrderedJson::object();
  if (first) message["role"] = "assistant";
  if (!part.reasoning.empty()) message["reasoning_content"] = part.reasoning;
  if (first || !part.text.empty()) {
    const bool only_calls = part.text.empty() && !part.tool_calls.empty();
    message["content"] = only_calls ? OrderedJson() : OrderedJson(part.text);
  }
  for (const text::ToolCallPart& call : part.tool_calls) {
    OrderedJson json;
    if (stream_) json["index"] = call.index;
    if (!call.name.empty()) {
      json["id"] = call.id;
      json["type"] = "function";
      json["function"]["name"] = call.name;
    }
    json["function"]["arguments"] = call.arguments;
    message["tool_calls"].push_back(std::move(json));
  }
  return message;
}

OrderedJson ResponseWriter::ChatLogprobs(const engine::ScoredTokens& tokens) const {
  const text::Tokenizer* tokenizer = call_.tokenizer();
  OrderedJson list = OrderedJson::array();
  for (size_t i = 0; i < tokens.logprobs.size(); ++i) {
    const auto describe = [&](TokenLogprob one) {
      const std::string bytes = BytesAt(tokens, i, one.token);
      // A token of reasoning or of a call has no bytes in the content, but is still given a name.
      const bool in_call = tokenizer != nullptr && tokens.token_texts[i].in_call;
      const std::string name =
          in_call ? tokenizer->BytesInPlaceOf(tokens.token_texts[i], one.token) : bytes;
      return OrderedJson{{"token", Shown(name)},
                         {"logprob", one.logprob},
                         {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
    };
    list.push_back(describe({tokens.token_ids[i], tokens.logprobs[i]}));
    OrderedJson& top = list.back()["top_logprobs"] = OrderedJson::array();
    for (const TokenLogprob other : AlternativesAt(tokens, i)) top.push_back(describe(other));
  }
  return list;
}

void ResponseWriter::AddTextLogprobs(const engine::ScoredTokens& tokens, Progress& progress,
                                     OrderedJson& lists) const {
  const size_t unscored = tokens.token_ids.size() - tokens.logprobs.size();
  for (size_t i = 0; i < tokens.token_ids.size(); ++i) {
    const std::string bytes = BytesAt(tokens, i, tokens.token_ids[i]);
    OrderedJson logprob;
    OrderedJson top;
    if (i >= unscored) {
      logprob = tokens.logprobs[i - unscored];
      // Where two tokens have the same text, the chosen one wins, and otherwise the likelier.
      for (const TokenLogprob other : AlternativesAt(tokens, i - unscored)) {
        top.emplace(Shown(BytesAt(tokens, i, other.token)), other.logprob);
      }
      top[Shown(bytes)] = logprob;
    }
    lists["tokens"].push_back(Shown(bytes));
    lists["token_logprobs"].push_back(std::move(logprob));
    lists["top_logprobs"].push_back(std::move(top));
    lists["text_offset"].push_back(progress.characters);
    for (const char byte : bytes) {
      if (progress.missing_bytes == 0) progress.missing_bytes = CharacterLength(byte);
      if (--progress.missing_bytes == 0) ++progress.characters;
    }
  }
}

std::string ResponseWriter::Echo(int choice, std::span<const int32_t> prompt) const {
  if (!echoed_texts_.empty()) return echoed_texts_[choice / choices_per_input_];
  if (call_.tokenizer() == nullptr) return "";
  return call_.tokenizer()->Decode(prompt, {.padded_size = INT32_MAX}).value_or("");
}

std::string ResponseWriter::BytesAt(const engine::ScoredTokens& tokens, size_t position,
                                    int32_t token) const {
  if (call_.tokenizer() == nullptr) return absl::StrCat("token_id:", token);
  return tokens.BytesAt(position, token, *call_.tokenizer());
}

}  // namespace bitsift::api::openai
