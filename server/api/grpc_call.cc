#include "server/api/grpc_call.h"

#include <grpcpp/impl/codegen/proto_utils.h>

#include <string_view>
#include <utility>

#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/utf8.h"

namespace bitsift {
namespace {

using Wire = grpc::SerializationTraits<google::protobuf::Message>;

constexpr const char* kIdHeader = "x-request-id";

std::string_view Header(const grpc::CallbackServerContext& context, const char* name) {
  const auto found = context.client_metadata().find(name);
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

// gRPC gives a URI, such as "ipv6:%5B::1%5D:5000".
std::string PeerAddress(const grpc::CallbackServerContext& context) {
  const std::string uri = context.peer();
  return absl::StrReplaceAll(uri.substr(uri.find(':') + 1), {{"%5B", "["}, {"%5D", "]"}});
}

}  // namespace

absl::Status Serialize(const google::protobuf::Message& message, grpc::ByteBuffer& bytes) {
  bytes.Clear();
  bool owned = false;
  const grpc::Status status = Wire::Serialize(message, &bytes, &owned);
  return status.ok() ? absl::OkStatus() : absl::InternalError(status.error_message());
}

absl::Status Deserialize(grpc::ByteBuffer bytes, google::protobuf::Message& message) {
  if (Wire::Deserialize(&bytes, &message).ok()) return absl::OkStatus();
  return Invalid("the request is not a valid %s: it is malformed, or has text that is not UTF-8",
                 message.GetTypeName());
}

CallRecord StartRecord(grpc::CallbackServerContext& context, const char* method) {
  CallRecord record = {.id = ChooseCallId(Header(context, kIdHeader)),
                       .method = method,
                       .peer = PeerAddress(context)};
  // A trailer, because clients do not retry a call that has had headers.
  context.AddTrailingMetadata(kIdHeader, record.id);
  return record;
}

absl::StatusOr<int32_t> CheckKey(const Keys& keys, const grpc::CallbackServerContext& context,
                                 Right right) {
  return keys.Check(Header(context, "authorization"), right);
}

grpc::Status ToGrpc(const absl::Status& status) {
  // Clients refuse trailers over 8 KiB, code and all, and a byte may travel as three.
  constexpr size_t kMaxErrorBytes = 2000;
  // The two libraries number their codes alike.
  return {static_cast<grpc::StatusCode>(status.code()),
          WholeCharacters(std::string(status.message().substr(0, kMaxErrorBytes)))};
}

CallBase::CallBase(const CallScope& scope)
    : scope_(scope), record_(StartRecord(scope.context, scope.method)) {}

void CallBase::Begin(Right right, std::function<absl::Status()> work) {
  absl::Status accepted = Admit(right);
  if (accepted.ok()) {
    accepted = server().dispatcher.Prepare(scope_.request.Length(), [this, work = std::move(work)] {
      const absl::Status status = scope_.context.IsCancelled() ? absl::CancelledError() : work();
      if (!status.ok()) End(status);
    });
  }
  if (!accepted.ok()) End(accepted);
}

absl::Status CallBase::Admit(Right right) {
  ASSIGN_OR_RETURN(record_.key, CheckKey(server().keys, scope_.context, right));
  return server().live_calls.Admit(*this, record_.start);
}

absl::StatusOr<ModelRegistry::Lease> CallBase::FindModel(const std::string& name) {
  ASSIGN_OR_RETURN(ModelRegistry::Lease model, server().models.Find(name));
  record_.model = model->name();
  return model;
}

void CallBase::StartSending(size_t bytes) {
  server().live_calls.StartSending(*this, bytes, absl::Now());
}

void CallBase::StopSending() { server().live_calls.StopSending(*this); }

void CallBase::End(const absl::Status& status) {
  record_.code = status.code();
  // gRPC reports a deadline that has passed as a cancel.
  if (absl::IsCancelled(status) && absl::Now() >= absl::FromChrono(scope_.context.deadline())) {
    record_.code = absl::StatusCode::kDeadlineExceeded;
  }
  server().call_log.Add(record_);
  StartSending(response_bytes_);
  SendStatus(ToGrpc(status));
}

}  // namespace bitsift
