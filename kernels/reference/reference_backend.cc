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

  absl::StatusOr<int64_t> Reserve(const Limits& /*limits*/) override { return 0; }

  int64_t KvPageBytes(const AttentionShape& shape) const override {
    return int64_t{sizeof(float)} * kPageTokens * 2 * shape.kv_heads * shape.head_size;
  }

  void GatherRows(const GatherRowsOp& op) override {
    float* output = op.output;
    for (int i = 0; i < op.count; ++i) {
      for (const float value :
           RowOf(*op.table, 0, op.indexes[i], PrecisionOf(i, op.coarse_count))) {
        *output = op.accumulate ? *output + op.scale * value : op.scale * value;
        ++output;
      }
    }
  }

  void Dequantize(const DequantizeOp& op) override {
    CountRejected(op);
    const int64_t rows = op.stack->rows();
    for (int i = 0; i < op.count; ++i) {
      if (!IsSlice(*op.stack, op.indexes[i])) continue;
      for (int64_t row = 0; row < rows; ++row) {
        StoreDequantized(op, (i * rows + row) * op.stack->columns(),
                         RowOf(*op.stack, op.indexes[i], row, Precision::kFull));
      }
    }
  }

  void Linear(const LinearOp& op) override { reference::Linear(op); }
  void ChosenRows(const ChosenRowsOp& op) override { reference::ChosenRows(op); }
  void Rescore(const RescoreOp& op) override { reference::Rescore(op); }
  void Route(const RouteOp& op) override { reference::Route(op); }
  void Experts(const ExpertsOp& op) override { reference::Experts(op); }
  void Attention(const AttentionOp& op) override { reference::Attention(op); }
  void AddNormed(const AddNormedOp& op) override { reference::AddNormed(op); }
  void SoftCap(const SoftCapOp& op) override { reference::SoftCap(op); }
  void Shortlist(const ShortlistOp& op) override { reference::Shortlist(op); }
  void Logprobs(const LogprobsOp& op) override { reference::Logprobs(op); }

  void Sample(const SampleOp& op) override {
    for (int row = 0; row < op.rows; ++row) op.results[row] = reference::Sample(op, row);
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
