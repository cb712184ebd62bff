#include "server/serving/calls/call_log.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/refusal.h"

namespace bitsift::serving {
namespace {

// To one decimal.
double Milliseconds(absl::Duration duration) {
  return std::round(10 * absl::ToDoubleMilliseconds(duration)) / 10;
}

LogLevel LevelOf(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kOk:
    case absl::StatusCode::kCancelled: return LogLevel::kInfo;
    case absl::StatusCode::kInternal: return LogLevel::kError;
    default: return LogLevel::kWarning;
  }
}

// Whether a client's word is too short and too plain to be its text, or to mislead a log's reader.
bool IsPlainName(std::string_view name, std::string_view punctuation) {
  constexpr size_t kMaxBytes = 128;
  const auto is_plain = [punctuation](char c) {
    return absl::ascii_isalnum(c) || punctuation.find(c) != std::string_view::npos;
  };
  return !name.empty() && name.size() <= kMaxBytes && std::ranges::all_of(name, is_plain);
}

}  // namespace

std::optional<TraceParent> ParseTraceParent(std::string_view header) {
  // A later version may add fields.
  const std::vector<std::string> fields =
      absl::StrSplit(std::string(header), absl::MaxSplits('-', 4));
  const auto is_hex = [&fields](size_t index, size_t digits) {
    return index < fields.size() && fields[index].size() == digits &&
           fields[index].find_first_not_of("0123456789abcdef") == std::string::npos;
  };
  const auto is_id = [&](size_t index, size_t digits) {
    return is_hex(index, digits) && fields[index] != std::string(digits, '0');
  };
  if (!is_hex(0, 2) || !is_id(1, 32) || !is_id(2, 16) || !is_hex(3, 2)) return std::nullopt;
  if (fields[0] == "ff" || (fields[0] == "00" && fields.size() > 4)) return std::nullopt;
  return TraceParent{fields[1], fields[2]};
}

std::string ChooseCallId(std::string_view offered) {
  if (IsPlainName(offered, "-_.:/")) return std::string(offered);
  thread_local std::mt19937_64 random = [] {
    std::random_device entropy;
    return std::mt19937_64(uint64_t{entropy()} << 32 | entropy());
  }();
  return absl::StrFormat("%016x", random());
}

void CallLog::Add(const CallRecord& call, const absl::Status& ending) {
  Log::Fields fields = {{"id", call.id},
                        {"method", call.method},
                        {"model", call.model},
                        {"code", absl::StatusCodeToString(ending.code())}};
  const Refusal refusal = RefusalOf(ending);
  if (!refusal.reason.empty()) fields.emplace_back("reason", refusal.reason);
  if (!refusal.field.empty()) fields.emplace_back("field", refusal.field);
  if (call.usage) {
    fields.insert(fields.end(), {{"prompt_tokens", call.usage->prompt_tokens},
                                 {"cached_tokens", call.usage->cached_tokens},
                                 {"completion_tokens", call.usage->completion_tokens}});
  }
  if (call.first_token)
    fields.emplace_back("ttft_ms", Milliseconds(*call.first_token - call.start));
  fields.emplace_back("total_ms", Milliseconds(absl::Now() - call.start));
  fields.emplace_back("peer", call.peer);
  if (call.caller) {
    const KeyHolder& key = call.caller->key();
    if (key.number > 0) fields.emplace_back("key", key.number);
    if (!key.name.empty()) fields.emplace_back("key_name", key.name);
  }
  if (call.trace) {
    fields.insert(fields.end(),
                  {{"trace_id", call.trace->trace_id}, {"parent_id", call.trace->parent_id}});
  }
  log_.Event(LevelOf(ending.code()), "request", fields);

  const absl::MutexLock lock(&mutex_);
  ++counts_[{call.model, call.method, ending.code()}];
}

void CallLog::AddUnknownField(std::string_view name) {
  constexpr size_t kMaxNames = 256;
  const std::string shown(IsPlainName(name, "-_.[]") ? name : "(not a plain name)");
  const absl::MutexLock lock(&mutex_);
  if (unknown_fields_.size() == kMaxNames || !unknown_fields_.insert(shown).second) return;
  const char* message = unknown_fields_.size() < kMaxNames
                            ? "it has no effect"
                            : "it has no effect, and no more names will be logged";
  log_.Event(LogLevel::kWarning, "unknown_field", {{"name", shown}, {"message", message}});
}

std::map<CallLog::Kind, int64_t> CallLog::counts() const {
  const absl::MutexLock lock(&mutex_);
  return counts_;
}

}  // namespace bitsift::serving
