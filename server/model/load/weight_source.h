#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/thread_pool.h"
#include "kernels/quant/quant_matrix.h"
#include "server/checkpoint/checkpoint.h"
#include "server/model/blocks/model_weights.h"
#include "server/model/load/stored_forms.h"
#include "server/model/model.h"

namespace bitsift::weight_cache {
class Entry;
}  // namespace bitsift::weight_cache

namespace bitsift::model {

struct CentredMatrix {
  QuantMatrix matrix;
  std::optional<QuantMatrix> mean;  // one row, which is missing from each of `matrix`
};

// A model's tensors in the formats that were asked for: from its checkpoint, or made at random.
class WeightSource {
 public:
  // Checks that the checkpoint has exactly the tensors that config.json calls for, with their
  // shapes and in types that we read.
  static absl::StatusOr<WeightSource> Open(const std::filesystem::path& folder,
                                           const WeightOptions& options);

  // Whether the checkpoint has tensors of an MTP head, which this source leaves out.
  bool stores_mtp_head() const { return stores_mtp_head_; }
  // That head as a model of its own, with the same checks and formats. This must outlive it.
  absl::StatusOr<WeightSource> OpenMtpHead() const;
  // Whether an MTP head's embedding or LM head is its model's, and so is loaded already.
  bool Borrows(const TensorSpec& spec) const { return borrowed_.contains(spec.name); }

  const ModelSpec& model() const { return model_; }
  const std::vector<TensorSpec>& tensors() const { return tensors_; }
  const TensorSpec& embedding() const { return tensors_.front(); }
  const TensorSpec& head() const;  // the embedding, if the two are tied

  // What the checkpoint holds and the model does not use, a line each.
  std::vector<std::string> notes() const;

  QuantFormat FormatOf(const TensorSpec& spec) const;
  // Whether the checkpoint has the tensor in floats, and Read quantizes it.
  bool Quantizes(const TensorSpec& spec) const;
  TensorSummary Summarize(const TensorSpec& spec) const;

  // A matrix for each part. They may point into the checkpoint: call Release once they are used.
  absl::StatusOr<std::vector<QuantMatrix>> Read(std::span<const TensorPart> parts,
                                                ThreadPool& pool) const;
  // Like Read, for an embedding or a head that Quantizes. A DominantMeanRow is taken out first.
  absl::StatusOr<CentredMatrix> ReadCentred(const TensorPart& part, ThreadPool& pool) const;
  // A tensor of the checkpoint as it is stored, with any padding.
  absl::StatusOr<QuantMatrix> Import(const TensorSpec& spec, ThreadPool& pool) const;
  // Their values, end to end, as the forward pass uses them.
  absl::StatusOr<std::vector<float>> ReadVectors(std::span<const TensorSpec> specs,
                                                 ThreadPool& pool) const;
  void Release(const TensorSpec& spec) const;

 private:
  WeightSource(std::filesystem::path path, ModelSpec model, const WeightOptions& options)
      : path_(std::move(path)), model_(std::move(model)), options_(options) {}

  void Borrow(const WeightSource& lender, TensorsByName& weights);
  absl::Status MatchTensors(TensorsByName unused);
  absl::Status CheckExpertFormats() const;
  absl::Status Match(const TensorSpec& spec, const checkpoint::StoredWeight& weight) const;
  void ExpectInCache() const;
  // From the cache if this source has one and Quantizes the part, and otherwise from `convert`.
  // `variant` tells apart the ways to convert one part.
  absl::StatusOr<QuantMatrix> Cached(const TensorPart& part, std::string_view variant,
                                     absl::FunctionRef<absl::StatusOr<QuantMatrix>()> convert,
                                     ThreadPool& pool) const;
  absl::StatusOr<QuantMatrix> Convert(const TensorPart& part, QuantMatrix matrix, ThreadPool& pool,
                                      Precision favoured = Precision::kCoarse) const;
  absl::StatusOr<QuantMatrix> ConvertCentred(const TensorPart& part, const QuantMatrix& rows,
                                             const QuantMatrix& mean, ThreadPool& pool) const;
  bool IsTransposed(const TensorSpec& spec) const;
  std::vector<int64_t> StoredShape(const TensorSpec& spec) const;

  std::filesystem::path path_;
  ModelSpec model_;
  WeightOptions options_;
  std::vector<TensorSpec> tensors_;
  std::optional<checkpoint::Checkpoint> checkpoint_;  // none for random weights
  std::deque<checkpoint::StoredWeight> derived_;      // from the checkpoint's
  TensorsByName stored_;                              // by the names in `tensors_`
  std::set<std::string> borrowed_;
  bool stores_mtp_head_ = false;
  weight_cache::Entry* cache_ = nullptr;  // which an MTP head shares with its model
};

}  // namespace bitsift::model
