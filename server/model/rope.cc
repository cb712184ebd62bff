// Frequencies and angles are rounded to float where `transformers` rounds them. That is not the
// most exact, but far into a context the difference shows, and models were trained this way.

#include "server/model/rope.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>
#include <utility>

#include "base/status.h"

namespace bitsift {
namespace {

absl::StatusOr<double> GetPositive(const Json& object, std::string_view key,
                                   std::optional<double> fallback = std::nullopt) {
  ASSIGN_OR_RETURN(const double value, GetMember<double>(object, key, fallback));
  if (!std::isnormal(static_cast<float>(value)) || value < 0) {
    return Invalid("\"%s\" must be a positive number, but is %g", key, value);
  }
  return value;
}

// Slows the pairs that turned only a few times within the original context, and blends into those
// that turned often, which stay.
absl::Status ScaleAsLlama3(const Json& settings, std::vector<float>& frequencies) {
  ASSIGN_OR_RETURN(const double factor, GetPositive(settings, "factor"));
  ASSIGN_OR_RETURN(const double few, GetPositive(settings, "low_freq_factor"));
  ASSIGN_OR_RETURN(const double often, GetPositive(settings, "high_freq_factor"));
  ASSIGN_OR_RETURN(const double context, GetPositive(settings, "original_max_position_embeddings"));
  for (float& frequency : frequencies) {
    const double turns = context * frequency / (2 * std::numbers::pi);
    if (turns >= often) continue;
    const double blend = turns > few ? (turns - few) / (often - few) : 0;
    frequency = static_cast<float>(std::lerp(frequency / factor, frequency, blend));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<float>> RopeFrequencies(const Json& config, int head_size,
                                                   double default_base) {
  // People add the old key to a file that has the new one, to lengthen its context.
  Json settings = Json::object();
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    const Json* found = FindMember(config, key);
    if (found == nullptr) continue;
    if (!found->is_object()) return Invalid("\"%s\" must be an object", key);
    if (FindMember(*found, "type") != nullptr) settings.erase("rope_type");
    settings.update(*found);
  }
  for (const Json* place : {&config, &std::as_const(settings)}) {
    ASSIGN_OR_RETURN(const double share, GetMember<double>(*place, "partial_rotary_factor", 1));
    if (share != 1) {
      return absl::UnimplementedError("a \"partial_rotary_factor\" other than 1 is not supported");
    }
  }

  ASSIGN_OR_RETURN(const double old_base, GetPositive(config, "rope_theta", default_base));
  ASSIGN_OR_RETURN(const double base, GetPositive(settings, "rope_theta", old_base));
  std::vector<float> frequencies(head_size / 2);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    frequencies[i] = 1 / std::pow(static_cast<float>(base), static_cast<float>(2 * i) / head_size);
  }

  ASSIGN_OR_RETURN(const std::string old_kind, GetMember<std::string>(settings, "type", "default"));
  ASSIGN_OR_RETURN(const std::string kind, GetMember<std::string>(settings, "rope_type", old_kind));
  if (kind == "llama3") {
    RETURN_IF_ERROR(WithContext(ScaleAsLlama3(settings, frequencies), "RoPE scaling"));
  } else if (kind != "default") {
    return absl::UnimplementedError(absl::StrFormat(
        "RoPE scaling of type \"%s\" is not supported: expected default or llama3", kind));
  }
  return frequencies;
}

std::vector<float> RopeTable(const std::vector<float>& frequencies, int positions,
                             ThreadPool& pool) {
  const int64_t half = std::ssize(frequencies);
  std::vector<float> table(positions * (2 * half));
  pool.ParallelFor(positions, 256, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (int64_t position = begin; position < end; ++position) {
      for (int64_t i = 0; i < half; ++i) {
        const float angle = static_cast<float>(position) * frequencies[i];
        table[2 * half * position + i] = std::cos(angle);
        table[2 * half * position + half + i] = std::sin(angle);
      }
    }
  });
  return table;
}

}  // namespace bitsift
