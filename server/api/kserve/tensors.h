// The tensors of Triton's vLLM back end, and how they travel.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "inference/kserve.pb.h"

namespace bitsift::api::kserve {

// A model has one version.
inline constexpr const char* kVersion = "1";
absl::Status CheckVersion(const std::string& version);

inference::ModelMetadataResponse Metadata(const std::string& model);
inference::ModelConfigResponse Configuration(const std::string& model);

// The one element of each input, by name. A BOOL is a byte. They point into the request, whose
// requested outputs are checked too.
using Inputs = std::map<std::string_view, std::string_view>;
absl::StatusOr<Inputs> ReadInputs(const inference::ModelInferRequest& request);

// Always in raw form, since Triton's clients read no other.
void AddOutput(inference::ModelInferResponse& response, std::string_view name,
               std::span<const std::string> elements);

template <typename T>
std::string Element(T number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

}  // namespace bitsift::api::kserve
