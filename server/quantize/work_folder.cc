#include "server/quantize/work_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/status.h"
#include "server/checkpoint/model_files.h"
#include "server/checkpoint/sha256.h"
#include "server/checkpoint/writing.h"

namespace bitsift {

// Only the build that wrote the state reads it, so enumerations may stay numbers.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(QuantFormat, codec, group_size)

namespace quantizer {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Choice, format, frozen)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Plan, layers, choices)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Catalog::Entry, format, shape, is_linear)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Catalog, matrices, shards, checksums, bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MatrixReport, name, layer, is_router, format, parameters, bytes,
                                   error)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RunState, plan, finished_layers, catalog, matrices, warnings)

namespace {

namespace fs = std::filesystem;

constexpr const char* kFingerprintFile = "bitsift-fingerprint";
constexpr const char* kStateFile = "state.safetensors";
constexpr const char* kLedgerTensor = "ledger";

absl::Status MakeFolders(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  return absl::ErrnoToStatus(error.value(), "cannot make " + path.string());
}

absl::StatusOr<RunState> ReadState(const fs::path& path) {
  ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  ASSIGN_OR_RETURN(const StoredTensors tensors, ParseSafetensors(file.bytes()));
  RunState state;
  for (const auto& [name, tensor] : tensors) {
    if (name == kLedgerTensor) {
      try {
        Json::parse(tensor.data.begin(), tensor.data.end()).get_to(state);
      } catch (const Json::exception& error) {
        return absl::DataLossError(error.what());
      }
      continue;
    }
    if (tensor.dtype != "F32" || tensor.shape.size() != 2) return absl::DataLossError(name);
    auto& stream = name.starts_with("student") ? state.streams.student : state.streams.teacher;
    Matrix& window = stream.emplace_back(tensor.shape[0], tensor.shape[1]);
    std::memcpy(window.data(), tensor.data.data(), tensor.data.size());
    file.Evict(tensor.data);
  }
  return state;
}

}  // namespace

absl::Status WorkFolder::CheckVacant(const fs::path& output) {
  if (!HasEntry(output)) return absl::OkStatus();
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

absl::StatusOr<WorkFolder> WorkFolder::Open(const fs::path& output,
                                            const std::string& fingerprint) {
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
  WorkFolder work(named, folder, std::move(lock));
  RETURN_IF_ERROR(work.Claim(fingerprint));
  RETURN_IF_ERROR(MakeFolders(work.model()));
  // A folder that the user made private stays so.
  if (HasEntry(named)) permissions(work.model(), status(named, error).permissions(), error);
  return work;
}

absl::Status WorkFolder::Claim(const std::string& fingerprint) const {
  const absl::StatusOr<std::string> found = ReadFile(folder_ / kFingerprintFile);
  if (found.ok() && *found == fingerprint) return absl::OkStatus();
  if (found.ok() && !ListFolder(model()).empty()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s holds an unfinished run with another model, text, options or version: repeat that "
        "command to finish it, or remove the folder",
        folder_.string()));
  }
  const auto is_ours = [](const std::string& name) { return name.starts_with(kFingerprintFile); };
  if (!found.ok() && !std::ranges::all_of(ListFolder(folder_), is_ours)) {
    return absl::AlreadyExistsError(absl::StrFormat(
        "%s is needed for unfinished work, but holds other files", folder_.string()));
  }
  std::error_code ignored;
  fs::remove(folder_ / kStateFile, ignored);
  return WriteWhole(folder_ / kFingerprintFile, fingerprint);
}

absl::StatusOr<std::optional<RunState>> WorkFolder::Load() const {
  if (!HasEntry(folder_ / kStateFile)) return std::nullopt;
  const std::string advice = "cannot resume, so remove " + folder_.string();
  absl::StatusOr<RunState> state = ReadState(folder_ / kStateFile);
  RETURN_IF_ERROR(WithContext(state.status(), advice));
  for (const auto& [shard, checksum] : state->catalog.checksums) {
    if (Sha256Of(model() / shard).value_or("") == checksum) continue;
    return WithContext(absl::DataLossError(shard + " is missing or damaged"), advice);
  }
  return *std::move(state);
}

absl::Status WorkFolder::Save(const RunState& state) const {
  const std::string ledger = Json(state).dump();
  StoredTensors tensors = {
      {kLedgerTensor, {"U8", {std::ssize(ledger)}, std::as_bytes(std::span(ledger))}}};
  const auto add = [&](const char* name, const std::vector<Matrix>& stream) {
    for (size_t i = 0; i < stream.size(); ++i) {
      const Matrix& window = stream[i];
      tensors[absl::StrFormat("%s.%09d", name, i)] = {
          "F32",
          {window.rows(), window.cols()},
          std::as_bytes(std::span(window.data(), window.size()))};
    }
  };
  add("student", state.streams.student);
  add("teacher", state.streams.teacher);
  return WriteSafetensors(folder_ / kStateFile, tensors);
}

absl::Status WorkFolder::Commit() const {
  RETURN_IF_ERROR(RenameDurably(model(), output_));
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
  return absl::OkStatus();
}

}  // namespace quantizer
}  // namespace bitsift
