#include "server/api/kserve/stream.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <atomic>
#include <deque>
#include <memory>
#include <set>
#include <utility>

#include "base/refusal.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/api/kserve/generation.h"
#include "server/api/transport/grpc/inflate.h"
#include "server/serving/calls/call.h"

namespace bitsift::api::kserve {
namespace {

// A request that is refused unread still needs its id. Clients write that among the first fields.
std::string PeekId(grpc::ByteBuffer request) {
  using Wire = google::protobuf::internal::WireFormatLite;
  constexpr int kId = inference::ModelInferRequest::kIdFieldNumber;
  grpc::ProtoBufferReader reader(&request);
  google::protobuf::io::CodedInputStream input(&reader);
  for (int field = 0; field < kId; ++field) {
    const uint32_t tag = input.ReadTag();
    if (std::string id; tag == Wire::MakeTag(kId, Wire::WIRETYPE_LENGTH_DELIMITED)) {
      return Wire::ReadString(&input, &id) && !FindInvalidUtf8(id) ? id : "";
    }
    if (!Wire::SkipField(&input, tag)) break;
  }
  return "";
}

// Reads, writes and replies overlap, so each event goes to the dispatcher's one sending thread,
// which alone touches the stream's state. Each request is a Call of its own, but the stream takes
// one place among the open calls for all of them, and only while it has any.
class Stream final : public StreamReactor,
                     public std::enable_shared_from_this<Stream>,
                     private serving::LiveCalls::Member {
 public:
  Stream(serving::ServerState& server, grpc::CallbackServerContext& context)
      : server_(server), context_(context), record_(StartRecord(context, "ModelStreamInfer")) {}

  void Start() {
    self_ = shared_from_this();
    const absl::StatusOr<serving::Caller> caller =
        IdentifyCaller(server_, context_, serving::Right::kUse);
    if (caller.ok()) {
      record_.caller = *caller;
      return Post([] {});
    }
    server_.call_log.Add(record_, caller.status());
    AddReasonTrailer(context_, caller.status());
    finished_ = true;  // before gRPC can report a cancel
    Finish(ToGrpc(caller.status()));
  }

  void OnReadDone(bool ok) override {
    if (!ok) return Post([this] { reader_ = Reader::kEnded; });
    serving::CallRecord record = record_;
    record.start = absl::Now();
    serving::Dispatcher::Job job = {
        .account = record_.caller->account(),
        .is_cancelled = [self = shared_from_this()] { return self->cancelled_.load(); }};
    PrepareRequest(server_.dispatcher, std::move(job), incoming_,
                   [this, record = std::move(record)](const absl::Status& status) {
                     const std::string id = IsCompressed(incoming_) ? "" : PeekId(incoming_);
                     const auto request = std::make_shared<StreamedRequest>(server_, record, id);
                     if (const absl::Status read = status.ok() ? Read(request) : status;
                         !read.ok()) {
                       request->call.Fail(read);
                       Deliver(request);
                     }
                   });
  }

  void OnWriteDone(bool ok) override {
    Post([this, ok] {
      writing_ = false;
      server_.live_calls.StopSending(*this);
      if (!ok) Abandon();
    });
  }

  void OnCancel() override {
    cancelled_ = true;
    Post([this] { Abandon(); });
  }

  void OnDone() override { const std::shared_ptr<Stream> last = std::move(self_); }

 private:
  enum class Reader { kPaused, kBusy, kEnded };

  // One request of the stream.
  struct StreamedRequest {
    StreamedRequest(serving::ServerState& server, const serving::CallRecord& record,
                    const std::string& id)
        : call(server, record), generation(call, /*can_stream=*/true, id) {}

    serving::Call call;
    Generation generation;
  };
  using StreamedRequestPtr = std::shared_ptr<StreamedRequest>;

  // A client that sends and never reads is not read from either, once this many requests wait.
  static constexpr size_t kMaxWaitingRequests = 512;

  void Evict() override { context_.TryCancel(); }

  void Post(std::function<void()> event) {
    server_.dispatcher.Send([self = shared_from_this(), event = std::move(event)] {
      event();
      if (!self->finished_) self->Advance();
    });
  }

  // Read and Deliver run on any thread, while the reader is busy. Unless Read fails, it delivers.
  absl::Status Read(const StreamedRequestPtr& request) {
    // A stream may outlive its key, or its key's limits.
    ASSIGN_OR_RETURN(request->call.record().caller,
                     IdentifyCaller(server_, context_, serving::Right::kUse));
    RETURN_IF_ERROR(request->call.AdmitToKey());
    RETURN_IF_ERROR(serving::CheckRequestSize(server_.models, incoming_.Length()));
    inference::ModelInferRequest message;
    RETURN_IF_ERROR(Deserialize(incoming_, message));
    const absl::Time deadline = absl::FromChrono(context_.deadline());
    ASSIGN_OR_RETURN(serving::Submission submission,
                     request->generation.Read(message, deadline, server_.call_log));
    request->call.Submit(std::move(submission), incoming_.Length(),
                         [this, request] { Deliver(request); });
    return absl::OkStatus();
  }

  void Deliver(const StreamedRequestPtr& request) {
    incoming_.Clear();  // No limit counts what an idle stream holds.
    Post([this, request] { Adopt(request); });
  }

  void Adopt(const StreamedRequestPtr& request) {
    reader_ = Reader::kPaused;
    serving::Call& call = request->call;
    if (call.status().ok() && !admitted_) {
      const absl::Status room =
          server_.live_calls.Admit(*this, absl::Now(), record_.caller->account(), record_.peer);
      admitted_ = room.ok();
      if (!admitted_) call.Fail(room);
    }
    if (abandoned_) call.Cancel();
    unanswered_.insert(request);
    AwaitOutput(request);
  }

  void AwaitOutput(const StreamedRequestPtr& request) {
    request->call.OnReady([this, self = shared_from_this(), request] {
      if (request->call.finished()) request->call.End(request->call.status());
      ready_.push_back(request);
      Advance();
    });
  }

  void Abandon() {
    abandoned_ = true;
    for (const StreamedRequestPtr& request : unanswered_) request->call.Cancel();
  }

  // A request that fails leaves the stream open.
  inference::ModelStreamInferResponse TakeResponse(const StreamedRequestPtr& request) {
    inference::ModelStreamInferResponse response;
    *response.mutable_infer_response() = request->generation.TakeResponse();
    if (const absl::Status& status = request->call.status(); !status.ok()) {
      if (const Refusal refusal = RefusalOf(status); !refusal.reason.empty()) {
        (*response.mutable_infer_response()->mutable_parameters())["error_reason"].set_string_param(
            refusal.reason);
      }
      response.set_error_message(WholeCharacters(std::string(status.message())));
    }
    return response;
  }

  // A request gets no more output until its turn to be written, so what a slow reader has not read
  // stays in the replies, where --max-unread-kb bounds it.
  void WriteNext() {
    const StreamedRequestPtr request = std::move(ready_.front());
    ready_.pop_front();
    const absl::Status serialized = Serialize(TakeResponse(request), response_);
    if (request->call.finished()) {
      unanswered_.erase(request);
    } else {
      AwaitOutput(request);
    }
    if (abandoned_) return;
    if (!serialized.ok()) return Evict();
    writing_ = true;
    server_.live_calls.StartSending(*this, response_.Length(), absl::Now());
    StartWrite(&response_);
  }

  void Advance() {
    while (!writing_ && !ready_.empty()) WriteNext();
    const bool is_full = writing_ && unanswered_.size() >= kMaxWaitingRequests;
    if (reader_ == Reader::kPaused && !is_full) {
      reader_ = abandoned_ ? Reader::kEnded : Reader::kBusy;
      if (!abandoned_) StartRead(&incoming_);
    }
    if (writing_ || !unanswered_.empty()) return;
    // Clients keep a stream open between requests, and that must not hold up a server that stops.
    if (std::exchange(admitted_, false)) server_.live_calls.Remove(*this);
    if (reader_ != Reader::kEnded) return;
    finished_ = true;
    Finish(abandoned_ ? grpc::Status::CANCELLED : grpc::Status::OK);
  }

  serving::ServerState& server_;
  grpc::CallbackServerContext& context_;  // gRPC keeps it until the call is done
  serving::CallRecord record_;
  std::shared_ptr<Stream> self_;  // keeps the stream alive until then

  std::atomic<bool> cancelled_ = false;  // for the threads that prepare its requests

  Reader reader_ = Reader::kPaused;
  grpc::ByteBuffer incoming_;
  std::set<StreamedRequestPtr> unanswered_;  // until the last response of each has been taken
  std::deque<StreamedRequestPtr> ready_;     // those of them that have a response to write
  bool admitted_ = false;

  grpc::ByteBuffer response_;
  bool writing_ = false;
  bool abandoned_ = false;
  bool finished_ = false;
};

}  // namespace

StreamReactor* StartStream(serving::ServerState& server, grpc::CallbackServerContext& context) {
  const auto stream = std::make_shared<Stream>(server, context);
  stream->Start();
  return stream.get();
}

}  // namespace bitsift::api::kserve
