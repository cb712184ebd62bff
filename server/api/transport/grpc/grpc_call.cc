#include "server/api/transport/grpc/grpc_call.h"

#include <grpc/grpc_security_constants.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/strings/str_replace.h"
#include "base/refusal.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/api/transport/grpc/inflate.h"

namespace bitsift::api {
namespace {

using Wire = grpc::SerializationTraits<google::protobuf::Message>;

constexpr const char* kIdHeader = "x-request-id";
constexpr const char* kReasonHeader = "x-error-reason";

std::string_view Header(const grpc::CallbackServerContext& context, const char* name) {
  const auto found = context.client_metadata().find(name);
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

std::string AuthProperty(const grpc::CallbackServerContext& context, const char* name) {
  const std::shared_ptr<const grpc::AuthContext> properties = context.auth_context();
  if (properties == nullptr) return "";
  const std::vector<grpc::string_ref> values = properties->FindPropertyValues(name);
  return values.empty() ? "" : std::string(values[0].data(), values[0].size());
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
  return WithReason(
      Invalid("the request is not a valid %s: it is malformed, or has text that is not UTF-8",
              message.GetTypeName()),
      reason::kMalformedRequest);
}

absl::Status DeserializeSmall(grpc::ByteBuffer bytes, google::protobuf::Message& message) {
  constexpr size_t kMost = serving::Dispatcher::kSmallRequestBytes;
  if (bytes.Length() > kMost) return Invalid("this request has at most %d KiB", kMost >> 10);
  RETURN_IF_ERROR(Inflate(bytes, kMost));
  return Deserialize(bytes, message);
}

serving::CallRecord StartRecord(grpc::CallbackServerContext& context, const char* method) {
  serving::CallRecord record = {.id = serving::ChooseCallId(Header(context, kIdHeader)),
                                .method = method,
                                .peer = PeerAddress(context),
                                .trace = serving::ParseTraceParent(Header(context, "traceparent"))};
  // A trailer, because clients do not retry a call that has had headers.
  context.AddTrailingMetadata(kIdHeader, record.id);
  return record;
}

absl::StatusOr<serving::Caller> IdentifyCaller(const serving::ServerState& server,
                                               const grpc::CallbackServerContext& context,
                                               serving::Right right) {
  // A browser speaks HTTP/2 only with TLS. Without it, an origin is one that a proxy has let in.
  if (AuthProperty(context, GRPC_TRANSPORT_SECURITY_TYPE_PROPERTY_NAME) ==
      GRPC_SSL_TRANSPORT_SECURITY_TYPE) {
    RETURN_IF_ERROR(server.browsers.Check(Header(context, "origin"), /*host=*/""));
  }
  const std::string certificate = AuthProperty(context, GRPC_X509_PEM_CERT_PROPERTY_NAME);
  return serving::Caller::Identify(
      *server.keys.Get(), {Header(context, "authorization"), certificate, PeerAddress(context)},
      right);
}

void PrepareRequest(serving::Dispatcher& dispatcher, serving::Dispatcher::Job job,
                    grpc::ByteBuffer& request,
                    const std::function<void(const absl::Status&)>& next) {
  job.bytes = request.Length();
  if (!IsCompressed(request)) return dispatcher.Prepare(std::move(job), next);
  // However few its bytes, they may stand for many.
  job.bytes = std::max(job.bytes, serving::Dispatcher::kSmallRequestBytes + 1);
  dispatcher.Prepare(job, [&dispatcher, job, &request, next](absl::Status status) {
    if (status.ok()) status = Inflate(request, serving::kMaxMessageBytes);
    if (!status.ok()) return next(status);
    PrepareRequest(dispatcher, job, request, next);
  });
}

grpc::Status ToGrpc(const absl::Status& status) {
  // Clients refuse trailers over 8 KiB, code and all, and a byte may travel as three.
  constexpr size_t kMaxErrorBytes = 2000;
  // The two libraries number their codes alike.
  return {static_cast<grpc::StatusCode>(status.code()),
          WholeCharacters(std::string(status.message().substr(0, kMaxErrorBytes)))};
}

void AddReasonTrailer(grpc::CallbackServerContext& context, const absl::Status& status) {
  const Refusal refusal = RefusalOf(status);
  if (!refusal.reason.empty()) context.AddTrailingMetadata(kReasonHeader, refusal.reason);
}

GrpcCallBase::GrpcCallBase(const GrpcScope& scope)
    : scope_(scope), call_(scope.server, StartRecord(scope.context, scope.method)) {}

void GrpcCallBase::Begin(serving::Right right, std::function<absl::Status()> work) {
  if (const absl::Status admitted = Admit(right); !admitted.ok()) return End(admitted);
  PrepareRequest(server().dispatcher, call_.JobOf(0), scope_.request,
                 [this, work = std::move(work)](absl::Status status) {
                   if (status.ok()) status = work();
                   if (!status.ok()) End(status);
                 });
}

absl::Status GrpcCallBase::Admit(serving::Right right) {
  ASSIGN_OR_RETURN(call_.record().caller, IdentifyCaller(server(), scope_.context, right));
  return call_.Admit([&context = scope_.context] { context.TryCancel(); });
}

absl::Status GrpcCallBase::Parse(google::protobuf::Message& message) {
  absl::Status status = Deserialize(scope_.request, message);
  scope_.request.Clear();
  return status;
}

void GrpcCallBase::End(const absl::Status& outcome) {
  const absl::Status status = server().dispatcher.Explain(outcome);
  // gRPC reports a deadline that has passed as a cancel.
  const bool is_late =
      absl::IsCancelled(status) && absl::Now() >= absl::FromChrono(scope_.context.deadline());
  call_.End(is_late ? absl::DeadlineExceededError("") : status);
  AddReasonTrailer(scope_.context, status);
  scope_.request.Clear();
  call_.StartSending(response_bytes_);
  SendStatus(ToGrpc(status));
}

}  // namespace bitsift::api
