#include "clients/cpp/loadtest/page.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/html.h"
#include "clients/cpp/loadtest/report.h"

namespace bitsift {
namespace {

using Steps = std::vector<const SweepStep*>;  // by rate

constexpr int kPercentiles[] = {50, 90, 99};

constexpr const char* kHead = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { --page: #f6f7f9; --card: #fff; --ink: #1c2330; --soft: #5d6779; --rule: #e2e5eb;
  --good: #0b7a53; --tint: #e6f5ee; --bad: #b3362c; --p50: #2b7bd0; --p90: #cf8300; --p99: #8a42b8 }
@media (prefers-color-scheme: dark) {
  :root { --page: #12151b; --card: #1b2029; --ink: #e6e9ef; --soft: #9aa4b5; --rule: #2e3542;
    --good: #55d0a0; --tint: #17332b; --bad: #f2887e; --p50: #6db1f5; --p90: #efb54c; --p99: #c792ee }
}
body { max-width: 1180px; margin: 0 auto; padding: 32px 20px; background: var(--page);
  color: var(--ink); font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 24px }
h2 { margin: 0 0 4px; font-size: 15px }
h2::first-letter, th[colspan]::first-letter { text-transform: uppercase }
p { margin: 4px 0; color: var(--soft) }
.answer { margin: 20px 0 0; color: var(--ink); font-size: 19px; font-weight: 600 }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(300px, 1fr)); gap: 14px;
  margin: 20px 0 8px }
section { padding: 14px; overflow-x: auto; background: var(--card); border: 1px solid var(--rule);
  border-radius: 8px }
svg { display: block; width: 100% }
svg text { fill: var(--soft); font-size: 11px }
.grid { stroke: var(--rule) }
.p50 { color: var(--p50) } .p90 { color: var(--p90) } .p99 { color: var(--p99) }
.limit { color: var(--bad) } .chosen { color: var(--good) }
.limit line, .chosen line { stroke: currentColor; stroke-dasharray: 4 3 }
.limit text, .chosen text { fill: currentColor }
polyline { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-linejoin: round }
circle { fill: currentColor; stroke: currentColor; stroke-width: 1.5 }
circle.missed { fill: var(--card) }
.key { margin-bottom: 20px; font-size: 13px } .key b { margin-right: 12px }
table { width: 100%; border-collapse: collapse; font-size: 14px; white-space: nowrap;
  font-variant-numeric: tabular-nums }
th, td { padding: 5px 9px; text-align: right }
th { color: var(--soft); font-weight: 500 } th[colspan] { text-align: center }
td { border-top: 1px solid var(--rule) }
.verdict { padding-left: 24px; text-align: left }
td.met { color: var(--good) } td.missed { color: var(--bad) }
tr.best { background: var(--tint); font-weight: 600 }
</style>
)";

double Throughput(const SweepStep& step) { return step.results.PerSecond(step.results.new_tokens); }

// The least of 1, 2, 5, 10, 20 and so on that is at least `value`.
double NiceAbove(double value) {
  const double decade = std::pow(10, std::floor(std::log10(value)));
  for (const double factor : {1, 2, 5}) {
    if (factor * decade >= value) return factor * decade;
  }
  return 10 * decade;
}

// Throughput runs from zero. Latency is logarithmic, as overload multiplies it.
class Axes {
 public:
  static constexpr double kLeft = 44, kRight = 338, kTop = 18, kBottom = 244;

  Axes(const Steps& steps, const Latency& latency, double limit) {
    double least = limit > 0 ? limit : std::numeric_limits<double>::max();
    double most = std::max(limit, kLeastMs);
    double fastest = 1e-3;
    for (const SweepStep* step : steps) {
      const Histogram& times = step->results.*latency.times;
      least = std::min(least, times.Percentile(50));
      most = std::max(most, times.Percentile(99));
      fastest = std::max(fastest, Throughput(*step));
    }
    bottom_ = NiceAbove(std::max(least, kLeastMs) / 2.6);
    top_ = NiceAbove(most * 1.1);
    tick_ = NiceAbove(fastest / 6);
    ticks_ = static_cast<int>(std::ceil(fastest * 1.02 / tick_));
  }

