#include "clients/cpp/loadtest/grpc_transport.h"

#include <grpcpp/completion_queue.h>

#include <list>
#include <utility>
#include <vector>

#include "bitsift/v1/inference.grpc.pb.h"
#include "clients/cpp/channel.h"

namespace bitsift {
namespace {

gpr_timespec After(double seconds) {
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_micros(static_cast<int64_t>(seconds * 1e6), GPR_TIMESPAN));
}

void AddPiece(const v1::GenerateResponse& piece, TimedReply& reply) {
  reply.pieces.push_back({SteadySeconds(), piece.token_ids_size()});
  reply.text += piece.text();
  if (piece.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) return;
  reply.finished = true;
  reply.prompt_tokens = piece.usage().prompt_tokens();
  reply.cached_tokens = piece.usage().cached_tokens();
  reply.accepted_draft_tokens = piece.usage().accepted_draft_tokens();
}

class GrpcTransport final : public LoadTransport {
 public:
  GrpcTransport(const std::vector<std::shared_ptr<grpc::Channel>>& channels, std::string api_key)
      : api_key_(std::move(api_key)) {
    for (const auto& channel : channels) stubs_.push_back(v1::Inference::NewStub(channel));
  }

  void Send(const v1::GenerateRequest& request, double timeout, OnEnd on_end) override {
    Call& call = open_.emplace_front();
    call.place = open_.begin();
    call.on_end = std::move(on_end);
    call.context.set_deadline(After(timeout));
    AddKey(api_key_, call.context);
    v1::Inference::Stub& stub = *stubs_[sent_++ % stubs_.size()];
    call.reader = stub.PrepareAsyncGenerate(&call.context, request, &queue_);
    call.reader->StartCall(&call);
  }

  void Receive(double seconds) override {
    // A call takes at least two events.
    for (int i = 0; i < 2 * kBurst; ++i) {
      void* tag = nullptr;
      bool ok = false;
      const auto event = queue_.AsyncNext(&tag, &ok, After(i == 0 ? seconds : 0));
      if (event != grpc::CompletionQueue::GOT_EVENT) return;
      Advance(*static_cast<Call*>(tag), ok);
    }
  }

  void CancelAll() override {
    for (Call& call : open_) call.context.TryCancel();
  }

 private:
  // A call has one operation pending at a time, so its address is the tag of all of them.
  struct Call {
    enum class Pending { kStart, kRead, kFinish };

    std::list<Call>::iterator place;
    Pending pending = Pending::kStart;
    OnEnd on_end;
    TimedReply reply;
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientAsyncReader<v1::GenerateResponse>> reader;
    v1::GenerateResponse piece;
    grpc::Status status;
  };

  void Advance(Call& call, bool ok) {
    if (call.pending == Call::Pending::kFinish) {
      call.on_end({FromGrpc(call.status), std::move(call.reply), SteadySeconds()});
      open_.erase(call.place);
    } else if (!ok) {
      call.pending = Call::Pending::kFinish;
      call.reader->Finish(&call.status, &call);
    } else {
      if (call.pending == Call::Pending::kRead) AddPiece(call.piece, call.reply);
      call.pending = Call::Pending::kRead;
      call.reader->Read(&call.piece, &call);
    }
  }

  const std::string api_key_;
  std::vector<std::unique_ptr<v1::Inference::Stub>> stubs_;
  size_t sent_ = 0;
  grpc::CompletionQueue queue_;
  std::list<Call> open_;
};

}  // namespace

std::unique_ptr<LoadTransport> OpenGrpcTransport(const std::string& address,
                                                 const ClientOptions& options, int connections) {
  constexpr double kConnectSeconds = 10;
  grpc::ChannelArguments arguments;
  // Otherwise channels to one address share a connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  std::vector<std::shared_ptr<grpc::Channel>> channels;
  for (int i = 0; i < connections; ++i) {
    channels.push_back(OpenChannel(address, options, arguments));
    channels.back()->GetState(/*try_to_connect=*/true);
  }
  // One that does not connect shows as failed requests.
  const gpr_timespec deadline = After(kConnectSeconds);
  for (const auto& channel : channels) channel->WaitForConnected(deadline);
  return std::make_unique<GrpcTransport>(channels, options.api_key);
}

}  // namespace bitsift
