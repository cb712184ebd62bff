#include "server/api/responses/writer.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "server/api/openai/answers.h"

namespace bitsift::api::responses {
namespace {

using enum ReplyItem::Kind;

OrderedJson Part(const ReplyItem& item, const std::string& text) {
  if (item.kind == kReasoning) return {{"type", "reasoning_text"}, {"text", text}};
  return {{"type", "output_text"},
          {"text", text},
          {"annotations", OrderedJson::array()},
          {"logprobs", OrderedJson::array()}};
}

// If the model did not keep to the tool's schema, the client gets what the model did write.
std::string CustomInputOf(const ReplyItem& call) {
  const absl::StatusOr<Json> arguments = ParseJsonObject(call.text);
  return arguments.ok() ? GetMember<std::string>(*arguments, kCustomInput).value_or(call.text)
                        : call.text;
}

OrderedJson UsageJson(const engine::Usage& usage) {
  return {
      {"input_tokens", usage.prompt_tokens},
      {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}}},
      {"output_tokens", usage.completion_tokens},
      {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
      {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
}

// A response's error has one of a few fixed codes.
const char* CodeOfFailure(const absl::Status& error) {
  if (absl::IsResourceExhausted(error)) return "rate_limit_exceeded";
  return absl::IsInvalidArgument(error) ? "invalid_prompt" : "server_error";
}

}  // namespace

Writer::Writer(const Request& request, const serving::CallRecord& record)
    : ItemWriter(request),
      record_(record),
      origins_(request.origins),
      echo_(request.echo),
      item_stem_(serving::ChooseCallId("")),
      created_(absl::ToUnixSeconds(absl::Now())) {}

void Writer::OnStart() {
  EmitResponse("response.created", Response("in_progress"));
  EmitResponse("response.in_progress", Response("in_progress"));
}

// Codex's timeout counts only events. Once there are items, this one would repeat them all.
void Writer::OnSilence() {
  if (items().empty()) EmitResponse("response.in_progress", Response("in_progress"));
}

void Writer::OnOpen(const ReplyItem& item) {
  EmitNumbered("response.output_item.added",
               {{"output_index", item.index}, {"item", ItemJson(item, /*opening=*/true)}});
  if (item.kind != kCall)
    EmitOfContent("response.content_part.added", item, {{"part", Part(item, "")}});
}

void Writer::OnDelta(const ReplyItem& item, const std::string& delta) {
  if (item.kind == kReasoning) {
    EmitOfContent("response.reasoning_text.delta", item, {{"delta", delta}});
  } else if (item.kind == kText) {
    EmitOfContent("response.output_text.delta", item,
                  {{"delta", delta}, {"logprobs", OrderedJson::array()}});
  } else if (IsCustomCall(item)) {
    EmitOfContent("response.custom_tool_call_input.delta", item, {{"delta", CustomInputOf(item)}});
  } else {
    EmitOfContent("response.function_call_arguments.delta", item, {{"delta", delta}});
  }
}

void Writer::OnClose(const ReplyItem& item) {
  if (item.kind == kReasoning) {
    EmitOfContent("response.reasoning_text.done", item, {{"text", item.text}});
  } else if (item.kind == kText) {
    EmitOfContent("response.output_text.done", item,
                  {{"text", item.text}, {"logprobs", OrderedJson::array()}});
  } else if (IsCustomCall(item)) {
    EmitOfContent("response.custom_tool_call_input.done", item, {{"input", CustomInputOf(item)}});
  } else if (item.complete) {
    EmitOfContent("response.function_call_arguments.done", item, {{"arguments", item.text}});
  }
  if (item.kind != kCall)
    EmitOfContent("response.content_part.done", item, {{"part", Part(item, item.text)}});
  EmitNumbered("response.output_item.done",
               {{"output_index", item.index}, {"item", ItemJson(item, /*opening=*/false)}});
}

void Writer::OnEnd() {
  const OrderedJson response = EndedResponse();
  EmitResponse("response." + response["status"].get<std::string>(), response);
}

// Some clients know only the first of these events, and Codex only the second.
void Writer::OnError(const absl::Status& error) {
  OrderedJson details = openai::ErrorBody(error)["error"];
  details.erase("type");
  EmitNumbered("error", details);
  OrderedJson response = Response("failed");
  response["error"] = {{"code", CodeOfFailure(error)}, {"message", details["message"]}};
  EmitResponse("response.failed", response);
}

std::string Writer::WholeJson() const { return WithEcho(EndedResponse()); }

void Writer::EmitNumbered(const std::string& type, OrderedJson members) {
  members["sequence_number"] = sequence_number_++;
  Emit(type, std::move(members));
}

void Writer::EmitOfContent(const std::string& type, const ReplyItem& item, OrderedJson members) {
  members["item_id"] = IdOf(item);
  members["output_index"] = item.index;
  if (item.kind != kCall) members["content_index"] = 0;
  EmitNumbered(type, std::move(members));
}

void Writer::EmitResponse(const std::string& type, const OrderedJson& response) {
  EmitText(type, absl::StrCat(R"({"type":")", type, R"(","response":)", WithEcho(response),
                              R"(,"sequence_number":)", sequence_number_++, "}"));
}

bool Writer::IsCustomCall(const ReplyItem& item) const {
  const auto origin = origins_.find(item.tool);
  return origin != origins_.end() && origin->second.is_custom;
}

std::string Writer::IdOf(const ReplyItem& item) const {
  const char* prefix = item.kind == kReasoning ? "rs_" : "msg_";
  if (item.kind == kCall) prefix = IsCustomCall(item) ? "ctc_" : "fc_";
  return absl::StrCat(prefix, item_stem_, "_", item.index);
}

OrderedJson Writer::ItemJson(const ReplyItem& item, bool opening) const {
  OrderedJson json = {{"id", IdOf(item)}};
  if (item.kind == kCall) {
    const auto found = origins_.find(item.tool);
    const ToolOrigin origin = found != origins_.end() ? found->second : ToolOrigin{"", item.tool};
    json["type"] = origin.is_custom ? "custom_tool_call" : "function_call";
    json["call_id"] = item.call_id;
    if (!origin.space.empty()) json["namespace"] = origin.space;
    json["name"] = origin.name;
    if (origin.is_custom) {
      json["input"] = opening ? "" : CustomInputOf(item);
      return json;  // Its type has no status.
    }
    json["arguments"] = opening ? "" : item.text;
  } else {
    json["type"] = item.kind == kReasoning ? "reasoning" : "message";
    if (item.kind == kReasoning) json["summary"] = OrderedJson::array();
    if (item.kind == kText) json["role"] = "assistant";
    json["content"] = opening ? OrderedJson::array() : OrderedJson::array({Part(item, item.text)});
  }
  const char* status = item.complete ? "completed" : "incomplete";
  json["status"] = opening ? "in_progress" : status;
  return json;
}

OrderedJson Writer::Response(const char* status) const {
  OrderedJson output = OrderedJson::array();
  for (const ReplyItem& item : items()) output.push_back(ItemJson(item, /*opening=*/false));
  return {{"id", "resp_" + record_.id},
          {"object", "response"},
          {"created_at", created_},
          {"model", record_.model},
          {"status", status},
          {"output", std::move(output)},
          {"error", nullptr},
          {"incomplete_details", nullptr},
          {"usage", nullptr}};
}

OrderedJson Writer::EndedResponse() const {
  const bool is_cut_off = ending().finish_reason == engine::FinishReason::kLength;
  OrderedJson response = Response(is_cut_off ? "incomplete" : "completed");
  if (is_cut_off) response["incomplete_details"] = {{"reason", "max_output_tokens"}};
  response["usage"] = UsageJson(ending().usage);
  AddWarnings(response);
  return response;
}

// The echo can be megabytes, and all calls share the thread that sends, so it stays text.
std::string Writer::WithEcho(const OrderedJson& response) const {
  std::string json = ToJsonText(response);
  json.back() = ',';
  return json.append(echo_, 1);
}

}  // namespace bitsift::api::responses
