#include "kernels/reference/reference_backend.h"

#include <vector>

#include "kernels/host_backend.h"
#include "kernels/reference/reference.h"

namespace bitsift {
namespace reference {
namespace {

struct ReferenceWeights final : Weights {
  explicit ReferenceWeights(std::span<const QuantMatrix* const> sources) : Weights(sources) {
    for (const QuantMatrix* source : sources) matrices.push_back(source->Rows(0, rows()));
  }

  std::vector<QuantMatrix> matrices;
};

class ReferenceBackend final : public HostBackend {
 public:
  DeviceInfo device() const override { return {"reference", "scalar float32"}; }

  absl::StatusOr<int64_t> Reserve(std::span<const Op> /*largest*/) override { return 0; }
  int64_t ScratchBytes(std::span<const Op> /*largest*/) const override { return 0; }

  int64_t KvPageBytes(const AttentionShape& shape) const override {
    return int64_t{sizeof(float)} * kPageTokens * 2 * shape.kv_heads * shape.head_size;
  }

  int64_t LatentPageBytes(const LatentShape& shape) const override {
    return int64_t{sizeof(float)} * kPageTokens * (shape.latent_size + shape.rope_size);
  }

  void Run(const Op& op) override {
    std::visit([](const auto& typed) { reference::Run(typed); }, op);
  }

 private:
  absl::StatusOr<std::unique_ptr<Weights>> PackSlices(std::span<const QuantMatrix* const> slices,
                                                      Residence /*residence*/) override {
    return std::make_unique<ReferenceWeights>(slices);
  }
};

}  // namespace

const QuantMatrix& SliceOf(const Weights& weights, int slice) {
  return static_cast<const ReferenceWeights&>(weights).matrices[slice];
}

std::vector<float> RowOf(const Weights& weights, int slice, int64_t row, Precision precision) {
  std::vector<float> values(weights.columns());
  SliceOf(weights, slice).DecodeRow(row, values, precision);
  return values;
}

}  // namespace reference

std::unique_ptr<Backend> CreateReferenceBackend() {
  return std::make_unique<reference::ReferenceBackend>();
}

}  // namespace bitsift
