#include "server/api/native/admin_service.h"

#include <utility>

#include "base/status.h"
#include "bitsift/v1/admin.grpc.pb.h"
#include "server/api/native/messages.h"
#include "server/api/transport/grpc/grpc_call.h"

namespace bitsift::api {
namespace {

serving::LoadOrder ToOrder(const v1::LoadModelRequest& message) {
  serving::LoadOrder order = {.path = message.path(), .name = message.name()};
  if (message.has_quantize()) order.quantize = message.quantize();
  if (message.has_context()) order.context = message.context();
  if (message.has_kv_cache_mb()) order.kv_cache_mb = message.kv_cache_mb();
  return order;
}

class AdminCall final : public GrpcCall<grpc::ServerUnaryReactor> {
 public:
  AdminCall(const GrpcScope& scope, serving::ModelAdmin* admin, grpc::ByteBuffer& response)
      : GrpcCall(scope), admin_(admin), response_(response) {}

  template <typename Message>
  AdminCall* Start() {
    Begin(serving::Right::kAdminister, [this] {
      if (admin_ == nullptr) {
        return absl::UnimplementedError("the admin service is off: --admin-dir turns it on");
      }
      if (scope().request.Length() > serving::Dispatcher::kSmallRequestBytes) {
        return Invalid("an admin request has at most %d KiB",
                       serving::Dispatcher::kSmallRequestBytes >> 10);
      }
      Message message;
      RETURN_IF_ERROR(Parse(message));
      return Submit(message);
    });
    return this;
  }

 private:
  absl::Status Submit(const v1::LoadModelRequest& message) {
    return admin_->Load(ToOrder(message),
                        [this](const absl::StatusOr<serving::ModelAdmin::Loaded>& loaded) {
                          if (!loaded.ok()) return End(loaded.status());
                          v1::LoadModelResponse answer;
                          *answer.mutable_model() = ToMessage(*loaded->model);
                          answer.set_replaced(loaded->replaced);
                          call().record().model = loaded->model->name();
                          End<v1::LoadModelResponse>(answer, response_);
                        });
  }

  absl::Status Submit(const v1::UnloadModelRequest& message) {
    return admin_->Unload(message.name(),
                          [this, name = message.name()](const absl::Status& status) {
                            if (!status.ok()) return End(status);
                            call().record().model = name;
                            End<v1::UnloadModelResponse>(v1::UnloadModelResponse(), response_);
                          });
  }

  serving::ModelAdmin* const admin_;
  grpc::ByteBuffer& response_;
};

using RawAdminService = v1::Admin::WithRawCallbackMethod_LoadModel<
    v1::Admin::WithRawCallbackMethod_UnloadModel<v1::Admin::Service>>;

class AdminService final : public RawAdminService {
 public:
  using Bytes = grpc::ByteBuffer;
  using Context = grpc::CallbackServerContext;

  AdminService(serving::ServerState& server, serving::ModelAdmin* admin)
      : server_(server), admin_(admin) {}

  grpc::ServerUnaryReactor* LoadModel(Context* context, const Bytes* request,
                                      Bytes* response) override {
    auto* call = new AdminCall({server_, *context, *request, "LoadModel"}, admin_, *response);
    return call->Start<v1::LoadModelRequest>();
  }

  grpc::ServerUnaryReactor* UnloadModel(Context* context, const Bytes* request,
                                        Bytes* response) override {
    auto* call = new AdminCall({server_, *context, *request, "UnloadModel"}, admin_, *response);
    return call->Start<v1::UnloadModelRequest>();
  }

 private:
  serving::ServerState& server_;
  serving::ModelAdmin* const admin_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeAdminService(serving::ServerState& server,
                                                serving::ModelAdmin* admin) {
  return std::make_unique<AdminService>(server, admin);
}

}  // namespace bitsift::api
