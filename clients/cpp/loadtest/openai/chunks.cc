#include "clients/cpp/loadtest/openai/chunks.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <span>
#include <utility>

#include "base/status.h"
#include "base/utf8.h"

namespace bitsift {
namespace {

// These bound the memory of a reply that never ends, and keep products of counts within 64 bits.
constexpr int64_t kMaxOutputBytes = int64_t{64} << 20;
constexpr int64_t kMaxPieces = int64_t{1} << 22;
constexpr int64_t kMaxUsage = INT32_MAX;

// Servers differ in what they leave out, so these three take a member of another type for none.
const Json& MemberOf(const Json& object, std::string_view name) {
  static const Json none;
  const Json* const member = FindMember(object, name);
  return member != nullptr ? *member : none;
}

std::string_view StringOf(const Json& object, std::string_view name) {
  const Json& member = MemberOf(object, name);
  return member.is_string() ? member.get_ref<const std::string&>() : std::string_view();
}

std::span<const Json> ListOf(const Json& object, std::string_view name) {
  const Json& member = MemberOf(object, name);
  return member.is_array() ? member.get_ref<const Json::array_t&>() : std::span<const Json>();
}

absl::StatusOr<int64_t> CountOf(const Json& object, std::string_view name) {
  const Json& member = MemberOf(object, name);
  if (member.is_null()) return 0;
  const double count = member.is_number() ? member.get<double>() : -1;
  if (count >= 0 && count <= kMaxUsage) return static_cast<int64_t>(count);
  return absl::DataLossError(absl::StrFormat("the usage's %s is no count of tokens", name));
}

std::string Excerpt(std::string_view text) {
  constexpr size_t kMaxBytes = 300;
  return Printable(WholeCharacters(text.substr(0, kMaxBytes)));
}

}  // namespace

absl::Status ChunkReader::Feed(std::string_view bytes, double time) {
  return parser_.Feed(bytes, [&](const ServerEvent& event) { return ReadEvent(event, time); });
}

absl::Status ChunkReader::ReadEvent(const ServerEvent& event, double time) {
  const auto as_error = [&event] {
    return absl::DataLossError("the stream ended in an error: " + ErrorMessageIn(event.data));
  };
  if (event.type == "error") return as_error();
  if (event.data.empty() || !(event.type.empty() || event.type == "message")) {
    return absl::OkStatus();  // a heartbeat
  }
  if (event.data.starts_with("[DONE]")) {
    reply_.finished |= has_choices_;
    return absl::OkStatus();
  }
  const absl::StatusOr<Json> chunk = ParseJsonObject(event.data);
  if (!chunk.ok()) return absl::DataLossError("an event is no JSON object: " + Excerpt(event.data));
  if (FindMember(*chunk, "error") != nullptr || StringOf(*chunk, "object") == "error") {
    return as_error();
  }
  for (const Json& choice : ListOf(*chunk, "choices")) {
    // A server that gives up a request so still ends its stream in the usual way.
    const std::string_view reason = StringOf(choice, "finish_reason");
    if (reason == "error" || reason == "abort") {
      return absl::DataLossError(absl::StrFormat("the finish reason is \"%s\"", reason));
    }
    reply_.finished |= !reason.empty();
    ReadChoice(choice, time);
  }
  if (output_bytes_ > kMaxOutputBytes || std::ssize(reply_.pieces) > kMaxPieces) {
    return absl::DataLossError("the reply is longer than any model's context");
  }
  return ReadUsage(MemberOf(*chunk, "usage"), time);
}

void ChunkReader::ReadChoice(const Json& choice, double time) {
  has_choices_ = true;
  const Json& delta = MemberOf(choice, "delta");
  const size_t earlier_text = reply_.text.size();
  const std::string_view content = StringOf(delta, "content");
  reply_.text += content.empty() ? StringOf(choice, "text") : content;
  // Some servers give the reasoning under both names.
  int64_t reasoning = std::max(std::ssize(StringOf(delta, "reasoning_content")),
                               std::ssize(StringOf(delta, "reasoning")));
  // Mistral's content is a list of parts.
  for (const Json& part : ListOf(delta, "content")) {
    reply_.text += StringOf(part, "text");
    for (const Json& thought : ListOf(part, "thinking")) {
      reasoning += std::ssize(StringOf(thought, "text"));
    }
  }
  shows_reasoning_ |= reasoning > 0;
  int64_t bytes = reasoning + static_cast<int64_t>(reply_.text.size() - earlier_text);
  for (const Json& call : ListOf(delta, "tool_calls")) {
    const Json& function = MemberOf(call, "function");
    bytes += std::ssize(StringOf(function, "name")) + std::ssize(StringOf(function, "arguments"));
  }
  // A chunk with only the role often comes before the prompt has been read.
  if (bytes == 0) return;
  output_bytes_ += bytes;
  reply_.pieces.push_back({time, 1});
  uncounted_bytes_.push_back(bytes);
}

absl::Status ChunkReader::ReadUsage(const Json& usage, double time) {
  ASSIGN_OR_RETURN(const int64_t prompt, CountOf(usage, "prompt_tokens"));
  ASSIGN_OR_RETURN(const int64_t total, CountOf(usage, "completion_tokens"));
  ASSIGN_OR_RETURN(const int64_t accepted, CountOf(usage, "accepted_draft_tokens"));
  ASSIGN_OR_RETURN(const int64_t cached,
                   CountOf(MemberOf(usage, "prompt_tokens_details"), "cached_tokens"));
  ASSIGN_OR_RETURN(const int64_t reasoning,
                   CountOf(MemberOf(usage, "completion_tokens_details"), "reasoning_tokens"));
  reply_.prompt_tokens = std::max(reply_.prompt_tokens, prompt);
  reply_.cached_tokens = std::max(reply_.cached_tokens, cached);
  reply_.accepted_draft_tokens = std::max(reply_.accepted_draft_tokens, accepted);

  const int64_t tokens = total - counted_tokens_;
  if (tokens <= 0) {
    // Text that was held back, as the possible start of a stop string, brings no new token.
    if (tokens == 0 && total > 0) ShareTokens(0);
    return absl::OkStatus();
  }
  if (uncounted_bytes_.empty()) {
    reply_.pieces.push_back({time, tokens});  // with no text, such as the end-of-text token
  } else {
    // Reasoning that was not streamed came before the first piece, and not between the pieces.
    const bool hid_reasoning = !shows_reasoning_ && counted_tokens_ == 0 && reasoning < tokens;
    const int64_t hidden = hid_reasoning ? reasoning : 0;
    ShareTokens(tokens - hidden);
    reply_.pieces.front().tokens += hidden;
  }
  counted_tokens_ = total;
  return absl::OkStatus();
}

// Each piece gets one token, and the rest go by length. Too few tokens for that are spread evenly.
void ChunkReader::ShareTokens(int64_t tokens) {
  const int64_t count = std::ssize(uncounted_bytes_);
  const std::span pieces = std::span(reply_.pieces).last(count);
  const int64_t spare = std::max<int64_t>(tokens - count, 0);
  const int64_t all_bytes = std::reduce(uncounted_bytes_.begin(), uncounted_bytes_.end());
  int64_t bytes = 0;
  int64_t given = 0;
  for (int64_t i = 0; i < count; ++i) {
    bytes += uncounted_bytes_[i];
    const int64_t due = tokens < count ? ((i + 1) * tokens + count - 1) / count
                                       : i + 1 + (spare * bytes + all_bytes / 2) / all_bytes;
    pieces[i].tokens = due - std::exchange(given, due);
  }
  uncounted_bytes_.clear();
}

TimedReply ChunkReader::Finish() && {
  reply_.guessed_tokens = !uncounted_bytes_.empty();
  return std::move(reply_);
}

std::string ErrorMessageIn(std::string_view body) {
  const absl::StatusOr<Json> json = ParseJsonObject(body);
  if (!json.ok()) return Excerpt(body);
  for (const std::string_view message :
       {StringOf(MemberOf(*json, "error"), "message"), StringOf(*json, "message"),
        StringOf(*json, "error"), StringOf(*json, "detail")}) {
    if (!message.empty()) return Excerpt(message);
  }
  return Excerpt(body);
}

}  // namespace bitsift
