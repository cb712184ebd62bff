// A shard's record as JSON: a list of steps, and for each tensor the numbers of the steps it takes.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "base/status.h"
#include "server/checkpoint/basis/basis.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/importers/settings.h"

namespace bitsift::checkpoint {
namespace {

Json BasisStepAsJson(const BasisStep& step) {
  if (step.kind == BasisStep::Kind::kKeep) return {{"keep", step.indexes}};
  if (step.kind == BasisStep::Kind::kRotate)
    return {{"rotate", step.size}, {"seed", step.seed}, {"blocks", step.indexes}};
  const absl::string_view bytes(reinterpret_cast<const char*>(step.values.data()),
                                step.values.size() * sizeof(float));
  return {
      {step.kind == BasisStep::Kind::kScale ? "scale" : "fold_bias", absl::Base64Escape(bytes)}};
}

absl::StatusOr<std::vector<float>> GetBase64Floats(const Json& object, const char* key) {
  ASSIGN_OR_RETURN(const std::string text, GetMember<std::string>(object, key));
  std::string bytes;
  if (!absl::Base64Unescape(text, &bytes) || bytes.empty() || bytes.size() % sizeof(float) != 0)
    return Invalid("\"%s\" must be F32 values in base64", key);
  std::vector<float> values(bytes.size() / sizeof(float));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); }))
    return Invalid("\"%s\" has a value that is not finite", key);
  return values;
}

absl::StatusOr<std::vector<int64_t>> GetAscending(const Json& object, const char* key) {
  ASSIGN_OR_RETURN(std::vector<int64_t> indexes, GetList<int64_t>(object, key));
  const bool ascends = std::ranges::adjacent_find(indexes, std::greater_equal()) == indexes.end();
  if (!ascends || (!indexes.empty() && indexes.front() < 0))
    return Invalid("\"%s\" must ascend, from 0 or more", key);
  return indexes;
}

absl::StatusOr<BasisStep> ParseBasisStep(const Json& json) {
  BasisStep step;
  if (IsSet(json, "scale")) {
    ASSIGN_OR_RETURN(step.values, GetBase64Floats(json, "scale"));
  } else if (IsSet(json, "fold_bias")) {
    step.kind = BasisStep::Kind::kFoldBias;
    ASSIGN_OR_RETURN(step.values, GetBase64Floats(json, "fold_bias"));
  } else if (IsSet(json, "keep")) {
    step.kind = BasisStep::Kind::kKeep;
    ASSIGN_OR_RETURN(step.indexes, GetAscending(json, "keep"));
  } else if (IsSet(json, "rotate")) {
    step.kind = BasisStep::Kind::kRotate;
    ASSIGN_OR_RETURN(step.size, GetMember<int64_t>(json, "rotate"));
    ASSIGN_OR_RETURN(step.indexes, GetAscending(json, "blocks"));
    const Json* seed = FindMember(json, "seed");
    if (step.size < 1 || seed == nullptr || !seed->is_number_unsigned())
      return Invalid("a rotation needs a size of 1 or more, and a \"seed\" of 0 or more");
    step.seed = seed->get<uint64_t>();
  } else {
    return Invalid("expected \"scale\", \"fold_bias\", \"keep\" or \"rotate\"");
  }
  return step;
}

bool StepFits(const BasisStep& step, int64_t channels) {
  if (step.kind == BasisStep::Kind::kKeep) return step.indexes.back() < channels;
  if (step.kind != BasisStep::Kind::kRotate) return std::ssize(step.values) == channels;
  return channels % step.size == 0 &&
         (step.indexes.empty() || step.indexes.back() < channels / step.size);
}

// The steps of `table` that the list `key` numbers, for an axis that starts with `channels`.
absl::StatusOr<BasisSteps> GetBasisSteps(const Json& matrix, const char* key, int64_t channels,
                                         const BasisSteps& table) {
  ASSIGN_OR_RETURN(const std::vector<int64_t> numbers, GetList<int64_t>(matrix, key));
  BasisSteps steps;
  for (const int64_t number : numbers) {
    if (number < 0 || number >= std::ssize(table))
      return Invalid("\"%s\" names step %d, but there are %d", key, number, table.size());
    const BasisStep& step = *steps.emplace_back(table[number]);
    if (!StepFits(step, channels))
      return Invalid("step %d does not fit %d %s", number, channels, key);
    if (step.kind == BasisStep::Kind::kKeep) channels = std::ssize(step.indexes);
  }
  return steps;
}

