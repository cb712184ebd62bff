#include "server/model/device_weights.h"

#include "base/status.h"
#include "server/model/rope.h"

namespace bitsift {
namespace {

class Loader {
 public:
  Loader(const WeightSource& source, Backend& backend, int threads, const Progress& progress)
      : source_(source), backend_(backend), pool_(threads), progress_(progress) {
    for (const TensorSpec& spec : source.tensors()) parameters_ += spec.rows * spec.columns;
  }

  absl::StatusOr<DeviceWeights> Load(int context) && {
    const ModelConfig& config = source_.config();
    absl::Status status;
    // After a failure, the remaining tensors are passed over.
    const auto attempt = [&](auto load, const auto& what) {
      const auto result = status.ok() ? (this->*load)(what) : status;
      status = result.status();
      return result.value_or(nullptr);
    };
    weights_.model = AssembleWeights(
        config, {[&](const auto& spec) { return attempt(&Loader::LoadMatrix, spec); },
                 [&](const auto& specs) { return attempt(&Loader::LoadVectors, specs); }});
    RETURN_IF_ERROR(status);
    if (!config.rope_frequencies.empty()) {
      ASSIGN_OR_RETURN(weights_.rope, Upload(RopeTable(config.rope_frequencies, context, pool_)));
    }
    return std::move(weights_);
  }

 private:
  absl::StatusOr<QuantMatrix> Read(const TensorSpec& spec) {
    absl::StatusOr<QuantMatrix> matrix = source_.Read(spec, pool_);
    RETURN_IF_ERROR(WithContext(matrix.status(), "the tensor " + spec.name));
    return matrix;
  }

  void Finish(const TensorSpec& spec) {
    source_.Release(spec);
    loaded_ += spec.rows * spec.columns;
    if (progress_) progress_("Loading weights", loaded_, parameters_);
  }

  absl::StatusOr<const Weights*> LoadMatrix(const TensorSpec& spec) {
    ASSIGN_OR_RETURN(const QuantMatrix matrix, Read(spec));
    ASSIGN_OR_RETURN(weights_.matrices.emplace_back(), backend_.Pack(matrix));
    Finish(spec);
    return weights_.matrices.back().get();
  }

  absl::StatusOr<const float*> LoadVectors(std::span<const TensorSpec> specs) {
    std::vector<float> values;
    for (const TensorSpec& spec : specs) {
      ASSIGN_OR_RETURN(const QuantMatrix vector, Read(spec));
      values.resize(values.size() + spec.columns);
      vector.DecodeRow(0, std::span(values).last(spec.columns));
      Finish(spec);
    }
    return Upload(values);
  }

  absl::StatusOr<const float*> Upload(const std::vector<float>& values) {
    const int64_t bytes = std::span(values).size_bytes();
    ASSIGN_OR_RETURN(weights_.vectors.emplace_back(), backend_.Allocate(bytes));
    backend_.Upload(weights_.vectors.back().get(), values.data(), bytes);
    RETURN_IF_ERROR(backend_.Finish());
    return As<const float>(weights_.vectors.back());
  }

  const WeightSource& source_;
  Backend& backend_;
  ThreadPool pool_;
  const Progress& progress_;
  int64_t parameters_ = 0;
  int64_t loaded_ = 0;
  DeviceWeights weights_;
};

}  // namespace

absl::StatusOr<DeviceWeights> LoadWeights(const WeightSource& source, int context, Backend& backend,
                                          int threads, const Progress& progress) {
  return Loader(source, backend, threads, progress).Load(context);
}

}  // namespace bitsift
