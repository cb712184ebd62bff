#include "server/api/openai/completion_call.h"

#include <atomic>
#include <memory>
#include <utility>

#include "base/refusal.h"
#include "base/status.h"
#include "server/api/json/json_settings.h"
#include "server/api/openai/answers.h"
#include "server/api/openai/response.h"
#include "server/engine/reply/reply_group.h"
#include "server/engine/request/check_request.h"
#include "server/serving/calls/request_size.h"

namespace bitsift::openai {
namespace {

constexpr const char* kRequestIdHeader = "X-Request-Id";

// The limit follows from the context, so a client should do what it does when that is full.
absl::Status BodyTooLarge(const absl::Status& cause) {
  // LangChain looks for these words, where the status is not 400.
  const absl::Status full =
      PromptTooLong(absl::StrFormat("it exceeds the context window, and %s", cause.message()));
  return WithReason(absl::OutOfRangeError(full.message()), reason::kContextLengthExceeded);
}

// One chain of steps, as a gRPC call is, and whichever step is next keeps it alive. One part is
// being sent at a time; what comes meanwhile waits in the replies.
class CompletionCall final : public std::enable_shared_from_this<CompletionCall>,
                             private LiveCalls::Member {
 public:
  CompletionCall(ServerState& server, Endpoint endpoint, CallRecord record)
      : server_(server), endpoint_(endpoint), record_(std::move(record)) {}

  ~CompletionCall() { server_.live_calls.Remove(*this); }

  HttpUpload::OnGone Start(std::string body, std::shared_ptr<HttpExchange> exchange) {
    exchange_ = std::move(exchange);
    if (const absl::Status room = server_.live_calls.Admit(*this, absl::Now()); !room.ok()) {
      Fail(room);
      return nullptr;
    }
    const size_t bytes = body.size();
    Step(bytes, [this, body = std::move(body)] { return Parse(body); });
    return [weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->OnGone();
    };
  }

 private:
  void Evict() override { exchange_->Close(); }

  void OnGone() {
    gone_ = true;
    replies_.Cancel();
  }

  // Runs work whose cost is like that of tokenizing `bytes`. Unless it fails, it starts the next.
  void Step(size_t bytes, std::function<absl::Status()> work) {
    const absl::Status taken = server_.dispatcher.Prepare(
        std::min(bytes, kMaxMessageBytes), [self = shared_from_this(), work = std::move(work)] {
          if (const absl::Status status = work(); !status.ok()) self->Fail(status);
        });
    if (!taken.ok()) Fail(taken);
  }

  absl::Status Parse(const std::string& body) {
    ASSIGN_OR_RETURN(CompletionRequest request,
                     CompletionRequest::Parse(endpoint_, body, server_.call_log));
    const size_t cost = request.Cost(body.size());
    Step(cost, [this, request = std::move(request)] { return Run(request); });
    return absl::OkStatus();
  }

  absl::Status Run(const CompletionRequest& request) {
    if (gone_) return absl::CancelledError();
    ASSIGN_OR_RETURN(const ModelRegistry::Lease model, server_.models.Find(request.model));
    record_.model = model->name();
    ASSIGN_OR_RETURN(std::vector<Reply> replies, Submit(model->engine(), record_.caller, request));
    stream_ = request.stream;
    writer_.emplace(request, *model, record_.id);
    held_.resize(replies.size());
    for (size_t i = 0; i < replies.size(); ++i) replies_.Add(i, std::move(replies[i]));
    AwaitOutput();
    return absl::OkStatus();
  }

  void AwaitOutput() {
    replies_.OnReady([self = shared_from_this()] {
      self->server_.dispatcher.Send([self] { self->OnOutput(); });
    });
  }

  void OnOutput() {
    for (auto& [choice, part] : replies_.Take()) {
      if (!part.token_ids.empty() && !record_.first_token) record_.first_token = absl::Now();
      if (part.finished) writer_->Count(choice, part.usage);
      ending_.Update(part.status);
      held_logprobs_ += CountLogprobs(part);
      held_[choice].Append(part);
    }
    if (const absl::Status fits = CheckHeldLogprobs(held_logprobs_); !fits.ok()) {
      ending_.Update(fits);
      std::ranges::fill(held_, Output());
    }
    // The log still wants the usage, which comes with the replies' ends.
    if (!ending_.ok()) replies_.Cancel();
    const bool last = replies_.empty();
    if (!last && (!stream_ || !ending_.ok())) return AwaitOutput();
    if (last) record_.usage = writer_->usage();
    if (!ending_.ok() && !sent_head_) return Fail(ending_);
    constexpr size_t kBytesLikeALogprob = 64;
    Step(kBytesLikeALogprob * std::exchange(held_logprobs_, 0), [this, last] {
      stream_ ? SendEvents(last) : End(absl::OkStatus(), writer_->Whole(held_));
      return absl::OkStatus();
    });
  }

  void SendEvents(bool last) {
    HttpAnswer events = {.content_type = "text/event-stream",
                         // The second keeps nginx from holding the events back.
                         .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}}};
    for (int choice = 0; choice < std::ssize(held_); ++choice) {
      const Output part = std::exchange(held_[choice], {});
      if (part.finished || !part.token_ids.empty()) events.body += writer_->Event(choice, part);
    }
    if (last) {
      events.body += ending_.ok() ? writer_->LastEvents() : ErrorEvents(ending_);
      return End(ending_, std::move(events));
    }
    if (events.body.empty()) return AwaitOutput();
    events.headers.emplace_back(kRequestIdHeader, record_.id);
    sent_head_ = true;
    server_.live_calls.StartSending(*this, events.body.size(), absl::Now());
    exchange_->Send(std::move(events), /*last=*/false, [self = shared_from_this()] {
      self->server_.live_calls.StopSending(*self);
      self->AwaitOutput();
    });
  }