absl::StatusOr<TensorBasis> ParseTensorBasis(const Json& json, const BasisSteps& table) {
  TensorBasis tensor;
  ASSIGN_OR_RETURN(tensor.original, GetMember<std::string>(json, "original"));
  const Json* matrices = FindMember(json, "matrices");
  if (matrices == nullptr || !matrices->is_array() || matrices->empty())
    return Invalid("\"matrices\" must be a list of one or more");
  for (const Json& entry : *matrices) {
    MatrixBasis& matrix = tensor.matrices.emplace_back();
    ASSIGN_OR_RETURN(matrix.rows, GetMember<int64_t>(entry, "rows"));
    ASSIGN_OR_RETURN(matrix.columns, GetMember<int64_t>(entry, "columns"));
    if (matrix.rows < 1 || matrix.columns < 1)
      return Invalid("\"rows\" and \"columns\" must be 1 or more");
    ASSIGN_OR_RETURN(matrix.outputs, GetBasisSteps(entry, "outputs", matrix.rows, table));
    ASSIGN_OR_RETURN(matrix.inputs, GetBasisSteps(entry, "inputs", matrix.columns, table));
    const auto folds = [](const auto& step) { return step->kind == BasisStep::Kind::kFoldBias; };
    if (std::ranges::any_of(matrix.outputs, folds))
      return Invalid("\"fold_bias\" is a step of inputs, and not of outputs");
  }
  return tensor;
}

}  // namespace

std::string FormatBasisRecord(const TensorBases& tensors) {
  Json table = Json::array();
  std::map<std::string, size_t> numbers;  // by each step's JSON, so equal steps are stored once
  const auto number_steps = [&](const BasisSteps& steps) {
    Json list = Json::array();
    for (const auto& step : steps) {
      Json json = BasisStepAsJson(*step);
      const auto [entry, is_new] = numbers.try_emplace(json.dump(), table.size());
      if (is_new) table.push_back(std::move(json));
      list.push_back(entry->second);
    }
    return list;
  };
  Json entries = Json::object();
  for (const auto& [name, tensor] : tensors) {
    entries[name]["original"] = tensor.original;
    for (const MatrixBasis& matrix : tensor.matrices) {
      entries[name]["matrices"].push_back({{"rows", matrix.rows},
                                           {"columns", matrix.columns},
                                           {"outputs", number_steps(matrix.outputs)},
                                           {"inputs", number_steps(matrix.inputs)}});
    }
  }
  return Json{{"steps", table}, {"tensors", entries}}.dump();
}

absl::StatusOr<TensorBases> ParseBasisRecord(std::string_view text) {
  ASSIGN_OR_RETURN(const Json record, ParseJsonObject(text));
  const Json* steps = FindMember(record, "steps");
  if (steps == nullptr || !steps->is_array()) return Invalid("\"steps\" must be a list");
  BasisSteps table;
  for (const Json& json : *steps) {
    absl::StatusOr<BasisStep> step = ParseBasisStep(json);
    RETURN_IF_ERROR(WithContext(step.status(), absl::StrFormat("step %d", table.size())));
    table.push_back(std::make_shared<const BasisStep>(*std::move(step)));
  }
  ASSIGN_OR_RETURN(const auto entries, GetObjects(record, "tensors"));
  TensorBases tensors;
  for (const auto& [name, entry] : entries) {
    absl::StatusOr<TensorBasis> tensor = ParseTensorBasis(*entry, table);
    RETURN_IF_ERROR(WithContext(tensor.status(), "the tensor " + Quoted(name)));
    tensors[name] = *std::move(tensor);
  }
  return tensors;
}

}  // namespace bitsift::checkpoint
