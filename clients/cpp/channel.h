// What the blocking client and the load generator share of gRPC.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/support/channel_arguments.h>

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "clients/cpp/client_options.h"

namespace bitsift {

// Refuses the options on which gRPC would abort the process.
absl::Status CheckOptions(const ClientOptions& options);

// `options` must have passed CheckOptions.
std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, const ClientOptions& options,
                                           grpc::ChannelArguments arguments = {});

void AddKey(const std::string& api_key, grpc::ClientContext& context);

// The two libraries number their codes alike.
inline absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace bitsift
