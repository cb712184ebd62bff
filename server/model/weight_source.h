#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/thread_pool.h"
#include "kernels/quant/quant_matrix.h"
#include "server/checkpoint/checkpoint.h"
#include "server/model/model.h"
#include "server/model/tensors.h"

namespace bitsift {

// A model's tensors in the formats that were asked for: from its checkpoint, or made at random.
class WeightSource {
 public:
  // Checks that the checkpoint has exactly the tensors that config.json calls for, with their
  // shapes and in types that we read.
  static absl::StatusOr<WeightSource> Open(const std::filesystem::path& folder,
                                           const WeightOptions& options);

  const ModelConfig& config() const { return config_; }
  const std::vector<TensorSpec>& tensors() const { return tensors_; }

  QuantFormat FormatOf(const TensorSpec& spec) const;
  TensorSummary Summarize(const TensorSpec& spec) const;

  // The result may point into the checkpoint. Call Release once it has been used.
  absl::StatusOr<QuantMatrix> Read(const TensorPart& part, ThreadPool& pool) const;
  void Release(const TensorPart& part) const;

 private:
  struct Stored {
    Codec codec;
    std::span<const std::byte> data;
  };

  WeightSource(ModelConfig config, const WeightOptions& options)
      : config_(std::move(config)), options_(options) {}

  absl::Status MatchCheckpoint();
  absl::StatusOr<Stored> Match(const TensorSpec& spec, const StoredTensor& tensor) const;
  std::span<const std::byte> DataOf(const TensorPart& part) const;
  bool IsTransposed(const TensorSpec& spec) const;
  std::vector<int64_t> StoredShape(const TensorSpec& spec) const;

  ModelConfig config_;
  WeightOptions options_;
  std::vector<TensorSpec> tensors_;
  std::optional<Checkpoint> checkpoint_;  // none for random weights
  std::map<std::string, Stored> stored_;  // by the names in `tensors_`
};

}  // namespace bitsift
