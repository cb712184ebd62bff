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
  LogLevel level = LogLevel::kInfo;  // the least that is written
  int descriptor = 2;
};

// A server's log. A thread of its own writes it, and lines are dropped while its reader is far
// behind, so a full pipe stops neither a request nor the exit. Thread-safe.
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

  // Writes `text` as it is for people, or the event as JSON. It is for what the server says as it
  // starts and stops, so every level has it.
  void Announce(LogLevel level, const char* event, const Fields& fields, const std::string& text);

  // Says something about a model or a port: as `row` until EndStart, and then as any other event.
  void Remark(LogLevel level, const char* topic, const std::string& message,
              const std::string& row);
  void EndStart() { started_ = true; }

  // Waits until all is written, or for a second.
  void Flush();

  int64_t dropped_lines() const;

 private:
  class Writer;

  const LogOptions options_;
  std::atomic<bool> started_ = false;
  std::shared_ptr<Writer> writer_;
};

}  // namespace bitsift
