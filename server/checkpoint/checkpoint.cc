#include "server/checkpoint/checkpoint.h"

#include <utility>

#include "base/status.h"
#include "server/checkpoint/model_files.h"

namespace bitsift {
namespace {

absl::Status NoWeightsError(const std::filesystem::path& folder) {
  for (const char* pickle : kPickleFiles) {
    if (HasEntry(folder / pickle)) return PickleError(folder.string(), pickle);
  }
  return absl::NotFoundError(absl::StrFormat("%s has no weights: expected %s or %s",
                                             folder.string(), kWeightsFile, kShardIndexFile));
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::filesystem::path& folder) {
  Checkpoint checkpoint;
  if (HasEntry(folder / kWeightsFile)) {
    RETURN_IF_ERROR(checkpoint.AddFile(folder / kWeightsFile));
  } else if (HasEntry(folder / kShardIndexFile)) {
    RETURN_IF_ERROR(checkpoint.AddShards(folder / kShardIndexFile));
  } else {
    return NoWeightsError(folder);
  }
  return checkpoint;
}

void Checkpoint::Evict(std::span<const std::byte> data) const {
  for (const MappedFile& file : files_) file.Evict(data);
}

absl::Status Checkpoint::AddFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(MappedFile file, MappedFile::Open(path));
  auto tensors = ParseSafetensors(file.bytes());
  RETURN_IF_ERROR(WithContext(tensors.status(), path.string()));
  // A merge leaves behind the names that were there already.
  tensors_.merge(*tensors);
  if (!tensors->empty()) {
    return Invalid("%s: tensor %s is in another shard too", path.string(),
                   Quoted(tensors->begin()->first));
  }
  files_.push_back(std::move(file));
  return absl::OkStatus();
}

absl::Status Checkpoint::AddShards(const std::filesystem::path& index_path) {
  ASSIGN_OR_RETURN(const ShardIndex index, ReadShardIndex(index_path));
  for (const auto& [shard, names] : index) {
    const std::filesystem::path path = index_path.parent_path() / shard;
    RETURN_IF_ERROR(AddFile(path));
    for (const std::string& name : names) {
      if (!tensors_.contains(name)) {
        return Invalid("%s lacks tensor %s, which %s puts there", path.string(), Quoted(name),
                       kShardIndexFile);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace bitsift
