#include "clients/cpp/loadtest/loadtest.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <random>
#include <utility>

#include "base/status.h"
#include "base/system/signal_watcher.h"
#include "base/utf8.h"
#include "clients/cpp/connect.h"
#include "clients/cpp/loadtest/driver.h"
#include "clients/cpp/loadtest/page.h"
#include "clients/cpp/loadtest/report.h"
#include "clients/cpp/loadtest/workload.h"
#include "clients/cpp/replies.h"

namespace bitsift {
namespace {

static_assert(LoadTestFlags::kMaxConcurrency <= LoadDriver::kMaxOpen);

// All that the flags and the server's model decide.
struct Plan {
  TestSubject subject;
  OfferedLoad load;
  Workload workload;
  Workload warmup;
};

absl::StatusOr<std::vector<records::Record>> ReadPrompts(const std::optional<std::string>& path) {
  if (!path) return std::vector<records::Record>();
  ASSIGN_OR_RETURN(records::RecordFile file,
                   records::ReadRecords(*path, records::RecordUse::kPrompts));
  for (const std::string& note : file.notes) absl::FPrintF(stderr, "note: %s\n", note);
  return std::move(file.records);
}

absl::Status CheckModelTakes(const std::vector<records::Record>& prompts, const v1::Model& model) {
  const auto chat =
      std::ranges::find_if(prompts, [](const records::Record& one) { return one.text.empty(); });
  if (chat == prompts.end() || model.has_chat_template()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("%s is a chat, but the model has no usable chat template: give texts instead",
                      chat->place.ToString()));
}

absl::StatusOr<Plan> MakePlan(const LoadTestFlags& flags) {
  ASSIGN_OR_RETURN(std::vector<records::Record> prompts, ReadPrompts(flags.prompts));
  ASSIGN_OR_RETURN(const Client client, Connect(flags.reply.server, flags.reply.access));
  ASSIGN_OR_RETURN(const v1::Model model, FindModel(client, flags.reply));
  const int context = model.context_length();
  const int vocabulary = std::max(1, model.vocabulary_size());
  ASSIGN_OR_RETURN(v1::GenerateRequest settings, MakeRequest(flags.reply));
  settings.set_model(model.name());
  settings.set_max_tokens(flags.new_tokens);

  // With a fixed default, a second run would find the first one's prompts in the prefix cache.
  const uint64_t seed = flags.seed.value_or(std::random_device()());
  std::mt19937_64 seeds(seed);
  Plan plan;
  plan.subject = {flags.reply.server, model.name(), model.format(), model.device(), "", seed};
  plan.load = {.concurrency = flags.rate > 0 || flags.sweep ? 0 : flags.concurrency,
               .rate = flags.rate,
               .requests = flags.requests,
               .duration = flags.duration,
               .timeout = flags.timeout,
               .seed = seeds()};
  if (flags.requests == 0 && flags.duration == 0) {
    if (flags.prompts && !flags.sweep) {
      plan.load.requests = std::ssize(prompts);
    } else {
      plan.load.duration = LoadTestFlags::kUsualSeconds;
    }
  }

  // Random prompts, as the file's would then be cached. Short replies, as each step is like the
  // last.
  constexpr int kWarmupTokens = 16;
  v1::GenerateRequest brief = settings;
  brief.set_max_tokens(std::min(flags.new_tokens, kWarmupTokens));
  plan.warmup =
      RandomWorkload(brief, std::min(flags.prompt_tokens, context - 1), vocabulary, seeds());

  if (flags.prompts) {
    RETURN_IF_ERROR(WithContext(CheckModelTakes(prompts, model), *flags.prompts));
    plan.subject.workload = absl::StrFormat("%d prompts from %s", prompts.size(), *flags.prompts);
    plan.workload =
        FileWorkload(settings, std::move(prompts), model.has_chat_template() && !flags.raw);
    return plan;
  }
  if (flags.prompt_tokens + flags.new_tokens > context) {
    return Invalid("--prompt-tokens %d and --new-tokens %d do not fit the model's context of %d",
                   flags.prompt_tokens, flags.new_tokens, context);
  }
  plan.subject.workload =
      absl::StrFormat("%d random prompt tokens and %d new", flags.prompt_tokens, flags.new_tokens);
  plan.workload = RandomWorkload(settings, flags.prompt_tokens, vocabulary, seeds());
  return plan;
}

void ShowProgress(const LoadResults& results, double seconds) {
  absl::FPrintF(stderr, "%.0f s: %d completed, %d rejected, %d failed, %d open\n", seconds,
                results.completed, results.rejected, results.failed, results.Open());
}

void HideProgress(const LoadResults& /*results*/, double /*seconds*/) {}

void WarmUp(const LoadTestFlags& flags, const Plan& plan, LoadDriver& driver) {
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

absl::Status RunOnce(const LoadTestFlags& flags, const Plan& plan, LoadDriver& driver) {
  const LoadResults results = driver.Run(plan.load, plan.workload, ShowProgress);
  absl::PrintF("%s", flags.json ? RunAsJson(plan.subject, plan.load, results) : RunAsText(results));
  std::fflush(stdout);
  Warn(results);
  return CheckNoneFailed(results.failed, results.sent);
}

// A rate at which requests seldom overlap, so that the curve starts from an idle server.
absl::StatusOr<double> FindLightRate(const Plan& plan, LoadDriver& driver) {
  const OfferedLoad alone = {.concurrency = 1, .requests = 1, .timeout = plan.load.timeout};
  const LoadResults results = driver.Run(alone, plan.workload, HideProgress);
  for (const auto& [code, alike] : results.failures) {
    return absl::Status(code, "the first request failed: " + Printable(alike.first_message));
  }
  return results.completed > 0 ? 0.5 / results.seconds : 1;
}

absl::Status WritePage(const std::string& path, const std::string& page, std::ios::openmode mode) {
  std::ofstream file(path, mode);
  file << page;
  file.close();
  return file ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot write " + path);
}

absl::Status RunSweep(const LoadTestFlags& flags, const Plan& plan, LoadDriver& driver) {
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
  return absl::NotFoundError("no rate met the target of " + DescribeTarget(flags.target));
}

}  // namespace

absl::Status RunLoadTest(const LoadTestFlags& flags) {
  ASSIGN_OR_RETURN(const Plan plan, MakePlan(flags));
  ASSIGN_OR_RETURN(const ClientOptions options, ReadAccess(flags.reply.access));
  const int concurrency = plan.load.concurrency;
  LoadDriver driver(flags.reply.server, options,
                    concurrency > 0 ? std::min(flags.connections, concurrency) : flags.connections);
  const SignalWatcher watcher({SIGINT, SIGTERM}, [&driver] { driver.Interrupt(); });

  const TestSubject& subject = plan.subject;
  const std::string heading = absl::StrFormat(
      "%s (%s on %s): %s, %s, seed %d", subject.model, subject.format, subject.device,
      subject.workload,
      flags.sweep ? "a sweep to " + DescribeTarget(flags.target) : DescribeLoad(plan.load),
      subject.seed);
  absl::FPrintF(stderr, "%s\n", Printable(heading));
  WarmUp(flags, plan, driver);
  return flags.sweep ? RunSweep(flags, plan, driver) : RunOnce(flags, plan, driver);
}

}  // namespace bitsift
