#include "server/checkpoint/gguf/gguf.h"

#include <utility>

#include "base/status.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/gguf/file_names.h"

namespace bitsift::checkpoint {
namespace {

namespace fs = std::filesystem;

// A file's "split.no" and "split.count". An unsplit file has neither key, or a count of 0 or 1.
struct SplitPosition {
  int64_t index = 0;
  int64_t shards = 0;
};

// Only the first shard has the model's metadata.
absl::StatusOr<SplitPosition> AddContents(std::span<const std::byte> file, Gguf& gguf) {
  ASSIGN_OR_RETURN(GgufHeader header,
                   ParseGgufHeader({reinterpret_cast<const char*>(file.data()), file.size()}));
  for (GgufTensor& tensor : header.tensors) {
    if (tensor.offset + tensor.bytes > std::ssize(file)) {
      const GgufTensor& last = header.tensors.back();
      return absl::DataLossError(absl::StrFormat("the file is cut off: expected %d bytes, got %d",
                                                 last.offset + last.bytes, file.size()));
    }
    Gguf::Tensor mapped = {tensor.type, std::move(tensor.shape),
                           file.subspan(tensor.offset, tensor.bytes)};
    if (!gguf.tensors.emplace(tensor.name, std::move(mapped)).second) {
      return Invalid("the tensor %s is there twice", Quoted(tensor.name));
    }
  }
  SplitPosition place;
  ASSIGN_OR_RETURN(place.index, header.metadata.Get<int64_t>("split.no", 0));
  ASSIGN_OR_RETURN(place.shards, header.metadata.Get<int64_t>("split.count", 0));
  if (gguf.files.empty()) gguf.metadata = std::move(header.metadata);
  return place;
}

absl::StatusOr<SplitPosition> AddShard(const fs::path& path, Gguf& gguf) {
  ASSIGN_OR_RETURN(MappedFile file, MappedFile::Open(path));
  absl::StatusOr<SplitPosition> place = AddContents(file.bytes(), gguf);
  RETURN_IF_ERROR(WithContext(place.status(), path.string()));
  gguf.files.push_back(std::move(file));
  return place;
}

absl::StatusOr<Gguf> OpenShards(const fs::path& path, int64_t shards) {
  const std::optional<GgufShardName> name = GgufShardName::Parse(path.string());
  if (!name || name->count != shards) {
    return Invalid("%s is one of %d shards, so its name must end as -00001-of-%05d.gguf does",
                   path.string(), shards, shards);
  }
  Gguf gguf;
  for (const std::string& shard : name->AllNames()) {
    const int64_t index = std::ssize(gguf.files);
    if (!HasEntry(shard)) {
      return absl::NotFoundError(
          absl::StrFormat("shard %d of %d is missing: expected %s", index + 1, shards, shard));
    }
    ASSIGN_OR_RETURN(const SplitPosition place, AddShard(shard, gguf));
    if (place.index != index || place.shards != shards) {
      return Invalid("%s is not shard %d of %d: its split.no is %d and its split.count %d", shard,
                     index + 1, shards, place.index, place.shards);
    }
  }
  const absl::StatusOr<int64_t> tensors = gguf.metadata.Get<int64_t>("split.tensors.count");
  RETURN_IF_ERROR(WithContext(tensors.status(), path.string()));
  if (*tensors != std::ssize(gguf.tensors)) {
    return Invalid("%s: expected %d tensors in its shards, got %d", path.string(), *tensors,
                   gguf.tensors.size());
  }
  return gguf;
}

}  // namespace

absl::StatusOr<Gguf> Gguf::Open(const fs::path& path) {
  Gguf gguf;
  ASSIGN_OR_RETURN(const SplitPosition place, AddShard(path, gguf));
  if (place.shards > 1) return OpenShards(path, place.shards);
  return gguf;
}

}  // namespace bitsift::checkpoint
