#include "server/text/reply/tool_call_parser.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/json.h"

namespace bitsift::text {
namespace {

// Mistral's templates accept only ids of nine letters and digits.
std::string NewCallId() {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz0123456789";
  thread_local std::random_device entropy;
  uint64_t number = std::uniform_int_distribution<uint64_t>()(entropy);
  std::string id;
  for (; id.size() < 9; number /= kLetters.size()) id += kLetters[number % kLetters.size()];
  return id;
}

}  // namespace

void ToolCallParser::Push(std::string_view piece, std::string& text,
                          std::vector<ToolCallPart>& calls) {
  for (const char byte : piece) {
    ++taken_;
    if (!over()) Take(byte);
  }
  text += std::exchange(text_, {});
  AppendParts(std::exchange(calls_, {}), calls);
}

void ToolCallParser::Flush(std::string& text, std::vector<ToolCallPart>& calls) {
  if (phase_ != Phase::kAfterCall) Release();
  held_.clear();
  Push("", text, calls);
}

void ToolCallParser::KeepText(TokenText& share) {
  std::string kept;
  for (const char byte : share.bytes) {
    while (!text_ranges_.empty() && text_ranges_.front().end <= kept_) text_ranges_.pop_front();
    if (!text_ranges_.empty() && text_ranges_.front().begin <= kept_) kept += byte;
    ++kept_;
  }
  share.in_call = kept.empty() && !share.bytes.empty();
  share.bytes = std::move(kept);
}

void ToolCallParser::Take(char byte) {
  switch (phase_) {
    case Phase::kText: return TakeText(byte);
    case Phase::kAfterTag:
    case Phase::kAfterCall: return TakeBetween(byte);
    default: return TakeInObject(byte);
  }
}

// White space is held too, since white space before a call belongs to the call's notation.
void ToolCallParser::TakeText(char byte) {
  const std::string_view tag = notation_->opening_tag;
  if (tag_bytes_ > 0 && byte != tag[tag_bytes_]) Release();
  if (byte == '{' && at_start_ && notation_->bare) {
    phase_ = Phase::kAfterTag;
    return Take(byte);
  }
  Hold(byte);
  if (byte == tag[tag_bytes_]) {
    if (++tag_bytes_ < tag.size()) return;
    tag_bytes_ = 0;
    phase_ = Phase::kAfterTag;
  } else if (!absl::ascii_isspace(byte)) {
    Release();
  }
}

// After an opening tag or a call: skips further tags, white space and list punctuation up to the
// next call's object. Any other byte returns to text.
void ToolCallParser::TakeBetween(char byte) {
  if (byte == '{' && tag_bytes_ == 0) {
    phase_ = Phase::kHeader;
    object_start_ = held_.size();
    tried_header_ = false;
    return Take(byte);
  }
  const std::string begun = held_.substr(held_.size() - tag_bytes_) + byte;
  const auto is_mark = [](char c) {
    return absl::ascii_isspace(c) || std::string_view("[],;").find(c) != std::string_view::npos;
  };
  if (notation_->opening_tag.starts_with(begun) || notation_->closing_tag.starts_with(begun)) {
    Hold(byte);
    tag_bytes_ =
        begun == notation_->opening_tag || begun == notation_->closing_tag ? 0 : begun.size();
  } else if (tag_bytes_ == 1 && is_mark(begun[0])) {
    tag_bytes_ = 0;  // The "[" starts Mistral's list of calls, and not its tag.
    Take(byte);
  } else if (tag_bytes_ == 0 && is_mark(byte)) {
    Hold(byte);
  } else {
    if (phase_ == Phase::kAfterCall) held_.erase(0, held_.size() - tag_bytes_);
    Release();
    Take(byte);
  }
}

void ToolCallParser::TakeInObject(char byte) {
  const int depth_before = depth_;
  TrackNesting(byte);
  if (phase_ == Phase::kArguments) {
    if (calls_.empty()) calls_.push_back({.index = count_ - 1});
    calls_.back().arguments += byte;
    if (depth_ == 1) phase_ = Phase::kTrailer;
  } else if (phase_ == Phase::kTrailer) {
    if (depth_ == 0) phase_ = Phase::kAfterCall;
  } else {
    Hold(byte);
    // At the first member that is an object, the header is closed with "}}" and parsed. If it names
    // a tool, the arguments are streamed. Otherwise the call is parsed once it is complete.
    const bool opens_member = depth_before == 1 && depth_ == 2 && byte == '{';
    if (opens_member && !std::exchange(tried_header_, true) &&
        TryAnnounce(held_.substr(object_start_) + "}}")) {
      calls_.back().arguments = "{";
      phase_ = Phase::kArguments;
    } else if (depth_ == 0 && TryAnnounce(held_.substr(object_start_))) {
      phase_ = Phase::kAfterCall;
    } else if (depth_ == 0) {
      Release();
    }
  }
}

void ToolCallParser::TrackNesting(char byte) {
  if (in_string_) {
    in_string_ = escaped_ || byte != '"';
    escaped_ = !escaped_ && byte == '\\';
  } else if (byte == '"') {
    in_string_ = true;
  } else if (byte == '{' || byte == '[') {
    ++depth_;
  } else if (byte == '}' || byte == ']') {
    --depth_;
  }
}

// Starts a call if `object` is one, of a tool on offer. Models mix up "arguments" and "parameters",
// so either key will do.
bool ToolCallParser::TryAnnounce(const std::string& object) {
  const absl::StatusOr<OrderedJson> call = ParseOrderedJsonObject(object);
  if (!call.ok()) return false;
  const auto name = call->find("name");
  if (name == call->end() || !name->is_string() ||
      std::ranges::count(names_, name->get<std::string>()) == 0) {
    return false;
  }
  const auto arguments = call->find(call->contains("arguments") ? "arguments" : "parameters");
  const bool has_arguments = arguments != call->end();
  if (has_arguments ? !arguments->is_object() : call->size() > 1) return false;
  calls_.push_back({.index = count_++,
                    .id = NewCallId(),
                    .name = name->get<std::string>(),
                    .arguments = has_arguments ? arguments->dump() : "{}"});
  held_.clear();
  at_start_ = false;
  return true;
}

void ToolCallParser::Hold(char byte) {
  held_ += byte;
  held_end_ = taken_;
}

void ToolCallParser::Release() {
  const size_t begin = held_end_ - held_.size();
  if (text_ranges_.empty() || text_ranges_.back().end != begin) text_ranges_.push_back({begin});
  text_ranges_.back().end = held_end_;
  text_ += std::exchange(held_, {});
  tag_bytes_ = 0;
  at_start_ = false;
  phase_ = Phase::kText;
}

}  // namespace bitsift::text
