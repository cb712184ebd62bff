#include "server/cli/progress_display.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

namespace bitsift::cli {
namespace {

constexpr absl::Duration kBarInterval = absl::Milliseconds(100);
constexpr absl::Duration kFirstLineDelay = absl::Seconds(2);
constexpr absl::Duration kLineInterval = absl::Seconds(10);

// With the figures, these keep a bar within 80 columns: one that wraps cannot be redrawn.
constexpr int kTaskColumns = 40;
constexpr int kBarColumns = 16;

std::string Bar(int64_t done, int64_t total) {
  if (total <= 0) return "";
  const int64_t filled = std::clamp<int64_t>(done * kBarColumns / total, 0, kBarColumns);
  return absl::StrFormat("[%-*s] ", kBarColumns, std::string(filled, '='));
}

// `rate` is in units a second.
std::string Figures(int64_t done, int64_t total, double rate) {
  if (total <= 0) return absl::StrFormat("%d so far", done);
  std::string figures = absl::StrFormat("%d%%", done * 100 / total);
  if (rate > 0) {
    const absl::Duration left = absl::Ceil(absl::Seconds((total - done) / rate), absl::Seconds(1));
    absl::StrAppendFormat(&figures, ", %s left", absl::FormatDuration(left));
  }
  return figures;
}

}  // namespace

ProgressDisplay::ProgressDisplay() : ProgressDisplay(stderr, isatty(STDERR_FILENO) != 0) {}

ProgressDisplay::~ProgressDisplay() {
  const absl::MutexLock lock(&mutex_);
  EraseBar();
}

Progress ProgressDisplay::AsProgress() {
  return [this](std::string_view task, int64_t done, int64_t total) {
    Update(task, done, total, absl::Now());
  };
}

void ProgressDisplay::Update(std::string_view task, int64_t done, int64_t total, absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  if (total > 0 && done >= total) {
    EraseBar();
    task_.clear();
    return;
  }
  if (task != task_) {
    task_ = task;
    started_ = now;
    done_at_start_ = done;
    next_show_ = now + (terminal_ ? kBarInterval : kFirstLineDelay);
  }
  if (now < next_show_) return;

  const double rate = (done - done_at_start_) / absl::ToDoubleSeconds(now - started_);
  const std::string figures = Figures(done, total, rate);
  if (terminal_) {
    absl::FPrintF(out_, "\r%.*s %s%s\x1b[K", kTaskColumns, task, Bar(done, total), figures);
    bar_shown_ = true;
  } else {
    absl::FPrintF(out_, "%s: %s\n", task, figures);
  }
  next_show_ = now + (terminal_ ? kBarInterval : kLineInterval);
}

void ProgressDisplay::EraseBar() {
  if (bar_shown_) absl::FPrintF(out_, "\r\x1b[K");
  bar_shown_ = false;
}

}  // namespace bitsift::cli
