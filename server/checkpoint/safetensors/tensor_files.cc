#include "server/checkpoint/safetensors/tensor_files.h"

#include <utility>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"

namespace bitsift::checkpoint {
namespace {

absl::Status NoWeightsError(const std::filesystem::path& folder) {
  for (const char* pickle : kPickleFiles) {
    if (HasEntry(folder / pickle)) return PickleError(folder.string(), pickle);
  }
  return absl::NotFoundError(absl::StrFormat("%s has no weights: expected %s or %s",
                                             folder.string(), kWeightsFile, kShardIndexFile));
}

absl::Status AddFile(const std::filesystem::path& path, TensorFiles& opened) {
  ASSIGN_OR_RETURN(MappedFile file, MappedFile::Open(path));
  auto tensors = ParseSafetensors(file.bytes());
  RETURN_IF_ERROR(WithContext(tensors.status(), path.string()));
  // std::map::merge leaves in `tensors` the names that `opened` had already.
  opened.tensors.merge(*tensors);
  if (!tensors->empty()) {
    return Invalid("%s: tensor %s is in another shard too", path.string(),
                   Quoted(tensors->begin()->first));
  }
  opened.files.push_back(std::move(file));
  return absl::OkStatus();
}

absl::Status AddShards(const std::filesystem::path& index_path, TensorFiles& opened) {
  ASSIGN_OR_RETURN(const ShardIndex index, ReadShardIndex(index_path));
  for (const auto& [shard, names] : index) {
    const std::filesystem::path path = index_path.parent_path() / shard;
    RETURN_IF_ERROR(AddFile(path, opened));
    for (const std::string& name : names) {
      if (!opened.tensors.contains(name)) {
        return Invalid("%s lacks tensor %s, which %s puts there", path.string(), Quoted(name),
                       kShardIndexFile);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TensorFiles> TensorFiles::Open(const std::filesystem::path& folder) {
  TensorFiles opened;
  if (HasEntry(folder / kWeightsFile)) {
    RETURN_IF_ERROR(AddFile(folder / kWeightsFile, opened));
  } else if (HasEntry(folder / kShardIndexFile)) {
    RETURN_IF_ERROR(AddShards(folder / kShardIndexFile, opened));
  } else if (const std::optional<std::string> name = FindLoneWeights(ListFolder(folder))) {
    RETURN_IF_ERROR(AddFile(folder / *name, opened));
  } else {
    return NoWeightsError(folder);
  }
  return opened;
}

}  // namespace bitsift::checkpoint
