#include "server/model/load/device_weights.h"

#include <map>

#include "base/status.h"
#include "kernels/copies.h"

namespace bitsift::model {
namespace {

class Loader {
 public:
  Loader(const WeightSource& source, const ModelOptions& options, Backend& backend,
         const EndWeights* lender)
      : source_(source),
        options_(options),
        backend_(backend),
        lender_(lender),
        pool_(options.threads) {
    for (const TensorSpec& spec : source.tensors()) {
      if (!source.Borrows(spec)) parameters_ += spec.rows * spec.columns;
    }
  }

  absl::StatusOr<DeviceWeights> Load() && {
    absl::Status status;
    // After a failure, the remaining tensors are passed over.
    const auto attempt = [&](auto load, const auto& what) {
      const auto result = status.ok() ? (this->*load)(what) : status;
      status = result.status();
      return result.value_or(nullptr);
    };
    weights_.model = AssembleWeights(
        source_.model(), {[&](const auto& parts) { return attempt(&Loader::LoadStack, parts); },
                          [&](const auto& specs) { return attempt(&Loader::LoadVectors, specs); }});
    RETURN_IF_ERROR(status);
    EndWeights& ends = weights_.model.ends;
    ends.embedding_mean = means_[ends.embedding];
    ends.head_mean = means_[ends.head.matrices[0]];
    ASSIGN_OR_RETURN(const std::vector<ExpertWeights> experts, ListExperts());
    if (options_.expert_cache_bytes > 0) {
      ASSIGN_OR_RETURN(weights_.cached_experts,
                       backend_.CacheExperts(experts, options_.expert_cache_bytes));
    }
    return std::move(weights_);
  }

 private:
  void Finish(const TensorPart& part) {
    source_.Release(part.tensor);
    loaded_ += part.rows * part.tensor.columns;
    if (options_.progress) options_.progress("Loading weights", loaded_, parameters_);
  }

  absl::StatusOr<const Weights*> LoadStack(std::span<const TensorPart> parts) {
    if (options_.abandoned != nullptr && *options_.abandoned) {
      return absl::CancelledError("the load was abandoned");
    }
    const TensorSpec& spec = parts[0].tensor;
    if (source_.Borrows(spec)) return Borrow(spec);
    if (spec.role == TensorRole::kVocabularyMatrix && source_.Quantizes(spec))
      return LoadCentred(parts[0]);
    ASSIGN_OR_RETURN(const std::vector<QuantMatrix> matrices, source_.Read(parts, pool_));
    std::vector<const QuantMatrix*> slices;
    slices.reserve(matrices.size());
    for (const QuantMatrix& matrix : matrices) slices.push_back(&matrix);
    // A step reads only a few rows of a per-layer table, which is often half of its model.
    const bool on_host =
        spec.role == TensorRole::kPerLayerTable ||
        (spec.role == TensorRole::kExpertMatrix && options_.expert_cache_bytes > 0);
    ASSIGN_OR_RETURN(weights_.matrices.emplace_back(),
                     backend_.Pack(slices, on_host ? Residence::kHost : Residence::kDevice));
    for (const TensorPart& part : parts) Finish(part);
    return weights_.matrices.back().get();
  }

  const Weights* Borrow(const TensorSpec& spec) {
    const bool is_head = spec.name == source_.head().name;
    const Weights* matrix = is_head ? lender_->head.matrices[0] : lender_->embedding;
    means_[matrix] = is_head ? lender_->head_mean : lender_->embedding_mean;
    return matrix;
  }

  absl::StatusOr<const Weights*> LoadCentred(const TensorPart& part) {
    ASSIGN_OR_RETURN(const CentredMatrix centred, source_.ReadCentred(part, pool_));
    ASSIGN_OR_RETURN(weights_.matrices.emplace_back(), backend_.Pack(centred.matrix));
    const Weights* matrix = weights_.matrices.back().get();
    if (centred.mean) {
      ASSIGN_OR_RETURN(weights_.matrices.emplace_back(), backend_.Pack(*centred.mean));
      means_[matrix] = weights_.matrices.back().get();
    }
    Finish(part);
    return matrix;
  }

  // Of each mixture. Fails unless they are as ExpertWeights asks.
  absl::StatusOr<std::vector<ExpertWeights>> ListExperts() const {
    std::vector<ExpertWeights> mixtures;
    for (int layer = 0; layer < source_.model().layer_count(); ++layer) {
      const std::vector<BlockSpec>& blocks = source_.model().layers[layer].blocks;
      for (size_t block = 0; block < blocks.size(); ++block) {
        if (!std::holds_alternative<MixtureSpec>(blocks[block])) continue;
        const ExpertWeights& experts =
            mixtures.emplace_back(ExpertsIn(weights_.model.layers[layer].ModulesOfBlock(block)));
        if (experts.up == nullptr || experts.gate->input_maps() == experts.up->input_maps())
          continue;
        return absl::UnimplementedError(absl::StrFormat(
            "an expert's gate and up matrices must order and scale their inputs alike, but those "
            "of layer %d differ",
            layer));
      }
    }
    return mixtures;
  }

  absl::StatusOr<const float*> LoadVectors(std::span<const TensorSpec> specs) {
    ASSIGN_OR_RETURN(const std::vector<float> values, source_.ReadVectors(specs, pool_));
    for (const TensorSpec& spec : specs) Finish({spec});
    ASSIGN_OR_RETURN(weights_.vectors.emplace_back(), CopyToDevice(backend_, values));
    return As<const float>(weights_.vectors.back());
  }

  const WeightSource& source_;
  const ModelOptions& options_;
  Backend& backend_;
  const EndWeights* lender_;
  ThreadPool pool_;
  int64_t parameters_ = 0;
  int64_t loaded_ = 0;
  DeviceWeights weights_;
  std::map<const Weights*, const Weights*> means_;  // of the matrices that were centred
};

}  // namespace

absl::StatusOr<DeviceWeights> LoadWeights(const WeightSource& source, const ModelOptions& options,
                                          Backend& backend, const EndWeights* lender) {
  return Loader(source, options, backend, lender).Load();
}

}  // namespace bitsift::model
