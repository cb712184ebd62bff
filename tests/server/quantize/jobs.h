// Quantizing the seeded models, on seeded tokens. A failure throws.
#pragma once

#include "kernels/devices.h"
#include "kernels/random.h"
#include "server/quantize/quantizer.h"
#include "tests/server/model/fixtures.h"

namespace bitsift::quantizer {

inline std::vector<const char*> AllFamilies() {
  std::vector<const char*> families(model::kFixtureFamilies.begin(), model::kFixtureFamilies.end());
  families.insert(families.end(), model::kOtherDenseFamilies.begin(),
                  model::kOtherDenseFamilies.end());
  families.insert(families.end(), model::kMixtureFamilies.begin(), model::kMixtureFamilies.end());
  return families;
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

inline Report ReportOf(Job job) {
  const TempFolder folder;
  job.output = folder.path() / "model";
  return QuantizeModel(job).value().report;
}

inline double DivergenceOf(const Job& job) { return ReportOf(job).evaluation->baseline->kl; }

}  // namespace bitsift::quantizer
