#include "server/api/openai/completion_call.h"

#include <memory>
#include <optional>
#include <utility>

#include "base/refusal.h"
#include "base/status.h"
#include "server/api/openai/answers.h"
#include "server/api/openai/response.h"
#include "server/engine/request/check_request.h"
#include "server/serving/calls/call.h"

namespace bitsift::api::openai {
namespace {

constexpr const char* kRequestIdHeader = "X-Request-Id";

// The limit follows from the context, so a client should react as it does to a full context.
absl::Status BodyTooLarge(const absl::Status& cause) {
  // LangChain looks for these words, where the status is not 400.
  const absl::Status full = engine::PromptTooLong(
      absl::StrFormat("it exceeds the context window, and %s", cause.message()));
  return WithReason(absl::OutOfRangeError(full.message()), reason::kContextLengthExceeded);
}

// Carries a Call over HTTP. Whichever step is next keeps it alive. One write is in flight at a
// time, and the output that comes meanwhile goes out together in the next.
class CompletionCall final : public std::enable_shared_from_this<CompletionCall> {
 public:
  CompletionCall(serving::ServerState& server, serving::CallRecord record,
                 std::shared_ptr<HttpExchange> exchange)
      : server_(server), exchange_(std::move(exchange)), call_(server, std::move(record)) {}

  HttpUpload::OnGone Start(Endpoint endpoint, std::string body) {
    if (const absl::Status room = call_.Admit([this] { exchange_->Close(); }); !room.ok()) {
      Fail(room);
      return nullptr;
    }
    const size_t bytes = body.size();
    Step(bytes, [this, endpoint, body = std::move(body)] { Submit(endpoint, body); });
    return [weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->call_.Cancel();
    };
  }

 private:
  // Runs the next step where Dispatcher::Prepare puts work of this cost.
  void Step(size_t cost, std::function<void()> work) {
    const absl::Status taken = server_.dispatcher.Prepare(
        cost, [self = shared_from_this(), work = std::move(work)] { work(); });
    if (!taken.ok()) Fail(taken);
  }

  void Submit(Endpoint endpoint, const std::string& body) {
    absl::StatusOr<CompletionRequest> request =
        CompletionRequest::Parse(endpoint, body, server_.call_log);
    if (!request.ok()) return Fail(request.status());
    stream_ = request->stream;
    writer_.emplace(*request, call_);
    call_.Submit(*std::move(request), body.size(),
                 [self = shared_from_this()] { self->AwaitOutput(); });
  }

  void AwaitOutput() {
    call_.OnReady([self = shared_from_this()] { self->OnOutput(); });
  }

  void OnOutput() {
    if (!call_.status().ok() && !sent_head_) return Fail(call_.status());
    Step(call_.TakeCost(), [this] {
      if (stream_) return SendEvents();
      End(absl::OkStatus(), writer_->Whole(call_.Take()));
    });
  }

  void SendEvents() {
    HttpAnswer events = {.body = writer_->Events(call_.Take())};
    if (!sent_head_) {
      events.content_type = "text/event-stream";
      // X-Accel-Buffering keeps nginx from holding the events back.
      events.headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}};
    }
    if (call_.finished()) {
      events.body += call_.status().ok() ? writer_->LastEvents() : ErrorEvents(call_.status());
      return End(call_.status(), std::move(events));
    }
    if (events.body.empty()) return AwaitOutput();
    if (!std::exchange(sent_head_, true)) {
      events.headers.emplace_back(kRequestIdHeader, call_.record().id);
    }
    call_.StartSending(events.body.size());
    exchange_->Send(std::move(events), /*last=*/false, [self = shared_from_this()] {
      self->call_.StopSending();
      self->AwaitOutput();
    });
  }

  void Fail(const absl::Status& error) {
    call_.Fail(error);
    End(error, sent_head_ ? HttpAnswer{.body = ErrorEvents(error)} : ErrorAnswer(error));
  }

  void End(const absl::Status& status, HttpAnswer answer) {
    call_.End(call_.cancelled() ? absl::CancelledError() : status);
    answer.headers.emplace_back(kRequestIdHeader, call_.record().id);
    call_.StartSending(answer.body.size());
    // The call keeps its place until the client has read the answer.
    exchange_->Send(std::move(answer), /*last=*/true, [self = shared_from_this()] {});
  }

  serving::ServerState& server_;
  const std::shared_ptr<HttpExchange> exchange_;  // outlives `call_`, whose eviction uses it
  serving::Call call_;
  std::optional<ResponseWriter> writer_;
  bool stream_ = false;
  bool sent_head_ = false;
};

}  // namespace

serving::CallRecord StartRecord(const HttpRequestHead& request, const char* method) {
  return {.id = serving::ChooseCallId(request.request_id), .method = method, .peer = request.peer};
}

HttpAnswer EndCall(serving::ServerState& server, const serving::CallRecord& record,
                   const absl::Status& status, HttpAnswer answer) {
  server.call_log.Add(record, status);
  answer.headers.emplace_back(kRequestIdHeader, record.id);
  return answer;
}

HttpUpload StartCompletion(serving::ServerState& server, Endpoint endpoint,
                           const serving::CallRecord& record) {
  return {
      .max_bytes = serving::MaxRequestBytes(server.models),
      .refuse =
          [&server, record](const absl::Status& cause) {
            const absl::Status error = absl::IsOutOfRange(cause) ? BodyTooLarge(cause) : cause;
            return EndCall(server, record, error, ErrorAnswer(error));
          },
      .serve =
          [&server, endpoint, record](std::string body, std::shared_ptr<HttpExchange> exchange) {
            return std::make_shared<CompletionCall>(server, record, std::move(exchange))
                ->Start(endpoint, std::move(body));
          }};
}

}  // namespace bitsift::api::openai
