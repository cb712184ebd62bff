#include "server/cli/cache/cache.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <tuple>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/checkpoint/common/model_files.h"
#include "server/cli/report.h"
#include "server/hub/inventory.h"
#include "server/hub/settings.h"
#include "server/weight_cache/fingerprint.h"
#include "server/weight_cache/folder.h"

namespace bitsift::cli {
namespace {

using EntryState = weight_cache::StoredEntry::State;

// A download, or an entry of quantized weights.
struct CachedItem {
  std::string model;                    // as `cache remove` takes it
  std::optional<std::string> rounding;  // of quantized weights
  std::vector<std::string> commits;
  std::filesystem::path path;
  bool is_partial = false;
  int64_t bytes = 0;
  absl::Time last_used;
};

CachedItem DescribeEntry(const weight_cache::StoredEntry& entry,
                         const std::vector<hub::DownloadedModel>& downloads) {
  const weight_cache::Label label =
      weight_cache::ReadLabel(entry.path).value_or(weight_cache::Label{entry.path, "unreadable"});
  CachedItem item = {.model = label.model,
                     .rounding = label.rounding,
                     .path = entry.path,
                     .is_partial = entry.state != EntryState::kComplete,
                     .bytes = entry.bytes,
                     .last_used = entry.last_used};
  for (const hub::DownloadedModel& download : downloads) {
    const std::string snapshots = download.folder / "snapshots/";
    if (!label.model.starts_with(snapshots)) continue;
    const std::string rest = label.model.substr(snapshots.size());
    const size_t slash = rest.find('/');
    item.commits = {rest.substr(0, slash)};
    item.model = download.repository;
    if (slash != std::string::npos) item.model += ":" + rest.substr(slash + 1);
  }
  return item;
}

std::vector<CachedItem> ListCachedItems(const std::filesystem::path& hub_cache) {
  const std::vector<hub::DownloadedModel> downloads = hub::ListDownloads(hub_cache);
  std::vector<CachedItem> items;
  items.reserve(downloads.size());
  for (const hub::DownloadedModel& download : downloads) {
    items.push_back({.model = download.repository,
                     .commits = download.commits,
                     .path = download.folder,
                     .bytes = download.bytes,
                     .last_used = download.last_used});
  }
  for (const auto& entry : weight_cache::ListEntries(serving::WeightCacheFolder()))
    items.push_back(DescribeEntry(entry, downloads));
  std::ranges::stable_sort(
      items, {}, [](const CachedItem& item) { return std::tie(item.model, item.rounding); });
  return items;
}

nlohmann::ordered_json CachedItemsAsJson(const std::vector<CachedItem>& items) {
  nlohmann::ordered_json list = nlohmann::ordered_json::array();
  int64_t bytes = 0;
  for (const CachedItem& item : items) {
    list.push_back({{"model", item.model},
                    {"kind", !item.rounding    ? "download"
                             : item.is_partial ? "partial"
                                               : "quantized"},
                    {"format", item.rounding ? nlohmann::ordered_json(*item.rounding) : nullptr},
                    {"commits", item.commits},
                    {"bytes", item.bytes},
                    {"last_used", absl::FormatTime("%FT%TZ", item.last_used, absl::UTCTimeZone())},
                    {"path", item.path.string()}});
    bytes += item.bytes;
  }
  return {{"entries", list}, {"bytes", bytes}};
}

std::string DescribeContents(const CachedItem& item) {
  if (item.rounding) return Printable(*item.rounding) + (item.is_partial ? ", partial" : "");
  if (item.commits.size() <= 1) return "download";
  return absl::StrFormat("download, %d commits", item.commits.size());
}

void PrintCachedItems(const std::vector<CachedItem>& items,
                      const std::filesystem::path& hub_cache) {
  int model_width = 5;
  int contents_width = 5;
  int64_t downloaded = 0;
  int64_t quantized = 0;
  for (const CachedItem& item : items) {
    model_width = std::max(model_width, static_cast<int>(item.model.size()));
    contents_width = std::max(contents_width, static_cast<int>(DescribeContents(item).size()));
    (item.rounding ? quantized : downloaded) += item.bytes;
  }
  const auto print_line = [&](const std::string& model, const std::string& contents,
                              const std::string& size, const std::string& used) {
    absl::PrintF("%-*s  %-*s  %10s  %s\n", model_width, model, contents_width, contents, size,
                 used);
  };
  if (!items.empty()) print_line("MODEL", "HOLDS", "SIZE", "LAST USED");
  for (const CachedItem& item : items) {
    print_line(Printable(item.model), DescribeContents(item), DescribeBytes(item.bytes),
               absl::FormatTime("%F %R", item.last_used, absl::LocalTimeZone()));
  }
  if (!items.empty()) absl::PrintF("\n");
  PrintRow(stdout, "Downloads", DescribeBytes(downloaded) + " in " + hub_cache.string());
  PrintRow(stdout, "Quantized",
           DescribeBytes(quantized) + " in " + serving::WeightCacheFolder().string());
}

// Removes the entries that were made from a model that `is_meant`, and returns their bytes, or
// nothing if there were none. A server that is writing one carries on without it.
absl::StatusOr<std::optional<int64_t>> RemoveEntries(
    absl::FunctionRef<bool(const std::filesystem::path&)> is_meant) {
  std::optional<int64_t> bytes;
  for (const auto& entry : weight_cache::ListEntries(serving::WeightCacheFolder())) {
    const auto label = weight_cache::ReadLabel(entry.path);
    if (!is_meant(label.ok() ? std::filesystem::path(label->model)
                             : weight_cache::CanonicalModelPath(entry.path))) {
      continue;
    }
    std::error_code error;
    std::filesystem::remove(entry.path, error);
    if (error) return absl::ErrnoToStatus(error.value(), "cannot remove " + entry.path.string());
    bytes = bytes.value_or(0) + entry.bytes;
  }
  return bytes;
}

}  // namespace

absl::Status RunCacheList(const CacheListFlags& flags) {
  ASSIGN_OR_RETURN(const hub::HubSettings settings, hub::HubSettings::FromEnvironment());
  const std::vector<CachedItem> items = ListCachedItems(settings.cache);
  if (flags.json) {
    PrintJson(CachedItemsAsJson(items));
  } else {
    PrintCachedItems(items, settings.cache);
  }
  return absl::OkStatus();
}

absl::Status RunCacheRemove(const CacheRemoveFlags& flags) {
  ASSIGN_OR_RETURN(const hub::HubSettings settings, hub::HubSettings::FromEnvironment());
  // As everywhere, a local folder or file takes precedence over a hub name.
  const auto selection = hub::DownloadSelection::Of(settings.cache, flags.model);
  const bool is_download = selection.ok() && !checkpoint::HasEntry(flags.model);
  std::optional<int64_t> downloaded;
  if (is_download && !flags.keep_download) {
    const absl::StatusOr<hub::RemovedBytes> bytes = selection->Remove();
    if (bytes.ok()) downloaded = bytes->freed;
    if (bytes.ok() && bytes->shared > 0) {
      PrintNote(DescribeBytes(bytes->shared) +
                " stay in huggingface_hub's shared blobs: `hf cache prune` frees those that no "
                "model uses");
    }
    if (!absl::IsNotFound(bytes.status()))
      RETURN_IF_ERROR(WithContext(bytes.status(), "cannot remove " + flags.model));
  }
  const std::filesystem::path local = weight_cache::CanonicalModelPath(flags.model);
  const auto is_meant = [&](const std::filesystem::path& model) {
    // A folder may stand for its only GGUF file.
    const bool is_local =
        model == local || (model.parent_path() == local && model.extension() == ".gguf");
    return is_local || (is_download && selection->Covers(model));
  };
  ASSIGN_OR_RETURN(const std::optional<int64_t> quantized, RemoveEntries(is_meant));
  if (!downloaded && !quantized) {
    return absl::NotFoundError(absl::StrFormat(
        "the cache has no %s of %s (see `bitsift cache list`)",
        is_download && !flags.keep_download ? "download or quantized weights" : "quantized weights",
        checkpoint::Quoted(flags.model)));
  }
  if (flags.json) {
    PrintJson({{"model", flags.model},
               {"download_bytes", downloaded.value_or(0)},
               {"quantized_bytes", quantized.value_or(0)}});
    return absl::OkStatus();
  }
  if (downloaded) PrintRow(stdout, "Removed", DescribeBytes(*downloaded) + " of downloads");
  if (quantized) PrintRow(stdout, "Removed", DescribeBytes(*quantized) + " of quantized weights");
  return absl::OkStatus();
}

}  // namespace bitsift::cli
