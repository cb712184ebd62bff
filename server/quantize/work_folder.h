// OUTPUT.partial, where a model grows until it is whole, and from which a killed run resumes.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "server/checkpoint/file_descriptor.h"
#include "server/quantize/plan.h"
#include "server/quantize/report.h"
#include "server/quantize/shard.h"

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

class WorkFolder {
 public:
  // Fails unless nothing is at `output`, or an empty folder.
  static absl::Status CheckVacant(const std::filesystem::path& output);

  // `fingerprint` stands for all that decides the result. Fails if another run is using the folder,
  // or if it holds the work of a different one.
  static absl::StatusOr<WorkFolder> Open(const std::filesystem::path& output,
                                         const std::string& fingerprint);

  std::filesystem::path model() const { return folder_ / "model"; }

  absl::StatusOr<std::optional<RunState>> Load() const;
  absl::Status Save(const RunState& state) const;

  // Renames the model to the output, and removes the rest.
  absl::Status Commit() const;

 private:
  WorkFolder(std::filesystem::path output, std::filesystem::path folder, FileDescriptor lock)
      : output_(std::move(output)), folder_(std::move(folder)), lock_(std::move(lock)) {}

  absl::Status Claim(const std::string& fingerprint) const;

  std::filesystem::path output_;
  std::filesystem::path folder_;
  FileDescriptor lock_;
};

}  // namespace bitsift::quantizer
