#include "server/quantize/run/work_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/system/sha256.h"
#include "server/checkpoint/common/model_files.h"
#include "server/checkpoint/safetensors/writing.h"

namespace bitsift {

// Only the build that wrote the state reads it, so enumerations may stay numbers.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(QuantFormat, codec, group_size)

namespace quantizer {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Choice, format, frozen)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Plan, layers, choices)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Catalog::Entry, format, shape, is_linear)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Catalog, matrices, shards, checksums, basis_checksums, bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MatrixReport, name, layer, is_router, format, parameters, bytes,
                                   error)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RunState, plan, finished_layers, catalog, matrices, warnings)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RunIdentity, fingerprint, device)

namespace {

namespace fs = std::filesystem;

// An empty file, which says that the folder is ours to remove.
constexpr const char* kMarkFile = "bitsift-unfinished";
constexpr const char* kStateFile = "state.safetensors";
constexpr const char* kLedgerTensor = "ledger";

absl::Status MakeFolders(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  return absl::ErrnoToStatus(error.value(), "cannot make " + path.string());
}

struct SavedRun {
  RunIdentity identity;
  RunState state;
};

// A window's residual stream is the tensor STREAM.NUMBER. Its other parts add ".tokens" to that, or
// ".cache." and a layer.
std::string WindowName(const char* stream, size_t window) {
  return absl::StrFormat("%s.%09d", stream, window);
}

void AddStream(const char* name, const std::vector<Window>& stream,
               checkpoint::StoredTensors& tensors) {
  for (size_t i = 0; i < stream.size(); ++i) {
    const auto& [residual, tokens, caches] = stream[i];
    const std::string window = WindowName(name, i);
    tensors[window] = {"F32",
                       {residual.rows(), residual.cols()},
                       std::as_bytes(std::span(residual.data(), residual.size()))};
    tensors[window + ".tokens"] = {"I32", {std::ssize(tokens)}, std::as_bytes(std::span(tokens))};
    for (const auto& [layer, pages] : caches)
      tensors[absl::StrFormat("%s.cache.%d", window, layer)] = {"U8", {std::ssize(pages)}, pages};
  }
}

// Stops at a window that is not as AddStream left it, as in another version's file. The run's
// identity then differs too.
void RestoreStream(const MappedFile& file, const checkpoint::StoredTensors& tensors,
                   const char* name, std::vector<Window>& stream) {
  while (true) {
    const std::string prefix = WindowName(name, stream.size());
    const auto residual = tensors.find(prefix);
    const auto tokens = tensors.find(prefix + ".tokens");
    if (residual == tensors.end() || tokens == tensors.end()) return;
    const checkpoint::StoredTensor& rows = residual->second;
    if (rows.dtype != "F32" || rows.shape.size() != 2 || tokens->second.dtype != "I32") return;
    Window& window = stream.emplace_back();
    window.residual.resize(rows.shape[0], rows.shape[1]);
    std::memcpy(window.residual.data(), rows.data.data(), rows.data.size());
    file.Evict(rows.data);
    window.tokens.resize(tokens->second.data.size() / sizeof(int32_t));
    std::memcpy(window.tokens.data(), tokens->second.data.data(), tokens->second.data.size());
    const std::string caches = prefix + ".cache.";  // which sorts just before the tokens
    for (auto cache = tensors.lower_bound(caches); cache != tokens; ++cache) {
      int layer = 0;
      if (!absl::SimpleAtoi(absl::StripPrefix(cache->first, caches), &layer)) return;
      window.caches[layer].assign(cache->second.data.begin(), cache->second.data.end());
      file.Evict(cache->second.data);
    }
  }
}

// Nothing if the file is not as it was written.
std::optional<SavedRun> ParseSavedRun(const MappedFile& file) {
  if (!checkpoint::HasIntactSeal(file)) return std::nullopt;
  const absl::StatusOr<checkpoint::StoredTensors> tensors =
      checkpoint::ParseSafetensors(file.bytes());
  if (!tensors.ok() || !tensors->contains(kLedgerTensor)) return std::nullopt;
  SavedRun saved;
  try {
    const std::span<const std::byte> text = tensors->at(kLedgerTensor).data;
    const Json ledger = Json::parse(text.begin(), text.end());
    ledger.at("identity").get_to(saved.identity);
    ledger.at("state").get_to(saved.state);
  } catch (const Json::exception&) {
    return std::nullopt;
  }
  RestoreStream(file, *tensors, "student", saved.state.streams.student);
  RestoreStream(file, *tensors, "teacher", saved.state.streams.teacher);
  return saved;
}

}  // namespace

