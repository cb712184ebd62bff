// What a load test asks an OpenAI-compatible server before it starts.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "bitsift/v1/inference.pb.h"
#include "clients/cpp/loadtest/openai/endpoint.h"
#include "clients/cpp/loadtest/openai/request_body.h"

namespace bitsift {

// The model `name`, or if that is empty, the server's only one. Servers also answer to names that
// they do not list, so any name is taken. The context's length is 0 unless the server gives it.
absl::StatusOr<v1::Model> DiscoverModel(const ApiEndpoint& endpoint, const std::string& name);

// Sends `trial`, and if the server finds fault with it, sends it again without the extensions.
// Fails if neither could ever succeed. A server that is only busy passes.
absl::StatusOr<RequestDialect> DiscoverDialect(const ApiEndpoint& endpoint, RequestDialect dialect,
                                               const v1::GenerateRequest& trial, double timeout);

}  // namespace bitsift
