#include "server/checkpoint/safetensors/writing.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/status.h"
#include "base/system/file_descriptor.h"
#include "base/system/sha256.h"

namespace bitsift::checkpoint {
namespace {

constexpr size_t kSealBytes = 64;  // in hexadecimal

absl::Status WritePieces(const std::filesystem::path& path,
                         const std::vector<std::span<const std::byte>>& pieces) {
  const std::string draft = path.string() + ".tmp";
  std::FILE* file = std::fopen(draft.c_str(), "wbe");
  const auto put = [&](std::span<const std::byte> piece) {
    return piece.empty() || std::fwrite(piece.data(), piece.size(), 1, file) == 1;
  };
  const bool written = file != nullptr && std::ranges::all_of(pieces, put) &&
                       std::fflush(file) == 0 && fsync(fileno(file)) == 0;
  const int error = errno;
  if (file != nullptr) std::fclose(file);
  if (written) return RenameDurably(draft, path);
  std::remove(draft.c_str());
  return absl::ErrnoToStatus(error, "cannot write " + path.string());
}

absl::Status WriteTensors(const std::filesystem::path& path, const StoredTensors& tensors,
                          const std::map<std::string, std::string>& metadata, bool sealed) {
  // The widest elements first, so that every tensor is aligned, as other readers expect.
  std::multimap<int64_t, const StoredTensors::value_type*, std::greater<>> ordered;
  for (const auto& entry : tensors) {
    const StoredTensor& tensor = entry.second;
    ordered.emplace(std::ssize(tensor.data) / std::max<int64_t>(ElementsOf(tensor), 1), &entry);
  }
  Json header = {{"__metadata__", metadata}};
  header["__metadata__"]["format"] = "pt";
  std::vector<std::span<const std::byte>> pieces(2);
  size_t offset = 0;
  for (const auto& [width, entry] : ordered) {
    const auto& [name, tensor] = *entry;
    header[name] = {{"dtype", tensor.dtype},
                    {"shape", tensor.shape},
                    {"data_offsets", {offset, offset + tensor.data.size()}}};
    offset += tensor.data.size();
    pieces.push_back(tensor.data);
  }
  if (sealed) {
    header[kSealTensor] = {{"dtype", "U8"},
                           {"shape", Json::array({kSealBytes})},
                           {"data_offsets", {offset, offset + kSealBytes}}};
  }
  std::string text = header.dump();
  text.append(-text.size() % 8, ' ');
  const uint64_t length = text.size();
  pieces[0] = std::as_bytes(std::span(&length, 1));
  pieces[1] = std::as_bytes(std::span(text));
  if (!sealed) return WritePieces(path, pieces);
  Sha256 hash;
  for (const std::span<const std::byte> piece : pieces) hash.Add(piece);
  const std::string seal = std::move(hash).Finish();
  pieces.push_back(std::as_bytes(std::span(seal)));
  return WritePieces(path, pieces);
}

}  // namespace

absl::Status WriteWhole(const std::filesystem::path& path, std::string_view contents) {
  return WritePieces(path, {std::as_bytes(std::span(contents))});
}

absl::Status WriteSafetensors(const std::filesystem::path& path, const StoredTensors& tensors,
                              const std::map<std::string, std::string>& metadata) {
  return WriteTensors(path, tensors, metadata, /*sealed=*/false);
}

absl::Status WriteSealedSafetensors(const std::filesystem::path& path,
                                    const StoredTensors& tensors) {
  return WriteTensors(path, tensors, {}, /*sealed=*/true);
}

bool HasIntactSeal(const MappedFile& file) {
  const std::span<const std::byte> bytes = file.bytes();
  if (bytes.size() < kSealBytes) return false;
  Sha256 hash;
  hash.Add(bytes.first(bytes.size() - kSealBytes));
  file.Evict(bytes);
  const std::string seal = std::move(hash).Finish();
  return std::ranges::equal(std::as_bytes(std::span(seal)), bytes.last(kSealBytes));
}

absl::Status RenameDurably(const std::filesystem::path& from, const std::filesystem::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot rename " + from.string() + " to " + to.string());
  }
  const FileDescriptor folder(open(absolute(to).parent_path().c_str(), O_RDONLY | O_CLOEXEC));
  fsync(folder.get());  // Some file systems cannot, and the name is in place all the same.
  return absl::OkStatus();
}

}  // namespace bitsift::checkpoint
