#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "base/system/log.h"
#include "server/engine/request/request.h"
#include "server/serving/calls/caller.h"

namespace bitsift::serving {

// The ids in a header of W3C Trace Context, in hexadecimal.
struct TraceParent {
  std::string trace_id;
  std::string parent_id;
};

// Nothing for a header that is not valid, which the standard says to ignore.
std::optional<TraceParent> ParseTraceParent(std::string_view header);

// What the log says of a call.
struct CallRecord {
  std::string id;
  const char* method = "";
  std::string peer;
  std::optional<TraceParent> trace;
  std::optional<Caller> caller;  // once it has been identified
  std::string model;             // empty unless there is such a model
  std::optional<engine::Usage> usage;
  absl::Time start = absl::Now();
  std::optional<absl::Time> first_token;
};

// The id that a client offers, if it is short and plain, or else a random one.
std::string ChooseCallId(std::string_view offered);

// Logs and counts the calls that have ended. Thread-safe.
class CallLog {
 public:
  using Kind = std::tuple<std::string, std::string, absl::StatusCode>;  // model, method and code

  explicit CallLog(Log& log) : log_(log) {}

  // Logs an error's reason, and never its message, which may quote the request's text.
  void Add(const CallRecord& call, const absl::Status& ending);

  // Logs the name of a request's field that we do not know, the first time that it comes.
  void AddUnknownField(std::string_view name);

  std::map<Kind, int64_t> counts() const;

 private:
  Log& log_;
  mutable absl::Mutex mutex_;
  std::map<Kind, int64_t> counts_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> unknown_fields_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace bitsift::serving
