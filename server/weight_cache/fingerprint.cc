#include "server/weight_cache/fingerprint.h"

#include <sys/stat.h>

#include <algorithm>
#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "base/system/sha256.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/file_names.h"

namespace bitsift::weight_cache {
namespace {

namespace fs = std::filesystem;

// A file's times advance in ticks, so a second write within one tick would leave no trace.
void AwaitNextTick(timespec written, absl::Duration tick) {
  // A file server's clock may be this far ahead. Any later time would not survive a write.
  constexpr absl::Duration kMostSkew = absl::Minutes(1);
  const absl::Duration ahead = absl::TimeFromTimespec(written) - absl::Now();
  if (ahead < kMostSkew) absl::SleepFor(std::min(tick, ahead + tick));
}

// The hub cache names a blob after the hash of its contents: blobs/HASH in a model's folder, or
// blobs/HA/HASH where huggingface_hub shares it between models.
bool IsHubBlob(const fs::path& file) {
  const std::string name = file.filename();
  fs::path folder = file.parent_path();
  if (folder.filename() == name.substr(0, 2)) folder = folder.parent_path();
  return folder.filename() == "blobs" && name.size() >= 40 &&
         name.find_first_not_of("0123456789abcdef") == std::string::npos;
}

std::string StampOf(const fs::path& file) {
  struct stat info = {};
  if (stat(file.c_str(), &info) != 0) return "absent";
  std::error_code ignored;
  // This stamp survives in a container image, which keeps no inodes and only whole seconds.
  if (const fs::path target = fs::canonical(file, ignored); IsHubBlob(target)) {
    AwaitNextTick({.tv_sec = info.st_mtim.tv_sec}, absl::Milliseconds(1020));
    return absl::StrCat(target.filename().string(), " ", info.st_size, " ", info.st_mtim.tv_sec);
  }
  // Fine-tunes of a model have one size, and `cp -p` sets the mtime. Nothing can set the ctime.
  AwaitNextTick(info.st_ctim,
                info.st_ctim.tv_nsec == 0 ? absl::Seconds(2) : absl::Milliseconds(20));
  return absl::StrFormat("%d %d %d.%09d %d.%09d", info.st_ino, info.st_size, info.st_mtim.tv_sec,
                         info.st_mtim.tv_nsec, info.st_ctim.tv_sec, info.st_ctim.tv_nsec);
}

std::set<fs::path> WeightFilesOf(const fs::path& model) {
  std::set<fs::path> files;
  if (checkpoint::IsGgufPath(model)) {
    const auto shards = checkpoint::GgufShardName::Parse(model.filename().string());
    if (!shards) return {model};
    for (const std::string& name : shards->AllNames()) files.insert(model.parent_path() / name);
    return files;
  }
  for (const std::string& name : checkpoint::ListFolder(model)) {
    if (name.ends_with(".safetensors")) files.insert(model / name);
  }
  if (const auto index = checkpoint::ReadShardIndex(model / checkpoint::kShardIndexFile);
      index.ok()) {
    for (const auto& [shard, tensors] : *index) files.insert(model / shard);
  }
  return files;
}

}  // namespace

fs::path CanonicalModelPath(const fs::path& model) {
  std::error_code ignored;
  fs::path path = fs::absolute(model, ignored);
  if (!path.has_filename()) path = path.parent_path();
  if (fs::is_directory(path, ignored)) return fs::weakly_canonical(path, ignored);
  return fs::weakly_canonical(path.parent_path(), ignored) / path.filename();
}

absl::StatusOr<std::string> FingerprintOf(const fs::path& model) {
  // The whole program stands for its importers, its rounding and the layout of an entry, so no
  // change to those can be overlooked.
  static const absl::StatusOr<std::string> program = Sha256Of("/proc/self/exe");
  ASSIGN_OR_RETURN(std::string parts, program);
  std::vector<const char*> settings = {checkpoint::kConfigFile, checkpoint::kShardIndexFile};
  std::ranges::copy(checkpoint::kQuantizationFiles, std::back_inserter(settings));
  for (const char* name : settings)
    absl::StrAppend(&parts, "\n", Sha256Of(model / name).value_or("absent"));
  for (const fs::path& file : WeightFilesOf(model))
    absl::StrAppend(&parts, "\n", file.filename().string(), "/", StampOf(file));
  return DigestOfText(parts);
}

std::string DigestOfText(const std::string& text) {
  Sha256 hash;
  hash.Add(std::as_bytes(std::span(text)));
  return std::move(hash).Finish();
}

}  // namespace bitsift::weight_cache
