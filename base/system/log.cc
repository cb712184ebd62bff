#include "base/system/log.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace bitsift {
namespace {

const char* NameOf(LogLevel level) {
  return std::array{"info", "warning", "error"}[static_cast<int>(level)];
}

std::string Timestamp() {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone());
}

// Escapes all but ASCII, so that no character can end the line or control a terminal.
std::string ToJson(const Log::Value& value) {
  const auto json = std::visit([](const auto& held) { return nlohmann::json(held); }, value);
  return json.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

bool NeedsNoQuotes(const std::string& text) {
  const auto is_plain = [](char c) { return absl::ascii_isgraph(c) && c != '"' && c != '='; };
  return !text.empty() && std::ranges::all_of(text, is_plain);
}

std::string TextLine(LogLevel level, const char* event, const Log::Fields& fields) {
  std::string line = absl::StrCat(Timestamp(), " ", NameOf(level), " ", event);
  for (const auto& [name, value] : fields) {
    const auto* text = std::get_if<std::string>(&value);
    absl::StrAppend(&line, " ", name, "=",
                    text != nullptr && NeedsNoQuotes(*text) ? *text : ToJson(value));
  }
  return line + "\n";
}

std::string JsonLine(LogLevel level, const char* event, const Log::Fields& fields) {
  std::string line = absl::StrCat(R"({"time":")", Timestamp(), R"(","level":")", NameOf(level),
                                  R"(","event":")", event, "\"");
  for (const auto& [name, value] : fields)
    absl::StrAppend(&line, ",\"", name, "\":", ToJson(value));
  return line + "}\n";
}

// Bypasses stdio, whose lock a blocked write would hold against every other user of the stream.
// Returns what an error, such as a full disk, has left unwritten.
std::string_view WriteAll(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    if (const ssize_t written = write(descriptor, bytes.data(), bytes.size()); written >= 0) {
      bytes.remove_prefix(written);
    } else if (pollfd room = {.fd = descriptor, .events = POLLOUT}; errno == EAGAIN) {
      poll(&room, 1, -1);
    } else if (errno != EINTR) {
      break;
    }
  }
  return bytes;
}

}  // namespace

class Log::Writer {
 public:
  void Add(const std::string& line) {
    const absl::MutexLock lock(&mutex_);
    if (backlog_.size() < kMaxBacklogBytes) {
      backlog_ += line;
    } else {
      ++dropped_;
    }
  }

  void Run(int descriptor) {
    for (std::string lines = Next(); !lines.empty(); lines = Next())
      dropped_ += std::ranges::count(WriteAll(descriptor, lines), '\n');
  }

  void AwaitWritten() {
    const auto written = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return backlog_.empty() && !writing_;
    };
    const absl::MutexLock lock(&mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&written), absl::Seconds(1));
  }

  void Close() {
    const absl::MutexLock lock(&mutex_);
    closed_ = true;
  }

  int64_t dropped() const { return dropped_; }

 private:
  // Waits for a backlog, and takes it. Returns an empty string once the writer is closed.
  std::string Next() {
    const auto has_news = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return closed_ || !backlog_.empty();
    };
    const absl::MutexLock lock(&mutex_);
    writing_ = false;
    mutex_.Await(absl::Condition(&has_news));
    writing_ = !closed_;
    return closed_ ? std::string() : std::exchange(backlog_, {});
  }

  absl::Mutex mutex_;
  std::string backlog_ ABSL_GUARDED_BY(mutex_);
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<int64_t> dropped_ = 0;
};

Log::Log(const LogOptions& options) : options_(options), writer_(std::make_shared<Writer>()) {
  // The writer thread is never joined, as it may be blocked for good.
  std::thread(&Writer::Run, writer_, options.descriptor).detach();
}

Log::~Log() {
  Flush();
  writer_->Close();
}

void Log::Event(LogLevel level, const char* event, const Fields& fields) {
  if (level < options_.level) return;
  writer_->Add(json() ? JsonLine(level, event, fields) : TextLine(level, event, fields));
}

void Log::Announce(LogLevel level, const char* event, const Fields& fields,
                   const std::string& text) {
  writer_->Add(json() ? JsonLine(level, event, fields) : text);
}

void Log::Remark(LogLevel level, const char* topic, const std::string& message,
                 const std::string& row) {
  const Fields fields = {{"topic", topic}, {"message", message}};
  if (started_) return Event(level, "remark", fields);
  Announce(level, "remark", fields, row);
}

void Log::Flush() { writer_->AwaitWritten(); }

int64_t Log::dropped_lines() const { return writer_->dropped(); }

}  // namespace bitsift
