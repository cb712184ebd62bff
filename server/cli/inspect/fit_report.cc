#include "server/cli/inspect/fit_report.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "server/cli/report.h"

namespace bitsift::cli {
namespace {

std::string DescribeRoom(const model::Forecast& load) {
  return absl::StrFormat("%d sequence%s of %d tokens", load.sequences,
                         load.sequences == 1 ? "" : "s", load.context);
}

std::string DescribeFreeMemory(const model::FreeMemory& memory, const DeviceInfo& device) {
  const std::string size = DescribeBytes(memory.device.free_bytes);
  if (!memory.is_measured) return absl::StrFormat("%s on %s", size, device.name);
  return absl::StrFormat("the %s that %s has free%s", size, device.name,
                         memory.limit.empty() ? "" : " under " + memory.limit);
}

OrderedJson ForecastAsJson(const model::Forecast& load) {
  return {{"context", load.context},
          {"sequences", load.sequences},
          {"state_bytes_per_sequence", load.sequence_bytes},
          {"weight_bytes", load.weight_bytes},
          {"kv_cache_bytes", load.cache_bytes},
          {"scratch_bytes", load.scratch_bytes},
          {"total_bytes", load.total_bytes()}};
}

}  // namespace

void PrintFit(const model::FitQuestion& question, const absl::StatusOr<model::Fit>& answer,
              const DeviceInfo& device) {
  if (!answer.ok()) {
    PrintRow(stdout, "Fits",
             absl::StrFormat("no, not in any memory: %s", answer.status().message()));
    return;
  }
  const model::Fit& fit = *answer;
  const model::Forecast& total = fit.total;
  PrintRow(stdout, "State",
           absl::StrFormat("%s for each sequence of %d tokens", DescribeBytes(total.sequence_bytes),
                           total.context));
  PrintRow(stdout, "Total",
           absl::StrFormat("%s for %s: %s of weights, %s of KV cache, %s of scratch",
                           DescribeBytes(total.total_bytes()), DescribeRoom(total),
                           DescribeBytes(total.weight_bytes), DescribeBytes(total.cache_bytes),
                           DescribeBytes(total.scratch_bytes)));
  const std::string memory = DescribeFreeMemory(question.memory, device);
  if (fit.fits) {
    PrintRow(stdout, "Fits", "yes, in " + memory);
  } else if (fit.load.ok()) {
    PrintRow(stdout, "Fits",
             absl::StrFormat("not with these flags: in %s, serve would take %s, for %s", memory,
                             DescribeBytes(fit.load->total_bytes()), DescribeRoom(*fit.load)));
  } else {
    PrintRow(stdout, "Fits",
             absl::StrFormat("no, not in %s: %s", memory, fit.load.status().message()));
  }
  const char* label = "Try";
  for (const model::Remedy& remedy : fit.remedies) {
    PrintRow(stdout, std::exchange(label, "  or"),
             absl::StrFormat("%s  (%s, for %s)", absl::StrJoin(remedy.flags, " "),
                             DescribeBytes(remedy.load.total_bytes()), DescribeRoom(remedy.load)));
  }
  if (!fit.fits && fit.remedies.empty())
    PrintRow(stdout, label, "more memory or a smaller model: no flags that were tried make it fit");
  for (const std::string& note : total.notes) PrintRow(stdout, "Note", note);
  const KvType kv_type = question.order.options.kv_type;
  if (kv_type == KvType::kInt8 || kv_type == KvType::kFp8)
    PrintRow(stdout, "Note", "state takes more if the load finds layers that need over 8 bits");
}

OrderedJson FitAsJson(const model::FitQuestion& question, const absl::StatusOr<model::Fit>& answer,
                      const DeviceInfo& device) {
  const model::Fit fit = answer.ok() ? *answer : model::Fit{.load = answer.status()};
  OrderedJson report = ForecastAsJson(fit.total);
  if (!answer.ok()) {
    for (OrderedJson& figure : report) figure = nullptr;
  }
  report["device"] = device.name;
  report["memory_bytes"] = question.memory.device.free_bytes;
  report["fits"] = fit.fits;
  report["serve"] = fit.load.ok()
                        ? ForecastAsJson(*fit.load)
                        : OrderedJson{{"error", std::string(fit.load.status().message())}};
  OrderedJson& suggestions = report["suggestions"] = OrderedJson::array();
  for (const model::Remedy& remedy : fit.remedies) {
    suggestions.push_back({{"flags", remedy.flags}});
    suggestions.back().update(ForecastAsJson(remedy.load));
  }
  return report;
}

}  // namespace bitsift::cli
