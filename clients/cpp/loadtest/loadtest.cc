#include "clients/cpp/loadtest/loadtest.h"

#include <cerrno>
#include <fstream>
#include <utility>

#include "base/status.h"
#include "base/system/signal_watcher.h"
#include "base/utf8.h"
#include "clients/cpp/loadtest/driver.h"
#include "clients/cpp/loadtest/page.h"
#include "clients/cpp/loadtest/plan.h"
#include "clients/cpp/loadtest/report.h"

namespace bitsift {
namespace {

void ShowProgress(const LoadResults& results, double seconds) {
  absl::FPrintF(stderr, "%.0f s: %d completed, %d rejected, %d failed, %d open\n", seconds,
                results.completed, results.rejected, results.failed, results.Open());
}

void HideProgress(const LoadResults& /*results*/, double /*seconds*/) {}

void WarmUp(const LoadTestFlags& flags, const LoadPlan& plan, LoadDriver& driver) {
  if (flags.warmup == 0) return;
  const OfferedLoad load = {
      .concurrency = plan.load.concurrency > 0 ? flags.concurrency : flags.connections,
      .requests = flags.warmup,
      .timeout = flags.timeout};
  const LoadResults results = driver.Run(load, plan.warmup, ShowProgress);
  if (results.failed > 0) absl::FPrintF(stderr, "In the warm-up:\n%s", DescribeFailures(results));
}

// Says what would make the figures mean less than they seem to.
void Warn(const LoadResults& results) {
  constexpr double kNoticeableMs = 5;
  const double lag = results.send_lag.Percentile(99);
  if (lag > kNoticeableMs && lag > 0.1 * results.ttft.Percentile(99)) {
    absl::FPrintF(stderr,
                  "note: the generator sent late, by %s ms at p99; the times include that\n",
                  DescribeNumber(lag));
  }
  if (results.short_replies > 0) {
    absl::FPrintF(stderr, "note: %d replies were shorter than was asked for\n",
                  results.short_replies);
  }
  if (results.without_usage > 0) {
    absl::FPrintF(stderr,
                  "note: %d replies had no usage, so each of their chunks counts as a token\n",
                  results.without_usage);
  }
  if (results.resent > 0) {
    absl::FPrintF(stderr,
                  "note: %d requests were sent again, as a kept-alive connection closed with no "
                  "answer\n",
                  results.resent);
  }
  if (results.cached_tokens > 0) {
    absl::FPrintF(stderr, "note: %d of %d prompt tokens came from the prefix cache\n",
                  results.cached_tokens, results.prompt_tokens);
  }
  if (results.accepted_draft_tokens > 0) {
    absl::FPrintF(stderr,
                  "note: %d new tokens were accepted drafts; speculation gains most on replies "
                  "that repeat themselves\n",
                  results.accepted_draft_tokens);
  }
}

absl::Status CheckNoneFailed(int64_t failed, int64_t sent) {
  if (failed == 0) return absl::OkStatus();
  return absl::AbortedError(absl::StrFormat("%d of %d requests failed", failed, sent));
}

// Some rejections are a measurement, but a server that rejects everything has not been measured.
absl::Status CheckNotAllRejected(const LoadResults& results) {
  if (results.rejected == 0 || results.rejected < results.sent) return absl::OkStatus();
  return absl::AbortedError("every request was rejected, the first with: " +
                            Printable(results.first_rejection));
}

absl::Status RunOnce(const LoadTestFlags& flags, const LoadPlan& plan, LoadDriver& driver) {
  const LoadResults results = driver.Run(plan.load, plan.workload, ShowProgress);
  absl::PrintF("%s", flags.json ? RunAsJson(plan.subject, plan.load, results)
                                : RunAsText(plan.subject, results));
  std::fflush(stdout);
  Warn(results);
  RETURN_IF_ERROR(CheckNotAllRejected(results));
  return CheckNoneFailed(results.failed, results.sent);
}

// A rate at which requests seldom overlap, so that the curve starts from an idle server.
absl::StatusOr<double> FindLightRate(const LoadPlan& plan, LoadDriver& driver) {
  const OfferedLoad alone = {.concurrency = 1, .requests = 1, .timeout = plan.load.timeout};
  const LoadResults results = driver.Run(alone, plan.workload, HideProgress);
  for (const auto& [kind, alike] : results.failures) {
    return absl::AbortedError("the first request failed: " + Printable(alike.first_message));
  }
  return results.completed > 0 ? 0.5 / results.seconds : 1;
}

absl::Status WritePage(const std::string& path, const std::string& page, std::ios::openmode mode) {
  std::ofstream file(path, mode);
  file << page;
  file.close();
  return file ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot write " + path);
}

absl::Status RunSweep(const LoadTestFlags& flags, const LoadPlan& plan, LoadDriver& driver) {
  // Better known before the sweep than after it.
  if (flags.html) RETURN_IF_ERROR(WritePage(*flags.html, "", std::ios::app));
  OfferedLoad load = plan.load;
  SearchLimits limits = {
      .first_rate = flags.rate, .least_rate = 1 / load.duration, .steps = flags.steps};
  if (flags.rate == 0) {
    ASSIGN_OR_RETURN(limits.first_rate, FindLightRate(plan, driver));
  }

  std::FILE* const table = flags.json ? stderr : stdout;
  absl::FPrintF(table, "%s", StepHeading(flags.target));
  Sweep sweep = {.subject = plan.subject, .target = flags.target, .step_seconds = load.duration};
  int64_t sent = 0;
  int64_t failed = 0;
  while (const std::optional<double> rate = NextRate(sweep.steps, limits)) {
    load.rate = *rate;
    SweepStep step = {.rate = *rate, .results = driver.Run(load, plan.workload, HideProgress)};
    sent += step.results.sent;
    failed += step.results.failed;
    // A part of a step would look better than the whole.
    sweep.interrupted = step.results.interrupted;
    if (sweep.interrupted) break;
    step.miss = FindMiss(step.results, flags.target);
    absl::FPrintF(table, "%s", StepAsText(step, flags.target));
    std::fflush(table);
    sweep.steps.push_back(std::move(step));
  }

  absl::FPrintF(table, "%s\n", Conclude(sweep));
  if (flags.json) absl::PrintF("%s", SweepAsJson(sweep));
  std::fflush(stdout);
  const SweepStep* const best = BestStep(sweep.steps);
  if (best != nullptr) Warn(best->results);
  if (flags.html) RETURN_IF_ERROR(WritePage(*flags.html, SweepAsPage(sweep), std::ios::trunc));
  RETURN_IF_ERROR(CheckNoneFailed(failed, sent));
  if (best != nullptr || sweep.interrupted) return absl::OkStatus();
  if (!sweep.steps.empty()) RETURN_IF_ERROR(CheckNotAllRejected(sweep.steps.back().results));
  return absl::NotFoundError("no rate met the target of " + DescribeTarget(flags.target));
}

}  // namespace

absl::Status RunLoadTest(const LoadTestFlags& flags) {
  ASSIGN_OR_RETURN(const LoadPlan plan, PlanLoadTest(flags));
  LoadDriver driver(*plan.transport);
  const SignalWatcher watcher({SIGINT, SIGTERM}, [&driver] { driver.Interrupt(); });

  const TestSubject& subject = plan.subject;
  const std::string heading = absl::StrFormat(
      "%s (%s): %s, %s, seed %d", subject.model, DescribeServer(subject), subject.workload,
      flags.sweep ? "a sweep to " + DescribeTarget(flags.target) : DescribeLoad(subject, plan.load),
      subject.seed);
  absl::FPrintF(stderr, "%s\n", Printable(heading));
  WarmUp(flags, plan, driver);
  return flags.sweep ? RunSweep(flags, plan, driver) : RunOnce(flags, plan, driver);
}

}  // namespace bitsift
