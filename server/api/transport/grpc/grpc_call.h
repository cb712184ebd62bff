// What every gRPC call has in common: admission, its key, its line in the log, and its end.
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

#include "server/serving/server_state.h"

namespace bitsift {

// gRPC keeps the context until the call is done.
struct CallScope {
  ServerState& server;
  grpc::CallbackServerContext& context;
  grpc::ByteBuffer request;  // A copy shares its bytes.
  const char* method;
};

absl::Status Serialize(const google::protobuf::Message& message, grpc::ByteBuffer& bytes);
absl::Status Deserialize(grpc::ByteBuffer bytes, google::protobuf::Message& message);
// For calls that need no key. It inflates too, and refuses what is too large for gRPC's threads.
absl::Status DeserializeSmall(grpc::ByteBuffer bytes, google::protobuf::Message& message);

// The record of a call that starts now. The client gets its id.
CallRecord StartRecord(grpc::CallbackServerContext& context, const char* method);
absl::StatusOr<Caller> IdentifyCaller(const ServerState& server,
                                      const grpc::CallbackServerContext& context, Right right);

// Inflates a request if need be, and calls `next` where Dispatcher::Prepare puts work of its size.
// If either fails, `next` gets the error. `request` must live until then.
void PrepareRequest(Dispatcher& dispatcher, grpc::ByteBuffer& request,
                    const std::function<void(const absl::Status&)>& next);

grpc::Status ToGrpc(const absl::Status& status);
// Tells the client why its call was refused, if it was.
void AddReasonTrailer(grpc::CallbackServerContext& context, const absl::Status& status);

// The part of a call that does not depend on how it replies.
class CallBase : private LiveCalls::Member {
 public:
  CallBase(const CallBase&) = delete;
  CallBase& operator=(const CallBase&) = delete;

 protected:
  explicit CallBase(const CallScope& scope);
  virtual ~CallBase() = default;

  ServerState& server() const { return scope_.server; }
  const CallScope& scope() const { return scope_; }
  CallRecord& record() { return record_; }

  // The first step. If the caller lacks the right, or `work` fails, the call ends; otherwise `work`
  // has started the next step.
  void Begin(Right right, std::function<absl::Status()> work);

  // Lets go of the request's bytes, which no limit counts once they are inflated.
  absl::Status Parse(google::protobuf::Message& message);
  absl::StatusOr<ModelRegistry::Lease> FindModel(const std::string& name);

  // To be called around a write, which takes as long as the client likes.
  void StartSending(size_t bytes);
  void StopSending();

  void End(const absl::Status& status);

  // Comes before the destructors, during which an eviction would find half a call.
  void Leave() { server().live_calls.Remove(*this); }

  // Ends a unary call with its answer, or the error in its place.
  template <typename Message>
  void End(const absl::StatusOr<Message>& answer, grpc::ByteBuffer& response) {
    const absl::Status status = answer.ok() ? Serialize(*answer, response) : answer.status();
    response_bytes_ = response.Length();
    End(status);
  }

 private:
  virtual void SendStatus(const grpc::Status& status) = 0;
  void Evict() final { scope_.context.TryCancel(); }

  absl::Status Admit(Right right);

  CallScope scope_;
  CallRecord record_;
  size_t response_bytes_ = 0;
};

template <typename Reactor>
class Call : public Reactor, public CallBase {
 public:
  explicit Call(const CallScope& scope) : CallBase(scope) {}

  void OnDone() final {
    Leave();
    delete this;
  }

 private:
  void SendStatus(const grpc::Status& status) final { this->Finish(status); }
};

}  // namespace bitsift
