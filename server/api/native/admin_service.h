#pragma once

#include <memory>

#include "server/serving/models/model_admin.h"
#include "server/serving/server_state.h"

namespace grpc {
class Service;
}

namespace bitsift::api {

// bitsift.v1.Admin. With no `admin`, its calls say how to turn it on. Both must outlive its calls.
std::unique_ptr<grpc::Service> MakeAdminService(serving::ServerState& server,
                                                serving::ModelAdmin* admin);

}  // namespace bitsift::api
