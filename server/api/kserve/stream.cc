#include "server/api/kserve/stream.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "base/refusal.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/api/kserve/generation.h"
#include "server/api/transport/grpc/inflate.h"
#include "server/engine/reply/reply_group.h"
#include "server/serving/calls/request_size.h"

namespace bitsift::kserve {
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
// which alone touches the stream's state. Each request is logged as a call of its own.
class Stream final : public StreamReactor,
                     public std::enable_shared_from_this<Stream>,
                     private LiveCalls::Member {
 public:
  Stream(ServerState& server, grpc::CallbackServerContext& context)
      : server_(server), context_(context), record_(StartRecord(context, "ModelStreamInfer")) {}

  void Start() {
    self_ = shared_from_this();
    const absl::StatusOr<Caller> caller = IdentifyCaller(server_, context_, Right::kUse);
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
    CallRecord record = record_;
    record.start = absl::Now();
    PrepareRequest(server_.dispatcher, request_,
                   [this, record = std::move(record)](const absl::Status& status) {
                     const std::string id = IsCompressed(request_) ? "" : PeekId(request_);
                     const auto arrival =
                         std::make_shared<Arrival>(Arrival{{record, /*can_stream=*/true, id}});
                     status.ok() ? Read(arrival) : Deliver(arrival, status);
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
    Post([this] { Abandon(); });
  }

  void OnDone() override { const std::shared_ptr<Stream> last = std::move(self_); }

 private:
  enum class Reader { kPaused, kBusy, kEnded };

  struct Arrival {
    Generation generation;
    absl::StatusOr<std::vector<Reply>> replies = std::vector<Reply>();
  };

  // A client that sends and never reads is not read from either, once this many requests wait.
  static constexpr size_t kMaxWaitingRequests = 512;

  void Evict() override { context_.TryCancel(); }

  void Post(std::function<void()> event) {
    server_.dispatcher.Send([self = shared_from_this(), event = std::move(event)] {
      event();
      if (!self->finished_) self->Advance();
    });
  }

  // These two run on any thread, while the reader is busy. Each passes the arrival on.
  void Read(const std::shared_ptr<Arrival>& arrival) {
    inference::ModelInferRequest message;
    absl::Status status = CheckRequestSize(server_.models, request_.Length());
    if (status.ok()) status = Deserialize(request_, message);
    if (!status.ok()) return Deliver(arrival, status);
    const auto cost =
        arrival->generation.Read(message, absl::FromChrono(context_.deadline()), server_.call_log);
    if (!cost.ok()) return Deliver(arrival, cost.status());
    status = server_.dispatcher.Prepare(
        *cost, [this, arrival] { Deliver(arrival, arrival->generation.Submit(server_.models)); });
    if (!status.ok()) Deliver(arrival, status);
  }

  void Deliver(const std::shared_ptr<Arrival>& arrival,
               absl::StatusOr<std::vector<Reply>> replies) {
    request_.Clear();  // No limit counts what an idle stream holds.
    arrival->replies = std::move(replies);
    Post([this, arrival] { Adopt(*arrival); });
  }

  void Adopt(Arrival& arrival) {
    reader_ = Reader::kPaused;
    absl::Status status = arrival.replies.status();
    if (status.ok() && !admitted_) status = server_.live_calls.Admit(*this, absl::Now());
    if (!status.ok()) {
      arrival.generation.Refuse(status);
      return Conclude(arrival.generation);
    }
    admitted_ = true;
    const int64_t number = next_number_++;
    generations_.emplace(number, std::move(arrival.generation));
    ReplyGroup::Key key = number * kMaxChoices;
    for (Reply& reply : *arrival.replies) replies_.Add(key++, std::move(reply));
  }

  void Abandon() {
    abandoned_ = true;
    replies_.Cancel();
  }

  // A request that fails leaves the stream open.
  void Conclude(Generation& generation) {
    const absl::Status& status = generation.status();
    server_.call_log.Add(generation.record(), status);
    inference::ModelStreamInferResponse& response = outbox_.emplace_back();
    *response.mutable_infer_response() = generation.TakeResponse();
    if (status.ok()) return;
    if (const Refusal refusal = RefusalOf(status); !refusal.reason.empty()) {
      (*response.mutable_infer_response()->mutable_parameters())["error_reason"].set_string_param(
          refusal.reason);
    }
    response.set_error_message(WholeCharacters(std::string(status.message())));
  }

  void Collect() {
    std::set<int64_t> changed;
    for (auto& [key, part] : replies_.Take()) {
      generations_.at(key / kMaxChoices).Add(key % kMaxChoices, part);
      changed.insert(key / kMaxChoices);
    }
    for (const int64_t number : changed) {
      Generation& generation = generations_.at(number);
      if (generation.finished()) {
        Conclude(generation);
        generations_.erase(number);
      } else if (generation.streams() && generation.status().ok()) {
        *outbox_.emplace_back().mutable_infer_response() = generation.TakeResponse();
      }
    }
  }

  void WriteNext() {
    if (outbox_.empty()) Collect();
    if (abandoned_) outbox_.clear();
    if (outbox_.empty()) return;
    if (!Serialize(outbox_.front(), response_).ok()) return Evict();
    outbox_.pop_front();
    writing_ = true;
    server_.live_calls.StartSending(*this, response_.Length(), absl::Now());
    StartWrite(&response_);
  }

  void Advance() {
    if (!writing_) WriteNext();
    const bool is_full = writing_ && generations_.size() + outbox_.size() >= kMaxWaitingRequests;
    if (reader_ == Reader::kPaused && !is_full) {
      reader_ = abandoned_ ? Reader::kEnded : Reader::kBusy;
      if (!abandoned_) StartRead(&request_);
    }
    if (writing_) return;
    if (!generations_.empty()) return AwaitOutput();
    // Clients keep a stream open between requests, and that must not hold up a server that stops.
    if (std::exchange(admitted_, false)) server_.live_calls.Remove(*this);
    if (reader_ != Reader::kEnded) return;
    finished_ = true;
    Finish(abandoned_ ? grpc::Status::CANCELLED : grpc::Status::OK);
  }

  void AwaitOutput() {
    if (std::exchange(awaiting_, true)) return;
    replies_.OnReady([weak = weak_from_this()] {
      if (const auto self = weak.lock())
        self->Post([&stream = *self] { stream.awaiting_ = false; });
    });
  }

  ServerState& server_;
  grpc::CallbackServerContext& context_;  // gRPC keeps it until the call is done
  CallRecord record_;
  std::shared_ptr<Stream> self_;  // as long as that

  Reader reader_ = Reader::kPaused;
  grpc::ByteBuffer request_;
  int64_t next_number_ = 0;
  std::map<int64_t, Generation> generations_;
  ReplyGroup replies_;  // by a generation's number times kMaxChoices, plus the choice
  bool awaiting_ = false;
  bool admitted_ = false;

  std::deque<inference::ModelStreamInferResponse> outbox_;
  grpc::ByteBuffer response_;
  bool writing_ = false;
  bool abandoned_ = false;
  bool finished_ = false;
};

}  // namespace

StreamReactor* StartStream(ServerState& server, grpc::CallbackServerContext& context) {
  const auto stream = std::make_shared<Stream>(server, context);
  stream->Start();
  return stream.get();
}

}  // namespace bitsift::kserve