  double X(double throughput) const {
    return std::lerp(kLeft, kRight, throughput / (tick_ * ticks_));
  }
  double Y(double ms) const {
    return std::lerp(kBottom, kTop,
                     std::log(std::max(ms, bottom_) / bottom_) / std::log(top_ / bottom_));
  }

  std::string Draw() const {
    std::string svg;
    const bool only_decades = top_ / bottom_ > 2000;
    double ms = bottom_;
    while (ms < top_ * 1.01) {
      if (!only_decades || std::abs(std::remainder(std::log10(ms), 1)) < 0.01) {
        absl::StrAppendFormat(&svg,
                              R"(<line class="grid" x1="%1$g" x2="%2$g" y1="%3$.1f" y2="%3$.1f"/>)"
                              R"(<text x="%1$g" y="%3$.1f" dx="-6" dy="4" text-anchor="end">)"
                              "%4$g</text>\n",
                              kLeft, kRight, Y(ms), ms);
      }
      ms = NiceAbove(ms * 1.5);
    }
    for (int i = 0; i <= ticks_; ++i) {
      absl::StrAppendFormat(&svg, "<text x=\"%.1f\" y=\"%g\" text-anchor=\"middle\">%g</text>\n",
                            X(i * tick_), kBottom + 17, i * tick_);
    }
    absl::StrAppendFormat(
        &svg, "<text x=\"%g\" y=\"%g\" text-anchor=\"middle\">new tokens a second</text>\n",
        std::lerp(kLeft, kRight, 0.5), kBottom + 35);
    return svg;
  }

 private:
  static constexpr double kLeastMs = 1e-3;

