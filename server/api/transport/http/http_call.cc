#include "server/api/transport/http/http_call.h"

#include <atomic>
#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/json_fields.h"
#include "base/refusal.h"
#include "base/status.h"
#include "server/engine/request/check_request.h"

namespace bitsift::api {
namespace {

constexpr const char* kKeepAliveComment = ": keep-alive\n\n";

int HttpStatusOf(absl::StatusCode code) {
  using enum absl::StatusCode;
  switch (code) {
    case kInvalidArgument:
    case kFailedPrecondition: return 400;
    case kUnauthenticated: return 401;
    case kPermissionDenied: return 403;
    case kNotFound:
    case kUnimplemented: return 404;
    case kOutOfRange: return 413;
    case kResourceExhausted: return 429;
    case kUnavailable: return 503;
    default: return 500;
  }
}

HttpAnswer WithCallId(HttpAnswer answer, const HttpDialect& dialect, const std::string& id) {
  answer.headers.emplace_back("X-Request-Id", id);
  if (dialect.id_header != nullptr) answer.headers.emplace_back(dialect.id_header, id);
  return answer;
}

// The limit follows from the context, so a client should react as it does to a full context.
absl::Status BodyTooLarge(const absl::Status& cause) {
  // LangChain looks for these words, where the status is not 400.
  const absl::Status full = engine::PromptTooLong(
      absl::StrFormat("it exceeds the context window, and %s", cause.message()));
  return WithReason(absl::OutOfRangeError(full.message()), reason::kContextLengthExceeded);
}

HttpAnswer EventStream(std::string events) {
  // X-Accel-Buffering keeps nginx from holding the events back.
  return {.body = std::move(events),
          .content_type = "text/event-stream",
          .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}}};
}

// Whichever step is next keeps the call alive. One write is in flight at a time, and the output
// that comes meanwhile goes out together in the next.
//
// A stream's head waits for its first event or keep-alive, so that an error before then has its
// HTTP status, on which clients and load balancers retry.
class HttpCall final : public std::enable_shared_from_this<HttpCall> {
 public:
  HttpCall(serving::ServerState& server, const HttpDialect& dialect, serving::CallRecord record,
           std::shared_ptr<HttpExchange> exchange)
      : server_(server),
        dialect_(dialect),
        exchange_(std::move(exchange)),
        call_(server, std::move(record)) {}

  HttpUpload::OnGone Start(BodyHandler handler, std::string body) {
    if (const absl::Status room = call_.Admit([this] { exchange_->Close(); }); !room.ok()) {
      Fail(room);
      return nullptr;
    }
    serving::Dispatcher::Job job = call_.JobOf(body.size());
    Step(std::move(job), [this, handler, body = std::move(body)] {
      std::visit([&](auto function) { Handle(function, body); }, handler);
    });
    return [weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->call_.Cancel();
    };
  }

 private:
  void Step(serving::Dispatcher::Job job, std::function<void()> work) {
    server_.dispatcher.Prepare(std::move(job), [self = shared_from_this(),
                                                work = std::move(work)](const absl::Status& turn) {
      if (!turn.ok()) return self->Fail(turn);
      work();
    });
  }

  void Handle(Answerer answer, const std::string& body) {
    absl::StatusOr<std::string> json = answer(body, call_, server_.call_log);
    if (!json.ok()) return Fail(server_.dispatcher.Explain(json.status()));
    End(absl::OkStatus(), JsonAnswer(*std::move(json)));
  }

  void Handle(Translator translate, const std::string& body) {
    absl::StatusOr<TranslatedRequest> request = translate(body, call_, server_.call_log);
    if (!request.ok()) return Fail(request.status());
    stream_ = request->submission.stream;
    writer_ = std::move(request->writer);
    call_.Submit(std::move(request->submission), body.size(), [self = shared_from_this()] {
      if (self->stream_) self->WatchForSilence();
      self->AwaitOutput();
    });
  }

  void WatchForSilence() {
    exchange_->OnSilence([weak = weak_from_this()] {
      const auto self = weak.lock();
      if (self == nullptr) return;
      self->keep_alive_is_due_ = true;
      self->call_.Wake();
    });
  }

  void AwaitOutput() {
    call_.OnReady([self = shared_from_this()] { self->OnOutput(); });
  }

