#include "server/engine/reply/composer.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/status.h"
#include "server/text/chat/chat_format.h"

namespace bitsift::engine {
namespace {

static_assert(Request::kMaxStopStrings * Request::kMaxStopStringBytes <=
              text::TextStream::kMaxStopBytes);

std::vector<int32_t> EndIds(const Request& request, const text::ModelText* text) {
  std::vector<int32_t> ids = request.stop_token_ids;
  if (text != nullptr && !request.ignore_eos) {
    std::ranges::copy(text->defaults().eos_ids, std::back_inserter(ids));
  }
  std::ranges::sort(ids);
  return ids;
}

bool ContinuesText(const text::Chat& chat) {
  const text::ChatMessage& last = chat.messages.back();
  return chat.continue_final_message && !(last.content.empty() && last.reasoning.empty());
}

bool HasMarkup(const text::ReplyNotation& notation) {
  return notation.has_reasoning() || !notation.content_opens.empty() ||
         !notation.content_close.empty();
}

// Why a reply cannot keep to a grammar, if it cannot.
absl::Status CheckGuidable(const Request& request, const text::ModelText* text) {
  if (text == nullptr || text->defaults().eos_ids.empty()) {
    return absl::FailedPreconditionError(
        "a format needs a model that has a tokenizer and an end-of-text token");
  }
  if (!request.ignore_eos && request.allowed_token_ids.empty()) return absl::OkStatus();
  return Invalid("a format, or a strict, required or named tool, cannot go with %s",
                 request.ignore_eos ? "ignore_eos" : "allowed_token_ids");
}

}  // namespace

absl::StatusOr<Composer> Composer::Create(const Request& request, const TokenizedRequest& tokenized,
                                          const text::ModelText* text, Guides& guides) {
  const auto* chat = std::get_if<text::Chat>(&request.input);
  const text::ChatFormat* format =
      chat != nullptr ? text->FormatFor(!chat->tools.empty()) : nullptr;
  const text::ReplyStart start = format != nullptr ? format->StartOfReply(*chat, tokenized.prompt)
                                                   : text::ReplyStart::kInContent;
  ASSIGN_OR_RETURN(const text::ReplyRules rules,
                   format != nullptr
                       ? text::ReplyRules::Create(request.format, chat->tools, request.tool_choice,
                                                  &format->notation(), start)
                       : text::ReplyRules::Create(request.format, {}, request.tool_choice));

  Composer composer(guides);
  composer.end_ids_ = EndIds(request, text);
  composer.constraints_ = Constraints(
      {// Not every template has a switch for thinking.
       .thinking_budget = !request.thinking_budget && chat != nullptr && chat->ForbidsThinking()
                              ? 0
                              : request.thinking_budget,
       .end_of_reasoning =
           format != nullptr ? format->end_of_reasoning() : std::span<const int32_t>(),
       .in_reasoning = start == text::ReplyStart::kInReasoning,
       .min_tokens = request.min_tokens,
       .end_ids = composer.end_ids_,
       .allowed_ids = tokenized.steering.allowed_tokens,
       .vocabulary = guides.vocabulary()});
  RETURN_IF_ERROR(composer.CompileRules(request, text, rules));
  if (format != nullptr) composer.StartParser(request, *format, rules);
  if (text != nullptr) RETURN_IF_ERROR(composer.StartText(request, tokenized, *text));
  if (rules.binds_from_start()) RETURN_IF_ERROR(composer.BindFromStart(request, rules));
  return composer;
}

Composer Composer::StartAnother() const {
  Composer another = *this;
  another.constraints_ = constraints_.StartAnother();
  return another;
}

void Composer::StartParser(const Request& request, const text::ChatFormat& format,
                           const text::ReplyRules& rules) {
  const auto& chat = std::get<text::Chat>(request.input);
  if (!chat.tools.empty() && format.calls() == text::ChatFormat::Calls::kUnknown) {
    warnings_.emplace_back(text::ChatFormat::kUnknownCalls);
  }
  if (rules.tools().empty() && !HasMarkup(format.notation())) return;
  text::ReplyParser::Options options = {.notation = &format.notation(),
                                        .start = rules.start(),
                                        .continues_text = ContinuesText(chat),
                                        .one_call = rules.one_call(),
                                        .has_format = rules.has_format() && !rules.must_call(),
                                        .shows_special_tokens = !request.skip_special_tokens};
  if (!rules.tools().empty()) {
    options.tools = rules_ != nullptr ? rules_->tools
                                      : std::make_shared<text::CallableTools>(
                                            rules.tools(), format.notation().arguments);
  }
  parser_.emplace(std::move(options));
}

absl::Status Composer::StartText(const Request& request, const TokenizedRequest& tokenized,
                                 const text::ModelText& text) {
  shows_end_ = request.include_stop && !binds_from_start_;
  text::TextStreamOptions streaming = {.stop = request.stop,
                                       .include_stop = request.include_stop,
                                       .skip_special_tokens = request.skip_special_tokens,
                                       .min_tokens = request.min_tokens,
                                       .exact = binds_from_start_,
                                       .token_texts = tokenized.steering.wants_logprob};
  // A chat's new message is a text of its own, whatever the template ends with.
  const auto* chat = std::get_if<text::Chat>(&request.input);
  if (chat == nullptr || ContinuesText(*chat)) {
    streaming.prompt = tokenized.prompt;
  }
  if (request.stop.empty() && !request.ignore_eos && !binds_from_start_) {
    streaming.stop = text.defaults().stop;
  }
  if (parser_) {
    streaming.spelled = text.markup_ids();
    streaming.only_tag_stops = true;
  }
  ASSIGN_OR_RETURN(stream_, text::TextStream::Create(text.tokenizer(), streaming));
  if (parser_) content_stops_.emplace(streaming.stop, request.include_stop);
  return absl::OkStatus();
}

absl::Status Composer::CompileRules(const Request& request, const text::ModelText* text,
                                    const text::ReplyRules& rules) {
  if (!rules.binds_from_start() && rules.tools().empty()) return absl::OkStatus();
  has_strict_tool_ = rules.has_strict_tool();
  binds_from_start_ = rules.binds_from_start();
  const absl::Status guidable = CheckGuidable(request, text);
  const absl::StatusOr<std::shared_ptr<const CompiledRules>> compiled =
      guidable.ok() ? guides_->Compile(rules, request.tenant, request.account) : guidable;
  // Tools that are only on offer, and not strict, can go without a grammar.
  if (!compiled.ok())
    return rules.binds_from_start() || has_strict_tool_ ? compiled.status() : absl::OkStatus();
  rules_ = *compiled;
  return absl::OkStatus();
}

absl::Status Composer::BindFromStart(const Request& request, const text::ReplyRules& rules) {
  // A format is of the whole message, of which a reply may be only the continuation.
  std::string prefix;
  const auto* chat = std::get_if<text::Chat>(&request.input);
  if (chat != nullptr && rules.start() == text::ReplyStart::kInContent) {
    prefix = chat->messages.back().content;
    if (!rules_->language->MayStartWith(prefix)) {
      return Invalid("the message to be continued is not the start of a text in the format");
    }
  }
  constraints_.Follow(guides_->Start(*rules_, stream_->drops_space(), std::move(prefix)));
  return absl::OkStatus();
}

bool Composer::Push(int32_t token, Output& output) {
  const bool was_reasoning = parser_ && parser_->in_reasoning();
  stopped_ = model_ended_ = std::ranges::binary_search(end_ids_, token);
  // Even an end-of-text token that is not shown may complete a stop string.
  if (stream_)
    Append(stopped_ && !shows_end_ ? stream_->PushSkipped(token) : stream_->Push(token), output);
  const bool in_reasoning = parser_ && parser_->in_reasoning();
  if (was_reasoning || in_reasoning) ++reasoning_tokens_;
  if (stopped_) return false;
  constraints_.Accept(token, in_reasoning, stream_ && stream_->in_character());
  if (parser_) HoldBegunCalls();
  return true;
}

// The token that makes a call certain may already go on in a way that the grammar would not allow.
void Composer::HoldBegunCalls() {
  std::optional<std::string> begun = parser_->TakeBegunCalls();
  if (begun) constraints_.DropMinTokens();
  if (binds_from_start_) return;
  if (begun || !parser_->in_calls()) constraints_.Follow(nullptr);
  if (begun) *begun += stream_->held();
  if (begun && rules_ != nullptr && rules_->language->MayStartWith(*begun)) {
    // The grammar takes white space wherever the stream may yet drop a first token's.
    constraints_.Follow(guides_->Start(*rules_, /*drops_space=*/false, *std::move(begun)));
  }
  if (constraints_.follows_grammar()) held_calls_ = parser_->calls();
  has_loose_call_ = has_loose_call_ || parser_->calls() > held_calls_;
}

void Composer::Finish(Output& output) {
  // After an error, what is held back may yet be half a character, or the start of a stop string.
  if (stream_) Append(output.status.ok() ? stream_->Flush() : stream_->Abandon(), output);
  if (parser_ && output.status.ok() && content_stops_->stop_string().empty()) {
    const auto takes = [this](std::string_view calls) {
      const bool matches = rules_ != nullptr && rules_->language->Matches(calls);
      has_loose_call_ = has_loose_call_ || (!matches && !has_strict_tool_);
      return matches || !has_strict_tool_;
    };
    std::string content;
    parser_->Finish(model_ended_, takes, {output.reasoning, content, output.tool_calls});
    AppendContent(content, output);
    const size_t before = output.text.size();
    content_stops_->Flush(output.text);
    unsettled_bytes_ += output.text.size() - before;
  }
  SettleTokenTexts(output);
  const bool has_calls = parser_ && parser_->calls() > 0 && parser_->calls_are_whole();
  output.finish_reason = !stopped_   ? FinishReason::kLength
                         : has_calls ? FinishReason::kToolCalls
                                     : FinishReason::kStop;
  output.usage.reasoning_tokens = reasoning_tokens_;
  if (rules_ != nullptr) output.warnings = rules_->warnings;
  std::ranges::move(warnings_, std::back_inserter(output.warnings));
  if (has_loose_call_) output.warnings.emplace_back("a tool call could not be held to its schema");
}

void Composer::Append(text::TextStream::Chunk chunk, Output& output) {
  if (parser_) {
    std::string content;
    parser_->Push(chunk.text, {output.reasoning, content, output.tool_calls});
    AppendContent(content, output);
  } else {
    output.text += chunk.text;
  }
  if (!chunk.stop_string.empty()) output.stop_string = std::move(chunk.stop_string);
  stopped_ = stopped_ || chunk.stopped || (parser_ && parser_->over());
  std::ranges::move(chunk.token_texts, std::back_inserter(unsettled_texts_));
  if (!parser_ || !(parser_->undecided() || content_stops_->holds_text())) SettleTokenTexts(output);
}

void Composer::AppendContent(std::string_view content, Output& output) {
  const size_t before = output.text.size();
  content_stops_->Push(content, constraints_.may_stop(), output.text);
  unsettled_bytes_ += output.text.size() - before;
  if (content_stops_->stop_string().empty()) return;
  output.stop_string = content_stops_->stop_string();
  stopped_ = true;
}

void Composer::SettleTokenTexts(Output& output) {
  for (text::TokenText& share : unsettled_texts_) {
    if (parser_) {
      parser_->KeepContent(share);
      // A stop string may have cut the content short.
      share.bytes.resize(std::min(share.bytes.size(), unsettled_bytes_));
      unsettled_bytes_ -= share.bytes.size();
    }
    output.token_texts.push_back(std::move(share));
  }
  unsettled_texts_.clear();
}

}  // namespace bitsift::engine