  double bottom_ = 0;
  double top_ = 0;
  double tick_ = 0;
  int ticks_ = 0;
};

std::string DrawCurve(const Steps& steps, const Latency& latency, int percentile, const Axes& axes,
                      const char* unit) {
  std::string points;
  std::string dots;
  for (const SweepStep* step : steps) {
    const double ms = (step->results.*latency.times).Percentile(percentile);
    const double x = axes.X(Throughput(*step));
    absl::StrAppendFormat(&points, "%.1f,%.1f ", x, axes.Y(ms));
    absl::StrAppendFormat(&dots,
                          R"(<circle class="%s" cx="%.1f" cy="%.1f" r="3">)"
                          "<title>%g %ss/s: p%d is %s ms</title></circle>\n",
                          step->miss.empty() ? "met" : "missed", x, axes.Y(ms), step->rate, unit,
                          percentile, DescribeNumber(ms));
  }
  return absl::StrFormat("<g class=\"p%d\"><polyline points=\"%s\"/>\n%s</g>\n", percentile, points,
                         dots);
}

std::string DrawChart(Steps steps, const Latency& latency, const Sweep& sweep) {
  std::erase_if(steps,
                [&](const SweepStep* step) { return (step->results.*latency.times).count() == 0; });
  if (steps.empty()) return "";
  const double limit = sweep.target.*latency.limit;
  const Axes axes(steps, latency, limit);
  std::string svg = axes.Draw();
  if (limit > 0) {
    absl::StrAppendFormat(&svg,
                          R"(<g class="limit"><line x1="%1$g" x2="%2$g" y1="%3$.1f" y2="%3$.1f"/>)"
                          R"(<text x="%1$g" y="%3$.1f" dx="3" dy="-5">p%4$d target</text></g>)",
                          Axes::kLeft, Axes::kRight, axes.Y(limit), sweep.target.percentile);
  }
  if (const SweepStep* best = BestStep(sweep.steps)) {
    absl::StrAppendFormat(&svg,
                          R"(<g class="chosen"><line x1="%1$.1f" x2="%1$.1f" y1="%2$g" y2="%3$g"/>)"
                          R"(<text x="%1$.1f" y="%2$g" dy="-6" text-anchor="middle">%4$g/s</text>)"
                          "</g>\n",
                          axes.X(Throughput(*best)), Axes::kTop, Axes::kBottom, best->rate);
  }
  for (const int percentile : kPercentiles) {
    svg += DrawCurve(steps, latency, percentile, axes, sweep.subject.Unit());
  }
  return absl::StrFormat(
      "<section><h2>%1$s latency, ms</h2>\n"
      R"(<svg viewBox="0 0 356 284" role="img" aria-label="%1$s latency against throughput">)"
      "\n%2$s</svg></section>\n",
      latency.name, svg);
}

std::string DrawTable(const Steps& steps, const Sweep& sweep) {
  const SweepStep* const best = BestStep(sweep.steps);
  std::string groups = sweep.subject.replays_chats ? "<th>Chats/s</th><th>Requests/s</th>"
                                                   : R"(<th colspan="2">Requests/s</th>)";
  groups += "<th>Tokens/s</th>";
  std::string columns = "<th>Offered</th><th>Served</th><th></th>";
  for (const Latency& latency : kLatencies) {
    absl::StrAppendFormat(&groups, R"(<th colspan="3">%s, ms</th>)", latency.name);
    for (const int percentile : kPercentiles) {
      absl::StrAppendFormat(&columns, R"(<th class="p%1$d">p%1$d</th>)", percentile);
    }
  }
  std::string rows;
  for (const SweepStep* step : steps) {
    const LoadResults& results = step->results;
    absl::StrAppendFormat(&rows, "<tr%s><td>%g</td><td>%s</td><td>%s</td>",
                          step == best ? " class=\"best\"" : "", step->rate,
                          DescribeNumber(results.PerSecond(results.completed)),
                          DescribeNumber(Throughput(*step)));
    for (const Latency& latency : kLatencies) {
      const Histogram& times = results.*latency.times;
      for (const int percentile : kPercentiles) {
        absl::StrAppend(&rows, "<td>",
                        times.count() > 0 ? DescribeNumber(times.Percentile(percentile)) : "–",
                        "</td>");
      }
    }
    absl::StrAppendFormat(&rows, "<td class=\"verdict %s\">%s</td></tr>\n",
                          step->miss.empty() ? "met" : "missed",
                          step->miss.empty() ? "met" : EscapeHtml(step->miss));
  }
  return absl::StrFormat(
      "<section><table>\n<tr>%s<th class=\"verdict\">Target</th></tr>\n<tr>%s<th></th></tr>\n"
      "%s</table></section>\n",
      groups, columns, rows);
}

}  // namespace

std::string SweepAsPage(const Sweep& sweep) {
  Steps steps;
  for (const SweepStep& step : sweep.steps) steps.push_back(&step);
  std::ranges::sort(steps, {}, &SweepStep::rate);
  std::string charts;
  for (const Latency& latency : kLatencies) charts += DrawChart(steps, latency, sweep);

  const TestSubject& subject = sweep.subject;
  std::string page = kHead;
  absl::StrAppendFormat(&page, "<title>Load test of %1$s</title>\n<h1>Load test of %1$s</h1>\n",
                        EscapeHtml(subject.model));
  absl::StrAppendFormat(&page,
                        "<p>%s · %s · Poisson arrivals for %g s at each rate · seed %d</p>\n",
                        EscapeHtml(DescribeServer(subject)), EscapeHtml(subject.workload),
                        sweep.step_seconds, subject.seed);
  absl::StrAppendFormat(
      &page,
      "<p class=\"answer\">%s</p>\n<p>The target: %s, with no request rejected or "
      "failed, and no growing backlog.%s</p>\n",
      Conclude(sweep), DescribeTarget(sweep.target),
      sweep.interrupted ? " The sweep was interrupted." : "");
  absl::StrAppend(&page, "<div class=\"charts\">\n", charts, "</div>\n<p class=\"key\">");
  for (const int percentile : kPercentiles) {
    absl::StrAppendFormat(&page, R"(<b class="p%1$d">● p%1$d</b> )", percentile);
  }
  absl::StrAppend(&page, "Each point is a rate, and a hollow one missed the target.</p>\n",
                  DrawTable(steps, sweep), "</html>\n");
  return page;
}

}  // namespace bitsift
