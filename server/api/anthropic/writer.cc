#include "server/api/anthropic/writer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/api/anthropic/errors.h"
#include "server/api/anthropic/signature.h"

namespace bitsift::api::anthropic {
namespace {

using enum ReplyItem::Kind;

// Unlike OpenAI's, these counts of the input add up to the prompt.
OrderedJson UsageJson(const engine::Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
          {"cache_read_input_tokens", usage.cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"output_tokens", usage.completion_tokens},
          {"output_tokens_details", {{"thinking_tokens", usage.reasoning_tokens}}}};
}

OrderedJson EmptyBlock(const ReplyItem& item) {
  if (item.kind == kText) return {{"type", "text"}, {"text", ""}};
  if (item.kind == kReasoning) return {{"type", "thinking"}, {"thinking", ""}, {"signature", ""}};
  return {{"type", "tool_use"},
          {"id", item.call_id},
          {"name", item.tool},
          {"input", OrderedJson::object()}};
}

}  // namespace

Writer::Writer(const Request& request, const serving::CallRecord& record)
    : ItemWriter(request),
      record_(record),
      max_tokens_(request.submission.settings.max_tokens),
      omits_thinking_(request.omits_thinking) {}

void Writer::OnStart() { Emit("message_start", {{"message", Message()}}); }

void Writer::OnSilence() { Emit("ping", OrderedJson::object()); }

void Writer::OnOpen(const ReplyItem& item) {
  Emit("content_block_start", {{"index", item.index}, {"content_block", EmptyBlock(item)}});
}

void Writer::OnDelta(const ReplyItem& item, const std::string& delta) {
  if (item.kind == kText) return EmitDelta(item, "text_delta", "text", delta);
  if (item.kind == kCall) return EmitDelta(item, "input_json_delta", "partial_json", delta);
  if (!omits_thinking_) EmitDelta(item, "thinking_delta", "thinking", delta);
}

void Writer::OnClose(const ReplyItem& item) {
  if (item.kind == kReasoning) EmitDelta(item, "signature_delta", "signature", SignatureOf(item));
  Emit("content_block_stop", {{"index", item.index}});
}

void Writer::OnEnd() {
  Emit("message_delta", {{"delta", Stop()}, {"usage", UsageJson(ending().usage)}});
  OrderedJson last = OrderedJson::object();
  AddWarnings(last);
  Emit("message_stop", std::move(last));
}

void Writer::OnError(const absl::Status& error) { Emit("error", ErrorBody(error)); }

std::string Writer::WholeJson() const {
  OrderedJson message = Message();
  for (const ReplyItem& item : items()) message["content"].push_back(Block(item));
  message.update(Stop());
  AddWarnings(message);
  return ToJsonText(message);
}

void Writer::EmitDelta(const ReplyItem& item, const char* type, const char* name,
                       const std::string& text) {
  Emit("content_block_delta", {{"index", item.index}, {"delta", {{"type", type}, {name, text}}}});
}

std::string Writer::SignatureOf(const ReplyItem& item) const {
  return Signature(omits_thinking_ ? item.text : "");
}

OrderedJson Writer::Block(const ReplyItem& item) const {
  OrderedJson block = EmptyBlock(item);
  if (item.kind == kText) {
    block["text"] = item.text;
  } else if (item.kind == kCall) {
    block["input"] = *ParseOrderedJsonObject(item.text);  // Only complete calls are items.
  } else {
    if (!omits_thinking_) block["thinking"] = item.text;
    block["signature"] = SignatureOf(item);
  }
  return block;
}

OrderedJson Writer::Message() const {
  return {{"id", "msg_" + record_.id},
          {"type", "message"},
          {"role", "assistant"},
          {"model", record_.model},
          {"content", OrderedJson::array()},
          {"stop_reason", nullptr},
          {"stop_sequence", nullptr},
          {"usage", UsageJson(ending().usage)}};
}

const char* Writer::StopReason() const {
  if (ending().finish_reason == engine::FinishReason::kLength) {
    const bool had_tokens_left = ending().usage.completion_tokens < max_tokens_.value_or(0);
    return had_tokens_left ? "model_context_window_exceeded" : "max_tokens";
  }
  const bool has_calls = std::ranges::count(items(), kCall, &ReplyItem::kind) > 0;
  if (has_calls && ending().finish_reason == engine::FinishReason::kToolCalls) return "tool_use";
  return ending().stop_string.empty() ? "end_turn" : "stop_sequence";
}

OrderedJson Writer::Stop() const {
  OrderedJson stop = {{"stop_reason", StopReason()}, {"stop_sequence", nullptr}};
  if (stop["stop_reason"] == "stop_sequence") stop["stop_sequence"] = ending().stop_string;
  return stop;
}

}  // namespace bitsift::api::anthropic
