// The results of a load test, for a terminal and for a program. Each text ends in a line feed.
#pragma once

#include <string>

#include "clients/cpp/loadtest/results.h"
#include "clients/cpp/loadtest/schedule.h"
#include "clients/cpp/loadtest/sweep.h"

namespace bitsift {

// To about three digits: "0.42", "31.5", "1250".
std::string DescribeNumber(double value);

// "int4g32 on cpu at 127.0.0.1:50051", or only the address.
std::string DescribeServer(const TestSubject& subject);

// "8 concurrent requests" or "2.5 chats/s".
std::string DescribeLoad(const TestSubject& subject, const OfferedLoad& load);

// A line for each kind.
std::string DescribeFailures(const LoadResults& results);

std::string RunAsText(const TestSubject& subject, const LoadResults& results);
std::string RunAsJson(const TestSubject& subject, const OfferedLoad& load,
                      const LoadResults& results);

// A table that grows as a sweep goes on.
std::string StepHeading(const LatencyTarget& target);
std::string StepAsText(const SweepStep& step, const LatencyTarget& target);
std::string SweepAsJson(const Sweep& sweep);

}  // namespace bitsift
