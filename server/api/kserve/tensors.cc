#include "server/api/kserve/tensors.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_join.h"
#include "base/status.h"

namespace bitsift::api::kserve {
namespace {

static_assert(std::endian::native == std::endian::little, "as raw tensors are");

constexpr const char* kPlatform = "bitsift";

struct TensorType {
  const char* name;
  inference::DataType in_config;
};

constexpr TensorType kBytes = {"BYTES", inference::TYPE_STRING};
constexpr TensorType kBool = {"BOOL", inference::TYPE_BOOL};
constexpr TensorType kFloat = {"FP32", inference::TYPE_FP32};
constexpr TensorType kCount = {"UINT32", inference::TYPE_UINT32};

struct Slot {
  std::string_view name;
  const TensorType* type;
  int64_t size = 1;
};

// Only the first is required.
constexpr Slot kInputs[] = {{"text_input", &kBytes},
                            {"stream", &kBool},
                            {"sampling_parameters", &kBytes},
                            {"exclude_input_in_output", &kBool},
                            {"return_finish_reason", &kBool},
                            {"return_cumulative_logprob", &kBool},
                            {"return_logprobs", &kBool},
                            {"return_num_input_tokens", &kBool},
                            {"return_num_output_tokens", &kBool}};

constexpr int64_t kForEachChoice = -1;
constexpr Slot kOutputs[] = {{"text_output", &kBytes, kForEachChoice},
                             {"finish_reason", &kBytes, kForEachChoice},
                             {"cumulative_logprob", &kFloat, kForEachChoice},
                             {"logprobs", &kBytes, kForEachChoice},
                             {"num_input_tokens", &kCount},
                             {"num_output_tokens", &kCount, kForEachChoice}};

absl::StatusOr<const Slot*> FindSlot(std::span<const Slot> slots, std::string_view name,
                                     const char* kind) {
  const auto found = std::ranges::find(slots, name, &Slot::name);
  if (found != slots.end()) return &*found;
  const auto name_of = [](std::string* names, const Slot& slot) { *names += slot.name; };
  return Invalid("there is no %s \"%.60s\"; there are %s", kind, name,
                 absl::StrJoin(slots, ", ", name_of));
}

void Describe(const Slot& slot, int64_t size, inference::Tensor& tensor) {
  tensor.set_name(std::string(slot.name));
  tensor.set_datatype(slot.type->name);
  tensor.add_shape(size);
}

absl::StatusOr<std::string_view> OnlyElement(const inference::Tensor& tensor,
                                             const TensorType* type, const std::string* raw) {
  if (tensor.datatype() != type->name)
    return Invalid("expected the type %s, got %.20s", type->name, tensor.datatype());
  const inference::InferTensorContents& typed = tensor.contents();
  if (std::ranges::count(tensor.shape(), 1) != tensor.shape_size()) {
    return Invalid("expected the shape [1], got [%.60s]", absl::StrJoin(tensor.shape(), ", "));
  }
  if (raw == nullptr && type == &kBool && typed.bool_contents_size() == 1) {
    return std::string_view(typed.bool_contents(0) ? "\1" : "", 1);
  }
  if (raw == nullptr && type == &kBytes && typed.bytes_contents_size() == 1)
    return typed.bytes_contents(0);
  if (raw != nullptr && type == &kBool && raw->size() == 1) return *raw;
  if (raw != nullptr && type == &kBytes &&
      raw->starts_with(Element<uint32_t>(raw->size() - sizeof(uint32_t)))) {
    return std::string_view(*raw).substr(sizeof(uint32_t));
  }
  return Invalid("expected the contents of exactly one element");
}

}  // namespace

absl::Status CheckVersion(const std::string& version) {
  if (version.empty() || version == kVersion) return absl::OkStatus();
  return absl::NotFoundError(
      absl::StrFormat("a model has only version %s, not \"%.60s\"", kVersion, version));
}

inference::ModelMetadataResponse Metadata(const std::string& model) {
  inference::ModelMetadataResponse metadata;
  metadata.set_name(model);
  metadata.add_versions(kVersion);
  metadata.set_platform(kPlatform);
  for (const Slot& slot : kInputs) Describe(slot, slot.size, *metadata.add_inputs());
  for (const Slot& slot : kOutputs) Describe(slot, slot.size, *metadata.add_outputs());
  return metadata;
}

inference::ModelConfigResponse Configuration(const std::string& model) {
  inference::ModelConfigResponse response;
  inference::Configuration& config = *response.mutable_config();
  config.set_name(model);
  config.set_platform(kPlatform);
  config.set_backend(kPlatform);
  config.mutable_model_transaction_policy()->set_decoupled(true);
  const auto describe = [](const Slot& slot, auto* tensor) {
    tensor->set_name(std::string(slot.name));
    tensor->set_data_type(slot.type->in_config);
    tensor->add_dims(slot.size);
    return tensor;
  };
  for (const Slot& slot : kInputs)
    describe(slot, config.add_input())->set_optional(&slot != kInputs);
  for (const Slot& slot : kOutputs) describe(slot, config.add_output());
  return response;
}

absl::StatusOr<Inputs> ReadInputs(const inference::ModelInferRequest& request) {
  const int raw_count = request.raw_input_contents_size();
  if (raw_count != 0 && raw_count != request.inputs_size()) {
    return Invalid("raw_input_contents has %d entries for %d inputs", raw_count,
                   request.inputs_size());
  }
  Inputs inputs;
  for (int i = 0; i < request.inputs_size(); ++i) {
    const inference::Tensor& tensor = request.inputs(i);
    ASSIGN_OR_RETURN(const Slot* slot, FindSlot(kInputs, tensor.name(), "input"));
    const auto element =
        OnlyElement(tensor, slot->type, raw_count > 0 ? &request.raw_input_contents(i) : nullptr);
    RETURN_IF_ERROR(WithContext(element.status(), tensor.name()));
    if (!inputs.emplace(slot->name, *element).second)
      return Invalid("the input %s comes twice", slot->name);
  }
  if (!inputs.contains(kInputs[0].name)) return Invalid("the input %s is missing", kInputs[0].name);
  for (const auto& output : request.outputs())
    RETURN_IF_ERROR(FindSlot(kOutputs, output.name(), "output").status());
  return inputs;
}

void AddOutput(inference::ModelInferResponse& response, std::string_view name,
               std::span<const std::string> elements) {
  const Slot& slot = *std::ranges::find(kOutputs, name, &Slot::name);
  Describe(slot, std::ssize(elements), *response.add_outputs());
  std::string& raw = *response.add_raw_output_contents();
  for (const std::string& element : elements) {
    if (slot.type == &kBytes) raw += Element<uint32_t>(element.size());
    raw += element;
  }
}

}  // namespace bitsift::api::kserve
