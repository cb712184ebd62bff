#pragma once

#include <memory>

namespace grpc {
class Service;
}

namespace bitsift::api {

// gRPC's server reflection, which needs no key, under its two names. gRPC 1.51 has only the older.
std::unique_ptr<grpc::Service> MakeReflectionV1();
std::unique_ptr<grpc::Service> MakeReflectionV1Alpha();

}  // namespace bitsift::api
