// Quantizing the seeded models, on seeded tokens. A failure throws.
#pragma once

#include <nlohmann/json.hpp>
#include <numeric>

#include "kernels/devices.h"
#include "kernels/random.h"
#include "server/model/families/families.h"
#include "server/quantize/export/output_config.h"
#include "server/quantize/quantizer.h"
#include "tests/server/model/fixtures.h"

namespace bitsift::quantizer {

inline std::vector<const char*> AllFamilies() {
  std::vector<const char*> families;
  const auto add = [&](const auto&... lists) {
    (families.insert(families.end(), lists.begin(), lists.end()), ...);
  };
  add(model::kFixtureFamilies, model::kOtherDenseFamilies, model::kMixtureFamilies,
      model::kHybridFamilies, model::kLatentFamilies, model::kRecentFamilies);
  return families;
}

// All but the first, which renumbers the rest; or all, in a model that cannot lose it.
inline KeptLayers LaterLayers(const std::filesystem::path& model) {
  const Json config = ReadJsonObject(model / "config.json").value();
  const model::ModelSpec spec = model::ParseModelSpec(config).value();
  std::vector<int> layers(spec.layer_count() - 1);
  std::iota(layers.begin(), layers.end(), 1);
  if (!OutputSpec(config, spec, 0, layers).ok()) return {};
  return {spec.layer_count() - 1, layers};
}

inline Job SeededJob(const std::string& family, const std::string& method, const char* format,
                     int windows = 16, const char* device = "cpu") {
  constexpr int kWindow = 64;
  constexpr int kLeastVocabulary = 300;
  const auto tokens = [](uint64_t seed, int count) {
    std::vector<int32_t> ids(count);
    for (int i = 0; i < count; ++i) ids[i] = RandomBits(seed, i) % kLeastVocabulary;
    return ids;
  };
  Job job{.model = model::ModelFixture(family),
          .recipe = {.stages = ParseMethod(method)->stages},
          .held_out = tokens(0, std::min(windows, 8) * kWindow),
          .window = kWindow};
  if (format != nullptr) job.recipe.format = ParseFormat(format).value();
  for (int i = 1; i <= windows; ++i) job.windows.push_back(tokens(i, kWindow));
  job.open_device = [device] { return OpenDevice(device, 1).value().backend; };
  return job;
}

inline Job DefaultJob(const char* family) {
  Job job = SeededJob(family, "default", nullptr);
  job.recipe.bits_per_weight = 5;
  return job;
}

inline Report ReportOf(Job job) {
  const TempFolder folder;
  job.output = folder.path() / "model";
  return QuantizeModel(job).value().report;
}

inline double DivergenceOf(const Job& job) { return ReportOf(job).evaluation->baseline->kl; }

}  // namespace bitsift::quantizer
