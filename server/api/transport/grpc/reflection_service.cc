#include "server/api/transport/grpc/reflection_service.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>

#include <algorithm>
#include <vector>

#include "grpc/reflection/v1/reflection.grpc.pb.h"
#include "grpc/reflection/v1alpha/reflection.grpc.pb.h"
#include "server/api/transport/grpc/grpc_call.h"

namespace bitsift::api {
namespace {

using google::protobuf::DescriptorPool;
using google::protobuf::FileDescriptor;
using Question = grpc::reflection::v1::ServerReflectionRequest;
using Reflected = grpc::reflection::v1::ServerReflectionResponse;

constexpr const char* kServiceNames[] = {"bitsift.v1.Admin",
                                         "bitsift.v1.Inference",
                                         "grpc.health.v1.Health",
                                         "grpc.reflection.v1.ServerReflection",
                                         "grpc.reflection.v1alpha.ServerReflection",
                                         "inference.GRPCInferenceService"};

void SayNotFound(Reflected& response) {
  response.mutable_error_response()->set_error_code(grpc::StatusCode::NOT_FOUND);
  response.mutable_error_response()->set_error_message("this server has no such name");
}

// The file comes first, and then all that it imports.
void DescribeFile(const FileDescriptor* file, Reflected& response) {
  if (file == nullptr) return SayNotFound(response);
  std::vector<const FileDescriptor*> files = {file};
  for (size_t next = 0; next < files.size(); ++next) {
    google::protobuf::FileDescriptorProto description;
    files[next]->CopyTo(&description);
    response.mutable_file_descriptor_response()->add_file_descriptor_proto(
        description.SerializeAsString());
    for (int i = 0; i < files[next]->dependency_count(); ++i) {
      const FileDescriptor* imported = files[next]->dependency(i);
      if (std::ranges::find(files, imported) == files.end()) files.push_back(imported);
    }
  }
}

Reflected Reflect(const Question& request) {
  const DescriptorPool& pool = *DescriptorPool::generated_pool();
  Reflected response;
  response.set_valid_host(request.host());
  *response.mutable_original_request() = request;
  if (request.has_list_services()) {
    for (const char* name : kServiceNames)
      response.mutable_list_services_response()->add_service()->set_name(name);
  } else if (request.has_file_by_filename()) {
    DescribeFile(pool.FindFileByName(request.file_by_filename()), response);
  } else if (request.has_file_containing_symbol()) {
    // The pool loads a file when one of its services is asked for, but not one of their methods.
    for (const char* name : kServiceNames) pool.FindServiceByName(name);
    DescribeFile(pool.FindFileContainingSymbol(request.file_containing_symbol()), response);
  } else if (pool.FindMessageTypeByName(request.all_extension_numbers_of_type()) != nullptr) {
    // None of our messages has an extension.
    response.mutable_all_extension_numbers_response()->set_base_type_name(
        request.all_extension_numbers_of_type());
  } else {
    SayNotFound(response);
  }
  return response;
}

// Reads a request, writes its response, and so on in turn.
class ReflectionCall final : public grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer> {
 public:
  ReflectionCall() { StartRead(&request_); }

  void OnReadDone(bool ok) override {
    if (!ok) return Finish(grpc::Status::OK);
    Question request;
    absl::Status status = DeserializeSmall(request_, request);
    if (status.ok()) status = Serialize(Reflect(request), response_);
    if (!status.ok()) return Finish(ToGrpc(status));
    StartWrite(&response_);
  }

  void OnWriteDone(bool ok) override {
    if (!ok) return Finish(grpc::Status::CANCELLED);
    StartRead(&request_);
  }

  void OnDone() override { delete this; }

 private:
  grpc::ByteBuffer request_;
  grpc::ByteBuffer response_;
};

template <typename Protocol>
class ReflectionService final
    : public Protocol::template WithRawCallbackMethod_ServerReflectionInfo<
          typename Protocol::Service> {
 public:
  grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>* ServerReflectionInfo(
      grpc::CallbackServerContext* /*context*/) override {
    return new ReflectionCall;
  }
};

}  // namespace

std::unique_ptr<grpc::Service> MakeReflectionV1() {
  return std::make_unique<ReflectionService<grpc::reflection::v1::ServerReflection>>();
}

std::unique_ptr<grpc::Service> MakeReflectionV1Alpha() {
  // A file that has no message is linked in, and so described, only if something refers to it.
  google::protobuf::internal::StrongReference(
      descriptor_table_grpc_2freflection_2fv1alpha_2freflection_2eproto);
  return std::make_unique<ReflectionService<grpc::reflection::v1alpha::ServerReflection>>();
}

}  // namespace bitsift::api
