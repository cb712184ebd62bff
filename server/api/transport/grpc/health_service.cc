#include "server/api/transport/grpc/health_service.h"

#include <optional>
#include <set>
#include <string>
#include <utility>

#include "base/status.h"
#include "grpc/health/v1/health.grpc.pb.h"
#include "server/api/transport/grpc/grpc_call.h"

namespace bitsift::api {
namespace {

using HealthProtocol = grpc::health::v1::Health;
using HealthResponse = grpc::health::v1::HealthCheckResponse;
using ServingStatus = HealthResponse::ServingStatus;

ServingStatus StatusOfService(const std::string& service, const serving::Health::Report& report) {
  const bool is_liveness = service == "liveness";
  if (!is_liveness && !service.empty() && service != "bitsift.v1.Inference") {
    return HealthResponse::SERVICE_UNKNOWN;
  }
  return (is_liveness ? report.live : report.ready).ok() ? HealthResponse::SERVING
                                                         : HealthResponse::NOT_SERVING;
}

absl::Status WriteHealth(ServingStatus status, grpc::ByteBuffer& bytes) {
  HealthResponse response;
  response.set_status(status);
  return Serialize(response, bytes);
}

class HealthService final
    : public HealthProtocol::WithRawCallbackMethod_Check<
          HealthProtocol::WithRawCallbackMethod_Watch<HealthProtocol::Service>> {
 public:
  using Bytes = grpc::ByteBuffer;
  using Context = grpc::CallbackServerContext;

  explicit HealthService(serving::Health& health) : health_(health) {
    health_.Watch([this](const serving::Health::Report& report) {
      const absl::MutexLock lock(&mutex_);
      report_ = report;
      for (Watcher* watcher : watchers_) watcher->SendNews();
    });
  }

  ~HealthService() override { health_.Watch(nullptr); }

  grpc::ServerUnaryReactor* Check(Context* context, const Bytes* request,
                                  Bytes* response) override {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(ToGrpc(Answer(*request, *response)));
    return reactor;
  }

  grpc::ServerWriteReactor<Bytes>* Watch(Context* /*context*/, const Bytes* request) override {
    return new Watcher(*this, *request);
  }

 private:
  // Sends a service's status, and then each change, until the client goes. The service's lock
  // guards all its members.
  class Watcher final : public grpc::ServerWriteReactor<Bytes> {
   public:
    Watcher(HealthService& owner, const Bytes& request) : owner_(owner) {
      if (const absl::Status read = DeserializeSmall(request, request_); !read.ok()) {
        Finish(ToGrpc(read));
        return;
      }
      const absl::MutexLock lock(&owner_.mutex_);
      owner_.watchers_.insert(this);
      SendNews();
    }

    void SendNews() {
      owner_.mutex_.AssertHeld();
      const ServingStatus status = StatusOfService(request_.service(), owner_.report_);
      if (writing_ || status == sent_ || !WriteHealth(status, response_).ok()) return;
      sent_ = status;
      writing_ = true;
      StartWrite(&response_);
    }

    void OnWriteDone(bool ok) override {
      if (!ok) return OnCancel();
      const absl::MutexLock lock(&owner_.mutex_);
      writing_ = false;
      if (owner_.watchers_.contains(this)) SendNews();
    }

    void OnCancel() override {
      const absl::MutexLock lock(&owner_.mutex_);
      if (owner_.watchers_.erase(this) != 0) Finish(grpc::Status::CANCELLED);
    }

    void OnDone() override { delete this; }

   private:
    HealthService& owner_;
    grpc::health::v1::HealthCheckRequest request_;
    std::optional<ServingStatus> sent_;
    bool writing_ = false;
    Bytes response_;
  };

  absl::Status Answer(const Bytes& bytes, Bytes& response) const {
    grpc::health::v1::HealthCheckRequest request;
    RETURN_IF_ERROR(DeserializeSmall(bytes, request));
    const ServingStatus status = StatusOfService(request.service(), health_.report());
    if (status != HealthResponse::SERVICE_UNKNOWN) return WriteHealth(status, response);
    return absl::NotFoundError("the services are \"\", \"bitsift.v1.Inference\" and \"liveness\"");
  }

  serving::Health& health_;
  absl::Mutex mutex_;
  serving::Health::Report report_ ABSL_GUARDED_BY(mutex_);
  std::set<Watcher*> watchers_ ABSL_GUARDED_BY(mutex_);  // that have not finished
};

}  // namespace

std::unique_ptr<grpc::Service> MakeHealthService(serving::Health& health) {
  return std::make_unique<HealthService>(health);
}

}  // namespace bitsift::api
