#include "clients/cpp/loadtest/openai/request_body.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json_fields.h"

namespace bitsift {
namespace {

OrderedJson MessageAsJson(const v1::ChatMessage& message) {
  OrderedJson json = {{"role", message.role()}, {"content", message.content()}};
  if (!message.reasoning().empty()) json["reasoning_content"] = message.reasoning();
  if (!message.tool_call_id().empty()) json["tool_call_id"] = message.tool_call_id();
  for (const v1::ToolCall& call : message.tool_calls()) {
    const std::string arguments = call.arguments().empty() ? "{}" : call.arguments();
    json["tool_calls"].push_back({{"id", call.id()},
                                  {"type", "function"},
                                  {"function", {{"name", call.name()}, {"arguments", arguments}}}});
  }
  return json;
}

OrderedJson ToolAsJson(const v1::Tool& tool) {
  OrderedJson function = {{"name", tool.name()}, {"description", tool.description()}};
  if (!tool.parameters().empty()) {
    // A schema that is no JSON object goes as the text that it is, for the server to refuse.
    function["parameters"] = ParseOrderedJsonObject(tool.parameters()).value_or(tool.parameters());
  }
  if (tool.strict()) function["strict"] = true;
  return {{"type", "function"}, {"function", std::move(function)}};
}

}  // namespace

const char* RouteOf(const v1::GenerateRequest& request) {
  return request.has_chat() ? "chat/completions" : "completions";
}

std::string RequestBody(const v1::GenerateRequest& request, const RequestDialect& dialect) {
  OrderedJson body = {{"model", request.model()}};
  if (!request.has_chat()) body["prompt"] = request.prompt();
  for (const v1::ChatMessage& message : request.chat().messages()) {
    body["messages"].push_back(MessageAsJson(message));
  }
  for (const v1::Tool& tool : request.chat().tools()) body["tools"].push_back(ToolAsJson(tool));
  const bool has_new_name = request.has_chat() && !dialect.extensions;
  body[has_new_name ? "max_completion_tokens" : "max_tokens"] = request.max_tokens();
  // As a double, the float 0.7 would read 0.699999988079071.
  if (request.has_temperature())
    body["temperature"] = std::round(request.temperature() * 1e6) / 1e6;
  if (request.has_weight_bits()) body["weight_bits"] = request.weight_bits();
  body["stream"] = true;
  body["stream_options"]["include_usage"] = true;
  if (dialect.extensions) {
    body["stream_options"]["continuous_usage_stats"] = true;
    if (request.ignore_eos()) body["ignore_eos"] = true;
  }
  body.merge_patch(ParseOrderedJsonObject(dialect.extra_body).value());
  return ToJsonText(body);
}

}  // namespace bitsift
