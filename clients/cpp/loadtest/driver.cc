#include "clients/cpp/loadtest/driver.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <memory>
#include <utility>

#include "absl/strings/str_format.h"

namespace bitsift {
namespace {

constexpr double kProgressSeconds = 10;
constexpr double kLongestWait = 0.05;  // before an interruption is noticed

// One run. Its times are seconds since its start.
class LoadRun {
 public:
  LoadRun(const OfferedLoad& load, const Workload& workload, LoadTransport& transport)
      : load_(load), workload_(workload), transport_(transport), schedule_(load) {}

  double Now() const { return SteadySeconds() - start_; }
  const LoadResults& results() const { return results_; }
  bool Ended() const { return !Arriving() && pausing_.empty() && results_.Open() == 0; }

  void Interrupt() {
    if (std::exchange(results_.interrupted, true)) return;
    pausing_.clear();
    transport_.CancelAll();
  }

  // Sends what is due, and then receives until more is.
  void SendAndReceive() {
    int sent = 0;
    while (sent < LoadTransport::kBurst && (SendNextTurn() || SendArrival())) ++sent;
    double wait = sent == LoadTransport::kBurst ? 0 : kLongestWait;
    if (load_.rate > 0 && Arriving()) wait = std::min(wait, schedule_.next() - Now());
    if (!pausing_.empty()) wait = std::min(wait, pausing_.front().until - Now());
    transport_.Receive(std::max(wait, 0.0));
  }

  LoadResults Finish() && {
    // The quiet after the last arrival is part of the rate.
    if (!results_.interrupted) results_.seconds = std::max(results_.seconds, schedule_.span());
    return std::move(results_);
  }

 private:
  using Chat = std::shared_ptr<Conversation>;

  struct Pause {
    double until = 0;
    Chat chat;
  };

  bool Arriving() const { return !results_.interrupted && !schedule_.Ended(Now()); }

  bool SendArrival() {
    if (!Arriving()) return false;
    const std::optional<double> start =
        schedule_.TakeDue(Now(), results_.Open() + std::ssize(pausing_));
    if (!start) return false;
    const int64_t planned = load_.rate > 0 ? schedule_.total() : 0;
    Send(results_.Start(*start, Now(), planned), std::make_shared<Conversation>(workload_()));
    return true;
  }

  bool SendNextTurn() {
    if (pausing_.empty() || pausing_.front().until > Now()) return false;
    const auto& [until, chat] = pausing_.front();
    if (until < last_start_) Send(results_.StartLaterTurn(until, Now()), chat);
    pausing_.pop_front();
    return true;
  }

  void Send(RequestTrace trace, const Chat& chat) {
    const double time_left = trace.start + load_.timeout - Now();
    // The results count this request as open already.
    if (time_left <= 0 || results_.Open() > transport_.MaxOpen()) {
      const std::string cause =
          time_left <= 0 ? "the generator was behind by more than --timeout"
                         : absl::StrFormat("%d requests were open", transport_.MaxOpen());
      results_.End(trace, absl::AbortedError("not sent, as " + cause), Now());
      return;
    }
    if (chat->request().ignore_eos()) trace.wanted_tokens = chat->request().max_tokens();
    transport_.Send(chat->request(), time_left, [this, trace, chat](const RequestOutcome& outcome) {
      Record(trace, outcome);
      if (outcome.status.ok() && outcome.reply.finished) GoOn(chat, outcome);
    });
  }

  void Record(RequestTrace trace, const RequestOutcome& outcome) {
    const TimedReply& reply = outcome.reply;
    for (const auto [time, tokens] : reply.pieces) results_.AddTokens(trace, tokens, time - start_);
    trace.prompt_tokens = reply.prompt_tokens;
    trace.cached_tokens = reply.cached_tokens;
    trace.accepted_draft_tokens = reply.accepted_draft_tokens;
    trace.finished = reply.finished;
    trace.guessed_tokens = reply.guessed_tokens;
    trace.http_status = outcome.http_status;
    if (outcome.resent) ++results_.resent;
    results_.End(trace, outcome.status, outcome.end - start_);
  }

  void GoOn(const Chat& chat, const RequestOutcome& outcome) {
    const double until = outcome.end - start_ + load_.think_time;
    if (!chat->Advance(outcome.reply.text)) {
      ++results_.completed_chats;
    } else if (!results_.interrupted) {
      // A chat whose next turn is too late keeps its place, or a new chat would start too soon.
      pausing_.push_back({std::min(until, last_start_), chat});
    }
  }

  const OfferedLoad& load_;
  const Workload& workload_;
  LoadTransport& transport_;
  const double last_start_ = load_.duration > 0 ? load_.duration
                                                : std::numeric_limits<double>::infinity();
  ArrivalSchedule schedule_;
  LoadResults results_;
  std::deque<Pause> pausing_;  // in order, since all pauses have one length
  const double start_ = SteadySeconds();
};

}  // namespace

LoadResults LoadDriver::Run(
    const OfferedLoad& load, const Workload& workload,
    const std::function<void(const LoadResults&, double seconds)>& progress) {
  LoadRun run(load, workload, transport_);
  double next_progress = kProgressSeconds;
  while (!run.Ended()) {
    if (interrupted_) run.Interrupt();
    run.SendAndReceive();
    if (run.Now() >= next_progress) {
      progress(run.results(), run.Now());
      next_progress += kProgressSeconds;
    }
  }
  return std::move(run).Finish();
}

}  // namespace bitsift
