#include "server/cli/report.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"

namespace bitsift::cli {
namespace {

std::string DescribeCount(int64_t count) {
  if (count >= 1'000'000'000) return absl::StrFormat("%.1fB", count / 1e9);
  if (count >= 1'000'000) return absl::StrFormat("%.1fM", count / 1e6);
  return absl::StrFormat("%d", count);
}

}  // namespace

std::string DescribeBytes(int64_t bytes) {
  if (bytes >= 1 << 30) return absl::StrFormat("%.1f GiB", bytes / 0x1p30);
  if (bytes >= 1 << 20) return absl::StrFormat("%.1f MiB", bytes / 0x1p20);
  if (bytes >= 1 << 10) return absl::StrFormat("%.1f KiB", bytes / 0x1p10);
  return absl::StrFormat("%d B", bytes);
}

std::string DescribeModel(const model::ModelInfo& info) {
  return absl::StrFormat("%s, %s parameters, %s", info.architecture, DescribeCount(info.parameters),
                         info.format);
}

std::string DescribeDrafter(const model::ModelInfo& info) {
  return absl::StrFormat("from %s, with %s of weights", info.drafter,
                         DescribeBytes(info.drafter_bytes));
}

std::string DescribeDevice(const DeviceInfo& device) {
  return absl::StrFormat("%s (%s)", device.name, device.description);
}

void PrintRow(std::FILE* out, std::string_view label, std::string_view value) {
  absl::FPrintF(out, "%s", FormatRow(label, value));
}

std::string FormatRow(std::string_view label, std::string_view value) {
  return absl::StrFormat("%-12s%s\n", label, value);
}

void PrintNote(const std::string& note) { PrintRow(stderr, "Note", note); }

hub::HubLog PrintedHubLog() {
  return {.commit = [](const std::string& commit) { PrintRow(stderr, "Commit", commit); },
          .warning = [](const std::string& warning) { PrintRow(stderr, "Warning", warning); }};
}

std::string FormatError(const std::string& message) { return "bitsift: error: " + message + "\n"; }

void PrintJson(const nlohmann::ordered_json& report) {
  // A path need not be UTF-8, and by default that would throw.
  absl::PrintF("%s\n", report.dump(/*indent=*/-1, /*indent_char=*/' ', /*ensure_ascii=*/false,
                                   nlohmann::ordered_json::error_handler_t::replace));
}

}  // namespace bitsift::cli
