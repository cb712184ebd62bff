#pragma once

#include <atomic>
#include <functional>

#include "clients/cpp/loadtest/results.h"
#include "clients/cpp/loadtest/schedule.h"
#include "clients/cpp/loadtest/transport.h"
#include "clients/cpp/loadtest/workload.h"

namespace bitsift {

// Sends loads to a server, from the caller's thread alone.
class LoadDriver {
 public:
  explicit LoadDriver(LoadTransport& transport) : transport_(transport) {}

  // Returns once every request has ended. Calls `progress` every ten seconds.
  LoadResults Run(const OfferedLoad& load, const Workload& workload,
                  const std::function<void(const LoadResults&, double seconds)>& progress);

  // Cancels what is open, and makes this and every later run return. Any thread may call it.
  void Interrupt() { interrupted_ = true; }

 private:
  LoadTransport& transport_;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace bitsift
