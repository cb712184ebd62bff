#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bitsift/v1/inference.pb.h"
#include "clients/cpp/client_options.h"
#include "clients/cpp/loadtest/results.h"
#include "clients/cpp/loadtest/schedule.h"

namespace grpc {
class Channel;
}

namespace bitsift {

// Gives the next request to send.
using Workload = std::function<v1::GenerateRequest()>;

// Sends loads to a server, from the caller's thread alone, and never sends a request twice.
class LoadDriver {
 public:
  // Bounds the memory of a run at a rate. A request that would be one more fails.
  static constexpr int kMaxOpen = 65'536;

  // Waits a few seconds for the connections. `options` are such as Client::Create takes.
  LoadDriver(const std::string& address, const ClientOptions& options, int connections);

  // Returns once every request has ended. Calls `progress` every ten seconds.
  LoadResults Run(const OfferedLoad& load, const Workload& workload,
                  const std::function<void(const LoadResults&, double seconds)>& progress);

  // Cancels what is open, and makes this and every later run return. Any thread may call it.
  void Interrupt() { interrupted_ = true; }

 private:
  std::vector<std::shared_ptr<grpc::Channel>> channels_;
  std::string api_key_;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace bitsift
