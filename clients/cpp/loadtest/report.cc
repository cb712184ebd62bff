#include "clients/cpp/loadtest/report.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/utf8.h"

namespace bitsift {
namespace {

using Object = nlohmann::ordered_json;

double ToThousandths(double value) { return std::round(value * 1000) / 1000; }

double MaxOf(const LoadResults& results, const Histogram& times) {
  return &times == &results.itl ? results.longest_pause : times.Max();
}

std::string TimesAsText(const char* name, const Histogram& times, double max) {
  if (times.count() == 0) return "";
  std::string row = absl::StrFormat("%-12s", name);
  for (const double value :
       {times.Mean(), times.Percentile(50), times.Percentile(90), times.Percentile(99), max}) {
    absl::StrAppendFormat(&row, "%9s", DescribeNumber(value));
  }
  return row + "\n";
}

Object TimesAsJson(const Histogram& times, double max) {
  const auto figure = [&times](double value) {
    return times.count() == 0 ? Object() : Object(ToThousandths(value));
  };
  Object json;
  json["count"] = times.count();
  json["mean"] = figure(times.Mean());
  json["p50"] = figure(times.Percentile(50));
  json["p90"] = figure(times.Percentile(90));
  json["p99"] = figure(times.Percentile(99));
  json["max"] = figure(max);
  return json;
}

Object SubjectAsJson(const TestSubject& subject) {
  Object json;
  json["server"] = subject.server;
  json["model"] = subject.model;
  json["format"] = subject.format.empty() ? Object() : Object(subject.format);
  json["device"] = subject.device.empty() ? Object() : Object(subject.device);
  json["workload"] = subject.workload;
  json["seed"] = subject.seed;
  return json;
}

void AddResults(const LoadResults& results, Object& json) {
  json["seconds"] = ToThousandths(results.seconds);
  json["requests"] = results.sent;
  json["completed"] = results.completed;
  json["rejected"] = results.rejected;
  json["failed"] = results.failed;
  json["cancelled"] = results.cancelled;
  json["failures"] = Object::object();
  for (const auto& [kind, alike] : results.failures) {
    Object& entry = json["failures"][kind];
    entry["count"] = alike.count;
    entry["first_message"] = alike.first_message;
  }
  json["http_statuses"] = Object::object();
  for (const auto& [status, count] : results.http_statuses) {
    json["http_statuses"][absl::StrCat(status)] = count;
  }
  json["no_status"] = results.no_status;
  json["resent"] = results.resent;
  json["chats"] = results.chats;
  json["completed_chats"] = results.completed_chats;
  json["peak_open"] = results.peak_open;
  json["requests_per_s"] = ToThousandths(results.PerSecond(results.completed));
  json["tokens_per_s"] = ToThousandths(results.PerSecond(results.new_tokens));
  json["prompt_tokens_per_s"] = ToThousandths(results.PerSecond(results.prompt_tokens));
  json["completion_tokens"] = results.new_tokens;
  json["prompt_tokens"] = results.prompt_tokens;
  json["cached_tokens"] = results.cached_tokens;
  json["accepted_draft_tokens"] = results.accepted_draft_tokens;
  json["short_replies"] = results.short_replies;
  json["without_usage"] = results.without_usage;
  for (const Latency& latency : kLatencies) {
    const Histogram& times = results.*latency.times;
    json[latency.key] = TimesAsJson(times, MaxOf(results, times));
  }
  json["later_ttft_ms"] = TimesAsJson(results.later_ttft, results.later_ttft.Max());
  json["refusal_ms"] = TimesAsJson(results.refusal, results.refusal.Max());
  json["send_lag_ms"] = TimesAsJson(results.send_lag, results.send_lag.Max());
}

// Empty over gRPC.
std::string StatusesAsText(const LoadResults& results) {
  if (results.http_statuses.empty() && results.no_status == 0) return "";
  std::string row = absl::StrFormat("%-12s", "statuses");
  for (const auto& [status, count] : results.http_statuses) {
    absl::StrAppendFormat(&row, "%d with %d, ", count, status);
  }
  return absl::StrFormat("%s%d with none\n", row, results.no_status);
}

std::string Dump(const Object& json) {
  // A path or a server's message need not be UTF-8, and by default that would throw.
  return json.dump(/*indent=*/-1, /*indent_char=*/' ', /*ensure_ascii=*/false,
                   Object::error_handler_t::replace) +
         "\n";
}

}  // namespace

std::string DescribeNumber(double value) {
  return absl::StrFormat("%.*f", value < 10 ? 2 : value < 100 ? 1 : 0, value);
}

std::string DescribeServer(const TestSubject& subject) {
  if (subject.format.empty()) return subject.server;
  return absl::StrFormat("%s on %s at %s", subject.format, subject.device, subject.server);
}

std::string DescribeLoad(const TestSubject& subject, const OfferedLoad& load) {
  if (load.rate > 0) return absl::StrFormat("%g %ss/s", load.rate, subject.Unit());
  if (load.concurrency == 1) return absl::StrFormat("one %s at a time", subject.Unit());
  return absl::StrFormat("%d concurrent %ss", load.concurrency, subject.Unit());
}

std::string DescribeFailures(const LoadResults& results) {
  std::string text;
  for (const auto& [kind, alike] : results.failures) {
    absl::StrAppendFormat(&text, "%-12s%d %s, the first: %s\n", "failed", alike.count, kind,
                          Printable(alike.first_message));
  }
  return text;
}

std::string RunAsText(const TestSubject& subject, const LoadResults& results) {
  std::string text = absl::StrFormat(
      "%-12s%d completed, %d rejected, %d failed%s, in %s s; at most %d open\n", "requests",
      results.completed, results.rejected, results.failed,
      results.interrupted ? absl::StrFormat(", %d cancelled by the interruption", results.cancelled)
                          : "",
      DescribeNumber(results.seconds), results.peak_open);
  if (subject.replays_chats) {
    absl::StrAppendFormat(&text, "%-12s%d started, %d completed\n", "chats", results.chats,
                          results.completed_chats);
  }
  text += StatusesAsText(results) + DescribeFailures(results);
  absl::StrAppendFormat(&text, "%-12s%s requests/s, %s new tokens/s, %s prompt tokens/s\n",
                        "throughput", DescribeNumber(results.PerSecond(results.completed)),
                        DescribeNumber(results.PerSecond(results.new_tokens)),
                        DescribeNumber(results.PerSecond(results.prompt_tokens)));
  std::string rows;
  for (const Latency& latency : kLatencies) {
    const Histogram& times = results.*latency.times;
    rows += TimesAsText(latency.name, times, MaxOf(results, times));
    if (&times == &results.ttft) {
      rows += TimesAsText(" later turns", results.later_ttft, results.later_ttft.Max());
    }
  }
  rows += TimesAsText("refusal", results.refusal, results.refusal.Max());
  if (rows.empty()) return text;
  return absl::StrFormat("%s\n%-12s%9s%9s%9s%9s%9s\n%s", text, "ms", "mean", "p50", "p90", "p99",
                         "max", rows);
}

std::string RunAsJson(const TestSubject& subject, const OfferedLoad& load,
                      const LoadResults& results) {
  Object json = SubjectAsJson(subject);
  json["concurrency"] = load.rate > 0 ? Object() : Object(load.concurrency);
  json["rate"] = load.rate > 0 ? Object(load.rate) : Object();
  json["interrupted"] = results.interrupted;
  AddResults(results, json);
  return Dump(json);
}

std::string StepHeading(const LatencyTarget& target) {
  return absl::StrFormat("%9s%10s%13s%13s%13s  (p%d, in ms)\n", "rate", "tokens/s",
                         kLatencies[0].name, kLatencies[1].name, kLatencies[2].name,
                         target.percentile);
}

std::string StepAsText(const SweepStep& step, const LatencyTarget& target) {
  const LoadResults& results = step.results;
  std::string row =
      absl::StrFormat("%9g%10s", step.rate, DescribeNumber(results.PerSecond(results.new_tokens)));
  for (const Latency& latency : kLatencies) {
    const Histogram& times = results.*latency.times;
    absl::StrAppendFormat(
        &row, "%13s",
        times.count() > 0 ? DescribeNumber(times.Percentile(target.percentile)) : "-");
  }
  return absl::StrFormat("%s  %s\n%s", row, step.miss.empty() ? "met" : "missed: " + step.miss,
                         DescribeFailures(results));
}

std::string SweepAsJson(const Sweep& sweep) {
  Object json = SubjectAsJson(sweep.subject);
  json["target"]["percentile"] = sweep.target.percentile;
  for (const Latency& latency : kLatencies) {
    const double limit = sweep.target.*latency.limit;
    json["target"][latency.key] = limit > 0 ? Object(limit) : Object();
  }
  json["interrupted"] = sweep.interrupted;
  const SweepStep* const best = BestStep(sweep.steps);
  json["best_rate"] = best != nullptr ? Object(best->rate) : Object();
  json["steps"] = Object::array();
  for (const SweepStep& step : sweep.steps) {
    Object& entry = json["steps"].emplace_back();
    entry["rate"] = step.rate;
    entry["miss"] = step.miss.empty() ? Object() : Object(step.miss);
    AddResults(step.results, entry);
  }
  return Dump(json);
}

}  // namespace bitsift