absl::Status WorkFolder::CheckVacant(const fs::path& output) {
  if (!checkpoint::HasEntry(output)) return absl::OkStatus();
  std::error_code error;
  const char* fault = nullptr;
  struct statx facts = {};
  statx(AT_FDCWD, output.c_str(), 0, 0, &facts);
  if (!is_directory(output, error) || !is_empty(output, error)) {
    fault = "already exists, and nothing is overwritten";
  } else if ((facts.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0 ||
             equivalent(output, ".", error)) {
    fault = "is a mount point or the current folder, which the result could not replace";
  }
  if (fault == nullptr) return absl::OkStatus();
  return absl::AlreadyExistsError(
      absl::StrFormat("--output: %s %s: name a new folder", output.string(), fault));
}

absl::StatusOr<WorkFolder> WorkFolder::Open(const fs::path& output, RunIdentity identity) {
  RETURN_IF_ERROR(CheckVacant(output));
  std::error_code error;
  fs::path named = weakly_canonical(absolute(output, error), error);
  RETURN_IF_ERROR(absl::ErrnoToStatus(error.value(), output.string()));
  if (!named.has_filename()) named = named.parent_path();
  const fs::path folder = named.string() + ".partial";
  RETURN_IF_ERROR(MakeFolders(folder));
  FileDescriptor lock(open(folder.c_str(), O_RDONLY | O_CLOEXEC));
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::FailedPreconditionError("another run is writing " + folder.string());
  }
  WorkFolder work(named, folder, std::move(lock), std::move(identity));
  RETURN_IF_ERROR(work.Claim());
  RETURN_IF_ERROR(MakeFolders(work.model()));
  // A folder that the user made private stays so.
  if (checkpoint::HasEntry(named))
    permissions(work.model(), status(named, error).permissions(), error);
  return work;
}

absl::Status WorkFolder::Claim() const {
  if (checkpoint::HasEntry(folder_ / kMarkFile)) return absl::OkStatus();
  // A run that was killed may have left the mark's draft.
  const auto is_ours = [](const std::string& name) { return name.starts_with(kMarkFile); };
  if (std::ranges::all_of(checkpoint::ListFolder(folder_), is_ours))
    return checkpoint::WriteWhole(folder_ / kMarkFile, "");
  return absl::AlreadyExistsError(absl::StrFormat(
      "%s is needed for unfinished work, but holds other files, or another version's: move it "
      "away, or give another --output",
      folder_.string()));
}

absl::Status WorkFolder::DamageError(const std::string& file) const {
  return absl::DataLossError(absl::StrFormat("%s is missing or damaged: remove %s to start again",
                                             file, folder_.string()));
}

absl::Status WorkFolder::OtherRunError(const RunIdentity& other) const {
  if (other.fingerprint != identity_.fingerprint) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s holds an unfinished run with another model, text, options or version: repeat that "
        "command to finish it, or remove the folder",
        folder_.string()));
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s holds an unfinished run on the device %s, and %s would give other weights: finish it on "
      "that device (see --device), or remove the folder",
      folder_.string(), other.device, identity_.device));
}

absl::Status WorkFolder::CheckShards(const Catalog& catalog) const {
  for (const auto& [shard, checksum] : catalog.checksums) {
    if (Sha256Of(model() / shard).value_or("") != checksum) return DamageError(model() / shard);
  }
  return absl::OkStatus();
}

absl::Status WorkFolder::KeepOnlyShards(const Catalog& catalog) const {
  for (const std::string& name : checkpoint::ListFolder(model())) {
    std::error_code error;
    if (!catalog.checksums.contains(name)) fs::remove_all(model() / name, error);
    RETURN_IF_ERROR(absl::ErrnoToStatus(error.value(), "cannot remove " + name));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<RunState>> WorkFolder::Resume() const {
  const fs::path path = folder_ / kStateFile;
  if (!checkpoint::HasEntry(path)) {
    // A run saves its state before its first shard.
    if (checkpoint::ListFolder(model()).empty()) return std::nullopt;
    return DamageError(path);
  }
  ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  std::optional<SavedRun> saved = ParseSavedRun(file);
  if (!saved) return DamageError(path);
  const bool is_ours = saved->identity == identity_;
  if (!is_ours && saved->state.finished_layers > 0) return OtherRunError(saved->identity);
  RETURN_IF_ERROR(CheckShards(saved->state.catalog));
  RETURN_IF_ERROR(KeepOnlyShards(saved->state.catalog));
  if (!is_ours) return std::nullopt;
  return std::move(saved->state);
}

absl::Status WorkFolder::Save(const RunState& state) const {
  const std::string ledger = Json{{"identity", identity_}, {"state", state}}.dump();
  checkpoint::StoredTensors tensors = {
      {kLedgerTensor, {"U8", {std::ssize(ledger)}, std::as_bytes(std::span(ledger))}}};
  AddStream("student", state.streams.student, tensors);
  AddStream("teacher", state.streams.teacher, tensors);
  return checkpoint::WriteSealedSafetensors(folder_ / kStateFile, tensors);
}

absl::Status WorkFolder::Commit() const {
  RETURN_IF_ERROR(checkpoint::RenameDurably(model(), output_));
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
  return absl::OkStatus();
}

}  // namespace quantizer
}  // namespace bitsift
