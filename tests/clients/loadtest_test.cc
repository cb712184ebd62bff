// The load generator's parts that need no server and no clock.
#include <algorithm>
#include <cmath>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "clients/cpp/loadtest/page.h"
#include "clients/cpp/loadtest/report.h"
#include "clients/cpp/loadtest/schedule.h"
#include "tests/testing.h"

namespace bitsift {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

TEST(HistogramTest, AgreesWithSorting) {
  std::mt19937_64 random(1);
  for (const int count : {1, 2, 10, 100, 20'001}) {
    Histogram histogram;
    std::vector<double> values(count);
    for (double& value : values) {
      value = std::lognormal_distribution<double>(3, 2)(random);
      histogram.Add(value);
    }
    std::ranges::sort(values);
    for (const int percent : {50, 90, 99}) {
      const double exact = values[(count * percent + 99) / 100 - 1];
      EXPECT_GE(histogram.Percentile(percent), exact);
      EXPECT_LE(histogram.Percentile(percent), exact * (1 + Histogram::kPrecision));
    }
    EXPECT_EQ(histogram.Max(), values.back());
  }
}

std::vector<double> Starts(const OfferedLoad& load) {
  ArrivalSchedule schedule(load);
  std::vector<double> starts;
  // As if the generator woke long after the end, with a crowd of requests open.
  while (const auto start = schedule.TakeDue(/*now=*/1e9, /*open=*/5000)) starts.push_back(*start);
  return starts;
}

TEST(ScheduleTest, GapsAtARateAreExponential) {
  const std::vector<double> starts = Starts({.rate = 50, .duration = 200, .seed = 1});
  ASSERT_EQ(starts.size(), 10'000);
  EXPECT_NEAR(starts[5000], 100, 3);
  EXPECT_LE(starts.back(), 200);
  std::vector<double> gaps;
  for (size_t i = 1; i < starts.size(); ++i) gaps.push_back(starts[i] - starts[i - 1]);
  std::ranges::sort(gaps);
  EXPECT_GE(gaps.front(), 0);
  // Kolmogorov and Smirnov's test, at the level of 1%.
  for (size_t i = 0; i < gaps.size(); ++i) {
    ASSERT_NEAR(1 - std::exp(-50 * gaps[i]), 1.0 * i / gaps.size(), 1.63 / std::sqrt(gaps.size()));
  }
}

TEST(ScheduleTest, ARateKeepsToItsSeedAndItsFirstLimit) {
  const OfferedLoad load = {.rate = 4, .requests = 9, .duration = 100, .seed = 1};
  EXPECT_EQ(Starts(load).size(), 9);
  EXPECT_EQ(Starts(load), Starts(load));
  EXPECT_NE(Starts(load), Starts({.rate = 4, .requests = 9, .seed = 2}));
  EXPECT_EQ(Starts({.rate = 4, .requests = 9, .duration = 1}).size(), 4);
  EXPECT_EQ(Starts({.rate = 0.01, .duration = 1}).size(), 1);

  ArrivalSchedule schedule(load);
  const double first = schedule.next();
  EXPECT_EQ(schedule.TakeDue(first * 0.99, 0), std::nullopt);
  EXPECT_EQ(schedule.TakeDue(first + 7, 0), first);
}

TEST(ScheduleTest, AConcurrencyWaitsForAFreePlace) {
  ArrivalSchedule schedule({.concurrency = 2, .requests = 2, .duration = 10});
  EXPECT_EQ(schedule.TakeDue(1, /*open=*/2), std::nullopt);
  EXPECT_EQ(schedule.TakeDue(3, /*open=*/1), 3);
  EXPECT_EQ(schedule.TakeDue(10, /*open=*/0), std::nullopt);
  EXPECT_FALSE(schedule.Ended(4));
  EXPECT_EQ(schedule.TakeDue(4, /*open=*/0), 4);
  EXPECT_TRUE(schedule.Ended(4));
}

TEST(ResultsTest, TimesFromTheIntendedStartAndSharesAWait) {
  LoadResults results;
  RequestTrace trace = results.Start(/*intended=*/1, /*now=*/1.5, /*planned=*/1);
  results.AddTokens(trace, 0, 1.75);
  results.AddTokens(trace, 2, 2);
  results.AddTokens(trace, 1, 2.5);
  results.AddTokens(trace, 4, 3.5);
  trace.finished = true;
  results.End(trace, absl::OkStatus(), 4);
  EXPECT_EQ(results.send_lag.Max(), 500);
  EXPECT_EQ(results.total.Max(), 3000);
  EXPECT_THAT(RunAsJson({}, {}, results),
              AllOf(HasSubstr(R"("tokens_per_s":1.75,)"),
                    HasSubstr(R"("ttft_ms":{"count":1,"mean":1000.0,)"),
                    HasSubstr(R"("itl_ms":{"count":5,"mean":300.0,"p50":250.0,"p90":500.0,)"
                              R"("p99":500.0,"max":1000.0})"),
                    HasSubstr(R"("refusal_ms":{"count":0,"mean":null,)")));
}

TEST(ResultsTest, TellsTheEndsApart) {
  LoadResults results;
  const auto end = [&results](int tokens, const absl::Status& status) {
    RequestTrace trace = results.Start(0, 0, 0);
    results.AddTokens(trace, tokens, 0.125);
    results.End(trace, status, 0.25);
  };
  end(0, absl::ResourceExhaustedError("full"));
  end(1, absl::ResourceExhaustedError("broken off"));
  end(1, absl::OkStatus());
  end(1, absl::CancelledError("by\nthe server"));
  end(0, absl::CancelledError("again"));
  results.interrupted = true;
  end(3, absl::CancelledError("by us"));
  EXPECT_EQ(results.refusal.Max(), 250);
  EXPECT_EQ(results.new_tokens, 3);
  EXPECT_THAT(
      RunAsText({}, results),
      AllOf(HasSubstr("0 completed, 1 rejected, 4 failed, 1 cancelled"),
            HasSubstr("2 CANCELLED, the first: by the server\n"),
            HasSubstr("1 RESOURCE_EXHAUSTED, the first: broken off"), HasSubstr("1 DATA_LOSS")));
}

// A minute at `rate`, against a server that takes one request at a time, and 100 a second.
LoadResults Simulate(double rate) {
  const std::vector<double> starts = Starts({.rate = rate, .duration = 60});
  LoadResults results;
  std::vector<RequestTrace> traces;
  std::vector<double> ends;
  size_t ended = 0;
  const auto end_until = [&](double now) {
    for (; ended < ends.size() && ends[ended] <= now; ++ended) {
      results.AddTokens(traces[ended], 1, ends[ended]);
      traces[ended].finished = true;
      results.End(traces[ended], absl::OkStatus(), ends[ended]);
    }
  };
  for (const double start : starts) {
    end_until(start);
    traces.push_back(results.Start(start, start, std::ssize(starts)));
    ends.push_back(std::max(start, ends.empty() ? 0 : ends.back()) + 0.01);
  }
  end_until(ends.back());
  return results;
}

TEST(SweepTest, SaysHowAStepMissed) {
  LoadResults results = Simulate(80);
  EXPECT_EQ(FindMiss(results, {}), "");
  EXPECT_EQ(FindMiss(results, {.ttft_ms = 50}), "first token over 50 ms");
  EXPECT_EQ(FindMiss(results, {.percentile = 50, .ttft_ms = 50}), "");
  EXPECT_EQ(FindMiss(results, {.total_ms = 50}), "total over 50 ms");
  results.rejected = 2;
  EXPECT_EQ(FindMiss(results, {}), "2 rejected");
  results.failed = 1;
  EXPECT_EQ(FindMiss(results, {}), "1 failed");
  EXPECT_EQ(FindMiss(Simulate(120), {.ttft_ms = 1e6}), "backlog grew");
}

Sweep Search(double capacity, const SearchLimits& limits) {
  Sweep sweep;
  while (const std::optional<double> rate = NextRate(sweep.steps, limits)) {
    sweep.steps.push_back({.rate = *rate, .miss = *rate <= capacity ? "" : "slow"});
  }
  return sweep;
}

TEST(SweepTest, FindsTheEdgeFromEitherSide) {
  for (const double capacity : {0.37, 1.0, 9.99, 10.0, 333.0}) {
    for (const double first : {0.25, 10.0, 200.0}) {
      const Sweep sweep = Search(capacity, {.first_rate = first, .least_rate = 0.1});
      ASSERT_NE(BestStep(sweep.steps), nullptr);
      EXPECT_LE(BestStep(sweep.steps)->rate, capacity);
      EXPECT_GE(BestStep(sweep.steps)->rate * 1.05, capacity) << "from " << first;
    }
  }
}

TEST(SweepTest, EndsWhereThereIsNoEdge) {
  EXPECT_THAT(Conclude(Search(0, {.least_rate = 0.1})), HasSubstr("down to 0.1 requests/s"));
  EXPECT_THAT(Conclude(Search(1e9, {.steps = 3})),
              AllOf(HasSubstr("is 4 requests/s"), HasSubstr("none higher was tried")));
  EXPECT_EQ(Search(1e9, {.first_rate = kMaxRate * 0.75}).steps.size(), 2);
}

TEST(PageTest, KeepsNamesAsTextAndPointsInTheChart) {
  const std::string name = "<script>&\"";
  Sweep sweep = {.subject = {name, name, name, name, name}};
  EXPECT_THAT(SweepAsPage(sweep), HasSubstr("No step ran"));
  sweep.steps = {
      {120, Simulate(120), name}, {10, Simulate(10), ""}, {500, LoadResults(), "5 failed"}};
  const std::string page = SweepAsPage(sweep);
  EXPECT_THAT(page, AllOf(HasSubstr("&lt;script&gt;&amp;&quot;"), Not(HasSubstr("<script"))));
  int points = 0;
  for (size_t at = 0; (at = page.find("cx=\"", at)) != std::string::npos; ++points) {
    const double x = std::stod(page.substr(at + 4, 9));
    at = page.find("cy=\"", at);
    const double y = std::stod(page.substr(at + 4, 9));
    EXPECT_TRUE(x > 0 && x < 356 && y > 0 && y < 284) << x << ", " << y;
  }
  // Replies of one token have no inter-token latency, and so there are two charts.
  EXPECT_EQ(points, 2 * 2 * 3);
}

}  // namespace
}  // namespace bitsift
