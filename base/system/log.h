#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace bitsift {

enum class LogLevel { kInfo, kWarning, kError };

struct LogOptions {
  bool json = false;
  LogLevel level = LogLevel::kInfo;  // events of a lower level are dropped
  int descriptor = 2;
};

// A server's log. A background thread writes it, and lines are dropped while the backlog is over
// kMaxBacklogBytes, so a full pipe blocks neither a request nor the exit. Thread-safe.
class Log {
 public:
  static constexpr size_t kMaxBacklogBytes = size_t{1} << 20;

  using Value = std::variant<std::string, int64_t, double>;
  using Fields = std::vector<std::pair<const char*, Value>>;

  explicit Log(const LogOptions& options = {});
  // Flushes.
  ~Log();

  bool json() const { return options_.json; }

  // Writes one line, with the time. Values may be users' text.
  void Event(LogLevel level, const char* event, const Fields& fields);

  // For start-up and shutdown messages, which are written at every log level: `text` verbatim in a
  // text log, and the event in a JSON log.
  void Announce(LogLevel level, const char* event, const Fields& fields, const std::string& text);

  // A note on a model or a port. Until EndStart a text log gets `row`, a line of the start-up
  // report; afterwards the note is an ordinary "remark" event.
  void Remark(LogLevel level, const char* topic, const std::string& message,
              const std::string& row);
  void EndStart() { started_ = true; }

  // Waits until the backlog is written, for a second at most.
  void Flush();

  int64_t dropped_lines() const;

 private:
  class Writer;

  const LogOptions options_;
  std::atomic<bool> started_ = false;
  std::shared_ptr<Writer> writer_;
};

}  // namespace bitsift