  void Fail(const absl::Status& error) {
    replies_.Cancel();
    End(error, sent_head_ ? HttpAnswer{.body = ErrorEvents(error)} : ErrorAnswer(error));
  }

  void End(const absl::Status& status, HttpAnswer answer) {
    server_.live_calls.StartSending(*this, answer.body.size(), absl::Now());
    exchange_->Send(
        EndCall(server_, record_, gone_ ? absl::CancelledError() : status, std::move(answer)),
        /*last=*/true, [self = shared_from_this()] {});
  }

  ServerState& server_;
  const Endpoint endpoint_;
  CallRecord record_;
  std::shared_ptr<HttpExchange> exchange_;
  std::atomic<bool> gone_ = false;
  ReplyGroup replies_;

  bool stream_ = false;
  std::optional<ResponseWriter> writer_;
  std::vector<Output> held_;  // for each choice, what has yet to be sent
  size_t held_logprobs_ = 0;
  bool sent_head_ = false;
  absl::Status ending_;
};

}  // namespace

CallRecord StartRecord(const HttpCall& request, const char* method) {
  return {.id = ChooseCallId(request.request_id), .method = method, .peer = request.peer};
}

HttpAnswer EndCall(ServerState& server, const CallRecord& record, const absl::Status& status,
                   HttpAnswer answer) {
  server.call_log.Add(record, status);
  answer.headers.emplace_back(kRequestIdHeader, record.id);
  return answer;
}

HttpUpload StartCompletion(ServerState& server, Endpoint endpoint, const CallRecord& record) {
  return {
      .max_bytes = MaxRequestBytes(server.models),
      .refuse =
          [&server, record](const absl::Status& cause) {
            const absl::Status error = absl::IsOutOfRange(cause) ? BodyTooLarge(cause) : cause;
            return EndCall(server, record, error, ErrorAnswer(error));
          },
      .serve =
          [&server, endpoint, record](std::string body, std::shared_ptr<HttpExchange> exchange) {
            return std::make_shared<CompletionCall>(server, endpoint, record)
                ->Start(std::move(body), std::move(exchange));
          }};
}

}  // namespace bitsift::openai
