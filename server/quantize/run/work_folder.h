// OUTPUT.partial, where a model grows until it is whole, and from which a killed run resumes.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "base/system/file_descriptor.h"
#include "server/quantize/export/report.h"
#include "server/quantize/export/shard.h"
#include "server/quantize/plan/plan.h"

namespace bitsift::quantizer {

// All that a run needs in order to go on.
struct RunState {
  Plan plan;
  int finished_layers = 0;  // of the plan's
  Streams streams;
  Catalog catalog;
  std::vector<MatrixReport> matrices;
  std::vector<std::string> warnings;
};

// All that decides a run's result.
struct RunIdentity {
  std::string fingerprint;  // of the model, the text, the options and the version
  std::string device;       // for people too

  bool operator==(const RunIdentity&) const = default;
};

class WorkFolder {
 public:
  // Fails unless nothing is at `output`, or an empty folder.
  static absl::Status CheckVacant(const std::filesystem::path& output);

  // Fails if another run is using the folder.
  static absl::StatusOr<WorkFolder> Open(const std::filesystem::path& output, RunIdentity identity);

  std::filesystem::path model() const { return folder_ / "model"; }

  // The state to go on from, or none if the run must start. It leaves in model() only the shards
  // of that state. Damage is DATA_LOSS, and layers that a different run has finished are
  // FAILED_PRECONDITION; both leave the folder as it is.
  absl::StatusOr<std::optional<RunState>> Resume() const;
  absl::Status Save(const RunState& state) const;

  // DATA_LOSS unless each shard is as it was written.
  absl::Status CheckShards(const Catalog& catalog) const;

  // Renames the model to the output, and removes the rest.
  absl::Status Commit() const;

 private:
  WorkFolder(std::filesystem::path output, std::filesystem::path folder, FileDescriptor lock,
             RunIdentity identity)
      : output_(std::move(output)),
        folder_(std::move(folder)),
        lock_(std::move(lock)),
        identity_(std::move(identity)) {}

  absl::Status Claim() const;
  absl::Status DamageError(const std::string& file) const;
  absl::Status OtherRunError(const RunIdentity& other) const;
  absl::Status KeepOnlyShards(const Catalog& catalog) const;

  std::filesystem::path output_;
  std::filesystem::path folder_;
  FileDescriptor lock_;
  RunIdentity identity_;
};

}  // namespace bitsift::quantizer
