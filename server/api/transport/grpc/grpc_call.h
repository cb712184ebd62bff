// How a Call travels over gRPC: its key and id, its request's bytes, and its status.
//
// Each call is one chain of steps, in which a step starts the next, on whatever thread, and then
// touches the call no more. Only the last step calls End, after which gRPC deletes the call. A
// cancel ends nothing itself: it only hurries the chain, so it cannot race with completion.
//
// Messages come and go as bytes. gRPC would parse even the largest on one of its own few threads,
// and answer one that is malformed with UNIMPLEMENTED and no word of why.
#pragma once

#include <google/protobuf/message.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include <functional>
#include <string>

#include "server/serving/calls/call.h"

namespace bitsift::api {

// gRPC keeps the context until the call is done.
struct GrpcScope {
  serving::ServerState& server;
  grpc::CallbackServerContext& context;
  grpc::ByteBuffer request;  // A copy shares its bytes.
  const char* method;
};

absl::Status Serialize(const google::protobuf::Message& message, grpc::ByteBuffer& bytes);
absl::Status Deserialize(grpc::ByteBuffer bytes, google::protobuf::Message& message);
// As Deserialize, for calls that need no key. It also inflates, and refuses what is too large for
// gRPC's threads.
absl::Status DeserializeSmall(grpc::ByteBuffer bytes, google::protobuf::Message& message);

// The record of a call that starts now. The client gets its id.
serving::CallRecord StartRecord(grpc::CallbackServerContext& context, const char* method);
absl::StatusOr<serving::Caller> IdentifyCaller(const serving::ServerState& server,
                                               const grpc::CallbackServerContext& context,
                                               serving::Right right);

// Inflates a request if need be, and calls `next` as Dispatcher::Prepare does for a job of its
// size. `request` must live until then.
void PrepareRequest(serving::Dispatcher& dispatcher, serving::Dispatcher::Job job,
                    grpc::ByteBuffer& request,
                    const std::function<void(const absl::Status&)>& next);

grpc::Status ToGrpc(const absl::Status& status);
// Tells the client why its call was refused, if it was.
void AddReasonTrailer(grpc::CallbackServerContext& context, const absl::Status& status);

// The part of a call that does not depend on how it replies.
class GrpcCallBase {
 public:
  GrpcCallBase(const GrpcCallBase&) = delete;
  GrpcCallBase& operator=(const GrpcCallBase&) = delete;

 protected:
  explicit GrpcCallBase(const GrpcScope& scope);
  virtual ~GrpcCallBase() = default;

  serving::ServerState& server() const { return scope_.server; }
  const GrpcScope& scope() const { return scope_; }
  serving::Call& call() { return call_; }

  // The first step. If the caller lacks the right, or `work` fails, the call ends; otherwise `work`
  // has started the next step.
  void Begin(serving::Right right, std::function<absl::Status()> work);

  // Lets go of the request's bytes, which no limit counts once they are inflated.
  absl::Status Parse(google::protobuf::Message& message);

  void End(const absl::Status& outcome);

  // Ends a unary call with its answer, or the error in its place.
  template <typename Message>
  void End(const absl::StatusOr<Message>& answer, grpc::ByteBuffer& response) {
    const absl::Status status = answer.ok() ? Serialize(*answer, response) : answer.status();
    response_bytes_ = response.Length();
    End(status);
  }

 private:
  virtual void SendStatus(const grpc::Status& status) = 0;

  absl::Status Admit(serving::Right right);

  GrpcScope scope_;
  serving::Call call_;
  size_t response_bytes_ = 0;
};

template <typename Reactor>
class GrpcCall : public Reactor, public GrpcCallBase {
 public:
  explicit GrpcCall(const GrpcScope& scope) : GrpcCallBase(scope) {}

  // The client has cancelled or gone, or the deadline has passed.
  void OnCancel() final { call().Cancel(); }
  void OnDone() final { delete this; }

 private:
  void SendStatus(const grpc::Status& status) final { this->Finish(status); }
};

}  // namespace bitsift::api
