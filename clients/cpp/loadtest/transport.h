// How the requests of a load test reach a server.
#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "absl/status/status.h"
#include "bitsift/v1/inference.pb.h"
#include "clients/cpp/loadtest/timed_reply.h"

namespace bitsift {

// The clock of every time that a transport reports.
inline double SteadySeconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

struct RequestOutcome {
  absl::Status status;
  TimedReply reply;
  double end = 0;
  std::optional<int> http_status;  // 0 if no status line came; nothing over gRPC
  bool resent = false;             // because a kept-alive connection closed with no answer
};

// Keeps many requests open on the caller's thread.
class LoadTransport {
 public:
  // Bounds the memory of a run at a rate.
  static constexpr int kMaxOpen = 65'536;
  // Sending and receiving take turns, so that a burst of one does not distort the other's times.
  // This many requests start in a turn at most, and about as many end.
  static constexpr int kBurst = 64;

  using OnEnd = std::function<void(RequestOutcome)>;

  virtual ~LoadTransport() = default;

  // The caller keeps no more requests open than this.
  virtual int MaxOpen() const { return kMaxOpen; }

  // A later Receive calls `on_end`, which must not use the transport.
  virtual void Send(const v1::GenerateRequest& request, double timeout, OnEnd on_end) = 0;

  // Waits up to `seconds` for something to come, and takes what else has come by then.
  virtual void Receive(double seconds) = 0;

  // The open requests will end as CANCELLED.
  virtual void CancelAll() = 0;
};

}  // namespace bitsift
