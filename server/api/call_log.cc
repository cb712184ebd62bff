#include "server/api/call_log.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"

namespace bitsift {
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

}  // namespace

std::string ChooseCallId(std::string_view offered) {
  constexpr size_t kMaxBytes = 128;
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || std::string_view("-_.:/").find(c) != std::string_view::npos;
  };
  if (!offered.empty() && offered.size() <= kMaxBytes && std::ranges::all_of(offered, is_plain)) {
    return std::string(offered);
  }
  thread_local std::mt19937_64 random = [] {
    std::random_device entropy;
    return std::mt19937_64(uint64_t{entropy()} << 32 | entropy());
  }();
  return absl::StrFormat("%016x", random());
}

void CallLog::Add(const CallRecord& call) {
  Log::Fields fields = {{"id", call.id},
                        {"method", call.method},
                        {"model", call.model},
                        {"code", absl::StatusCodeToString(call.code)}};
  if (call.usage) {
    fields.insert(fields.end(), {{"prompt_tokens", call.usage->prompt_tokens},
                                 {"cached_tokens", call.usage->cached_tokens},
                                 {"completion_tokens", call.usage->completion_tokens}});
  }
  if (call.first_token)
    fields.emplace_back("ttft_ms", Milliseconds(*call.first_token - call.start));
  fields.emplace_back("total_ms", Milliseconds(absl::Now() - call.start));
  fields.emplace_back("peer", call.peer);
  if (call.key > 0) fields.emplace_back("key", call.key);
  log_.Event(LevelOf(call.code), "request", fields);

  const absl::MutexLock lock(&mutex_);
  ++counts_[{call.model, call.method, call.code}];
}

std::map<CallLog::Kind, int64_t> CallLog::counts() const {
  const absl::MutexLock lock(&mutex_);
  return counts_;
}

}  // namespace bitsift