  void OnOutput() {
    if (!call_.status().ok() && !sent_head_) return Fail(call_.status());
    const auto write = [this] {
      if (stream_) return SendEvents();
      End(absl::OkStatus(), JsonAnswer(writer_->Whole(call_.Take())));
    };
    if (call_.TakeCost() <= serving::Dispatcher::kSmallRequestBytes) return write();
    // A stream that is cancelled runs on to its end, which has the usage.
    serving::Dispatcher::Job job = call_.JobOf(call_.TakeCost());
    if (stream_) job.is_cancelled = nullptr;
    job.may_be_refused = false;  // Its output is in memory either way.
    Step(std::move(job), write);
  }

  void SendEvents() {
    std::string events = writer_->Events(call_.Take());
    if (call_.finished()) {
      events += call_.status().ok() ? writer_->LastEvents() : writer_->ErrorEvents(call_.status());
      return End(call_.status(), EventStream(std::move(events)));
    }
    if (keep_alive_is_due_.exchange(false) && events.empty()) {
      events = kKeepAliveComment + writer_->KeepAliveEvents();
    }
    if (events.empty()) return AwaitOutput();
    call_.StartSending(events.size());
    HttpAnswer part = std::exchange(sent_head_, true)
                          ? HttpAnswer{.body = std::move(events)}
                          : WithCallId(EventStream(std::move(events)), dialect_, call_.record().id);
    exchange_->Send(std::move(part), /*last=*/false, [self = shared_from_this()] {
      self->call_.StopSending();
      self->AwaitOutput();
    });
  }

  void Fail(const absl::Status& error) {
    call_.Fail(error);
    End(error,
        sent_head_ ? EventStream(writer_->ErrorEvents(error)) : ErrorAnswer(dialect_, error));
  }

  void End(const absl::Status& status, HttpAnswer answer) {
    call_.End(call_.cancelled() ? absl::CancelledError() : status);
    call_.StartSending(answer.body.size());
    // The call keeps its place until the client has read the answer.
    exchange_->Send(WithCallId(std::move(answer), dialect_, call_.record().id), /*last=*/true,
                    [self = shared_from_this()] {});
  }

  serving::ServerState& server_;
  const HttpDialect& dialect_;
  const std::shared_ptr<HttpExchange> exchange_;  // outlives `call_`, whose eviction uses it
  serving::Call call_;
  std::unique_ptr<ReplyWriter> writer_;
  bool stream_ = false;
  bool sent_head_ = false;
  std::atomic<bool> keep_alive_is_due_ = false;  // set on the server's thread, outside the steps
};

}  // namespace

HttpAnswer JsonAnswer(std::string json) {
  return {.body = std::move(json), .content_type = "application/json"};
}

HttpAnswer ErrorAnswer(const HttpDialect& dialect, const absl::Status& error) {
  HttpAnswer answer = JsonAnswer(ToJsonText(dialect.error_body(error)));
  answer.status = HttpStatusOf(error.code());
  if (absl::IsUnauthenticated(error)) answer.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (absl::IsResourceExhausted(error))
    answer.headers.emplace_back("Retry-After", std::to_string(serving::RetryAfterSeconds(error)));
  return answer;
}

HttpAnswer AnswerAtOnce(serving::ServerState& server, const HttpDialect& dialect,
                        const serving::CallRecord& record, absl::StatusOr<std::string> json) {
  server.call_log.Add(record, json.status());
  return WithCallId(json.ok() ? JsonAnswer(*std::move(json)) : ErrorAnswer(dialect, json.status()),
                    dialect, record.id);
}

HttpUpload StartHttpCall(serving::ServerState& server, const HttpDialect& dialect,
                         const serving::CallRecord& record, BodyHandler handler) {
  return {.max_bytes = serving::MaxRequestBytes(server.models),
          .refuse =
              [&server, &dialect, record](const absl::Status& cause) {
                return AnswerAtOnce(server, dialect, record,
                                    absl::IsOutOfRange(cause) ? BodyTooLarge(cause) : cause);
              },
          .serve =
              [&server, &dialect, record, handler](std::string body,
                                                   std::shared_ptr<HttpExchange> exchange) {
                return std::make_shared<HttpCall>(server, dialect, record, std::move(exchange))
                    ->Start(handler, std::move(body));
              }};
}

}  // namespace bitsift::api
