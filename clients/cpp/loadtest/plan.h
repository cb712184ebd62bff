#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "clients/cpp/loadtest/loadtest.h"
#include "clients/cpp/loadtest/schedule.h"
#include "clients/cpp/loadtest/transport.h"
#include "clients/cpp/loadtest/workload.h"

namespace bitsift {

// All that the flags and the server's model decide.
struct LoadPlan {
  TestSubject subject;
  OfferedLoad load;
  Workload workload;
  Workload warmup;
  std::unique_ptr<LoadTransport> transport;
};

// Reads the prompts and asks the server. Notes go to standard error.
absl::StatusOr<LoadPlan> PlanLoadTest(const LoadTestFlags& flags);

}  // namespace bitsift
