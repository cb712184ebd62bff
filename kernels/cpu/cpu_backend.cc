// Shares each operation among the threads. The arithmetic is in vector/.

#include "kernels/cpu/cpu_backend.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/experts.h"
#include "kernels/cpu/panels.h"
#include "kernels/cpu/rescorer.h"

namespace bitsift {
namespace cpu {
namespace {

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(const InstructionSet& instruction_set, int threads)
      : description_(instruction_set.description),
        kernels_(*instruction_set.kernels),
        workers_(kernels_, threads) {}

  DeviceInfo device() const override {
    const int threads = workers_.pool.threads();
    return {.name = "cpu",
            .description =
                absl::StrFormat("%s, %d thread%s", description_, threads, threads == 1 ? "" : "s"),
            .rounds_inputs = true};
  }

  absl::StatusOr<int64_t> Reserve(const Limits& limits) override {
    ASSIGN_OR_RETURN(const int64_t rows,
                     workers_.ReserveRows(std::max<int64_t>(limits.columns, limits.vocabulary)));
    ASSIGN_OR_RETURN(const int64_t inputs, products_.Reserve(limits));
    ASSIGN_OR_RETURN(const int64_t visits, mixture_.Reserve(limits));
    ASSIGN_OR_RETURN(const int64_t parts, attention_.Reserve(limits));
    rescorer_.Reserve(limits);
    return rows + inputs + visits + parts;
  }

  int64_t KvPageBytes(const AttentionShape& shape) const override {
    return kernels_.kv_page_bytes(shape);
  }

  void Upload(void* device, const void* host, int64_t bytes) override {
    constexpr int64_t kPart = 1 << 17;
    if (bytes <= kPart) return HostBackend::Upload(device, host, bytes);
    workers_.ForEach(CeilDiv(bytes, kPart), kPart / sizeof(float), [&](int64_t i, int /*thread*/) {
      HostBackend::Upload(static_cast<std::byte*>(device) + i * kPart,
                          static_cast<const std::byte*>(host) + i * kPart,
                          std::min(kPart, bytes - i * kPart));
    });
  }

  void GatherRows(const GatherRowsOp& op) override {
    const int64_t columns = op.table->columns();
    workers_.ForEach(op.count, kFloatsWorthAThread, [&](int64_t i, int thread) {
      const std::span<float> values(workers_.Row(thread), columns);
      PanelWeights::Of(op.table).DecodeRow(0, op.indexes[i], values,
                                           PrecisionOf(i, op.coarse_count));
      float* output = op.output + i * columns;
      for (const float value : values) {
        *output = op.accumulate ? *output + op.scale * value : op.scale * value;
        ++output;
      }
    });
  }

  void Dequantize(const DequantizeOp& op) override {
    CountRejected(op);
    const int64_t rows = op.stack->rows();
    const int64_t columns = op.stack->columns();
    workers_.ForEach(op.count * rows, columns, [&](int64_t i, int /*thread*/) {
      const int32_t slice = op.indexes[i / rows];
      if (!IsSlice(*op.stack, slice)) return;
      // This operation has no reserved memory.
      thread_local std::vector<float> values;
      values.resize(columns);
      PanelWeights::Of(op.stack).DecodeRow(slice, i % rows, values, Precision::kFull);
      StoreDequantized(op, i * columns, values);
    });
  }

  void Linear(const LinearOp& op) override {
    products_.Linear(
        op, std::array{TokenGroup{.tokens = op.tokens, .coarse_tokens = op.coarse_tokens}});
  }

  void ChosenRows(const ChosenRowsOp& op) override { products_.ChosenRows(op); }
  void Rescore(const RescoreOp& op) override { rescorer_.Run(op); }
  void Route(const RouteOp& op) override { mixture_.Route(op); }
  void Experts(const ExpertsOp& op) override { mixture_.Experts(op); }

  void Attention(const AttentionOp& op) override { attention_.Run(op); }

  void AddNormed(const AddNormedOp& op) override {
    workers_.ForEach(op.tokens, op.width,
                     [&](int64_t token, int /*thread*/) { kernels_.add_normed(op, token); });
  }

  void SoftCap(const SoftCapOp& op) override {
    workers_.pool.ParallelFor(op.count, kFloatsWorthAThread,
                              [&](int64_t begin, int64_t end, int /*thread*/) {
                                kernels_.soft_cap({end - begin, op.values + begin, op.cap});
                              });
  }

  void Shortlist(const ShortlistOp& op) override {
    workers_.ForEach(op.rows, op.vocabulary, [&](int64_t row, int thread) {
      kernels_.shortlist(op, row, workers_.Row(thread));
    });
  }

  void Logprobs(const LogprobsOp& op) override {
    workers_.ForEach(op.rows, op.vocabulary, [&](int64_t row, int thread) {
      kernels_.logprobs(op, row, workers_.Row(thread));
    });
  }

  void Sample(const SampleOp& op) override {
    workers_.ForEach(op.rows, op.vocabulary, [&](int64_t row, int thread) {
      op.results[row] = kernels_.sample(op, row, workers_.Row(thread));
    });
  }

 private:
  absl::StatusOr<std::unique_ptr<Weights>> PackSlices(std::span<const QuantMatrix* const> slices,
                                                      Residence /*residence*/) override {
    return PanelWeights::Pack(slices, kernels_.panel_rows, arena_, workers_.pool);
  }

  std::string_view description_;
  const Kernels& kernels_;
  Workers workers_;
  WeightArena arena_;
  Products products_{workers_};
  Rescorer rescorer_{workers_, products_};
  Mixture mixture_{workers_, products_};
  TiledAttention attention_{workers_};
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> CreateCpuBackend(const cpu::InstructionSet& instruction_set, int threads) {
  return std::make_unique<cpu::CpuBackend>(instruction_set, threads);
}

}  // namespace bitsift
