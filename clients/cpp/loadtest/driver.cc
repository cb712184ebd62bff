#include "clients/cpp/loadtest/driver.h"

#include <grpcpp/completion_queue.h>

#include <algorithm>
#include <chrono>
#include <list>

#include "absl/strings/str_format.h"
#include "bitsift/v1/inference.grpc.pb.h"
#include "clients/cpp/channel.h"

namespace bitsift {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kConnectSeconds = 10;
constexpr double kProgressSeconds = 10;
constexpr double kLongestWait = 0.05;  // before an interruption is noticed
// Sending and receiving take turns, so that a burst of one does not distort the other's times.
constexpr int kSendsInATurn = 64;
// A call takes at least two events, so a turn ends no more calls than the next one can replace.
constexpr int kEventsInATurn = 2 * kSendsInATurn;

gpr_timespec After(double seconds) {
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_micros(static_cast<int64_t>(seconds * 1e6), GPR_TIMESPAN));
}

// A call has one operation pending at a time, so its address is the tag of all of them.
struct Call {
  enum class Pending { kStart, kRead, kFinish };

  std::list<Call>::iterator place;
  Pending pending = Pending::kStart;
  RequestTrace trace;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncReader<v1::GenerateResponse>> reader;
  v1::GenerateResponse piece;
  grpc::Status status;
};

// The open calls of one run.
class Calls {
 public:
  Calls(const std::vector<std::shared_ptr<grpc::Channel>>& channels, std::string api_key,
        double timeout, LoadResults& results)
      : api_key_(std::move(api_key)), timeout_(timeout), results_(results) {
    for (const auto& channel : channels) stubs_.push_back(v1::Inference::NewStub(channel));
  }

  double Now() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  void Send(const RequestTrace& trace, const Workload& workload) {
    const double time_left = trace.start + timeout_ - Now();
    if (time_left <= 0 || open_.size() >= LoadDriver::kMaxOpen) {
      const std::string cause =
          time_left <= 0 ? "the generator was behind by more than --timeout"
                         : absl::StrFormat("%d requests were open", LoadDriver::kMaxOpen);
      results_.End(trace, absl::AbortedError("not sent, as " + cause), Now());
      return;
    }
    Call& call = open_.emplace_front();
    call.place = open_.begin();
    call.trace = trace;
    call.context.set_deadline(After(time_left));
    AddKey(api_key_, call.context);
    v1::Inference::Stub& stub = *stubs_[results_.sent % stubs_.size()];
    call.reader = stub.PrepareAsyncGenerate(&call.context, workload(), &queue_);
    call.reader->StartCall(&call);
  }

  // Waits up to `seconds` for an event, and takes what else has come by then.
  void Receive(double seconds) {
    for (int i = 0; i < kEventsInATurn; ++i) {
      void* tag = nullptr;
      bool ok = false;
      const auto event = queue_.AsyncNext(&tag, &ok, After(i == 0 ? seconds : 0));
      if (event != grpc::CompletionQueue::GOT_EVENT) return;
      Advance(*static_cast<Call*>(tag), ok);
    }
  }

  void CancelAll() {
    for (Call& call : open_) call.context.TryCancel();
  }

 private:
  void Advance(Call& call, bool ok) {
    if (call.pending == Call::Pending::kFinish) {
      results_.End(call.trace, FromGrpc(call.status), Now());
      open_.erase(call.place);
    } else if (!ok) {
      call.pending = Call::Pending::kFinish;
      call.reader->Finish(&call.status, &call);
    } else {
      if (call.pending == Call::Pending::kRead) Record(call.piece, call.trace);
      call.pending = Call::Pending::kRead;
      call.reader->Read(&call.piece, &call);
    }
  }

  void Record(const v1::GenerateResponse& piece, RequestTrace& trace) {
    results_.AddTokens(trace, piece.token_ids_size(), Now());
    if (piece.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) return;
    trace.finished = true;
    trace.prompt_tokens = piece.usage().prompt_tokens();
    trace.cached_tokens = piece.usage().cached_tokens();
    trace.accepted_draft_tokens = piece.usage().accepted_draft_tokens();
  }

  const std::string api_key_;
  const double timeout_;
  LoadResults& results_;
  std::vector<std::unique_ptr<v1::Inference::Stub>> stubs_;
  grpc::CompletionQueue queue_;
  std::list<Call> open_;
  const Clock::time_point start_ = Clock::now();
};

}  // namespace

LoadDriver::LoadDriver(const std::string& address, const ClientOptions& options, int connections)
    : api_key_(options.api_key) {
  grpc::ChannelArguments arguments;
  // Otherwise channels to one address share a connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  for (int i = 0; i < connections; ++i) {
    channels_.push_back(OpenChannel(address, options, arguments));
    channels_.back()->GetState(/*try_to_connect=*/true);
  }
  // One that does not connect shows as failed requests.
  const gpr_timespec deadline = After(kConnectSeconds);
  for (const auto& channel : channels_) channel->WaitForConnected(deadline);
}

LoadResults LoadDriver::Run(
    const OfferedLoad& load, const Workload& workload,
    const std::function<void(const LoadResults&, double seconds)>& progress) {
  LoadResults results;
  ArrivalSchedule schedule(load);
  const int64_t planned = load.rate > 0 ? schedule.total() : 0;
  Calls calls(channels_, api_key_, load.timeout, results);
  double next_progress = kProgressSeconds;
  const auto sending = [&] { return !results.interrupted && !schedule.Ended(calls.Now()); };
  while (sending() || results.Open() > 0) {
    if (interrupted_ && !results.interrupted) {
      results.interrupted = true;
      calls.CancelAll();
    }
    int sent = 0;
    for (; sent < kSendsInATurn && sending(); ++sent) {
      const std::optional<double> start = schedule.TakeDue(calls.Now(), results.Open());
      if (!start) break;
      calls.Send(results.Start(*start, calls.Now(), planned), workload);
    }
    double wait = sent == kSendsInATurn ? 0 : kLongestWait;
    if (load.rate > 0 && sending()) wait = std::clamp(schedule.next() - calls.Now(), 0.0, wait);
    calls.Receive(wait);
    if (calls.Now() >= next_progress) {
      progress(results, calls.Now());
      next_progress += kProgressSeconds;
    }
  }
  // The quiet after the last arrival is part of the rate.
  if (!results.interrupted) results.seconds = std::max(results.seconds, schedule.span());
  return results;
}

}  // namespace bitsift
