// Cuts each operation into tiles for the threads. The arithmetic is in vector/.

#include "kernels/cpu/cpu_backend.h"

#include <algorithm>
#include <vector>

#include "base/status.h"
#include "base/thread_pool.h"
#include "kernels/cpu/panels.h"
#include "kernels/host_backend.h"

namespace bitsift {
namespace cpu {
namespace {

// Handing work to another core takes about as long as a pass over this many floats.
constexpr int64_t kFloatsWorthAThread = 4096;

const PanelWeights& Panels(const Weights* weights) {
  return *static_cast<const PanelWeights*>(weights);
}

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(const InstructionSet& instruction_set, int threads)
      : description_(instruction_set.description),
        kernels_(*instruction_set.kernels),
        pool_(threads) {}

  DeviceInfo device() const override {
    return {"cpu", absl::StrFormat("%s, %d thread%s", description_, pool_.threads(),
                                   pool_.threads() == 1 ? "" : "s")};
  }

  absl::StatusOr<std::unique_ptr<Weights>> Pack(const QuantMatrix& matrix) override {
    return PanelWeights::Pack(matrix, kernels_.panel_rows, arena_, pool_);
  }

  absl::StatusOr<int64_t> Reserve(const Limits& limits) override {
    const int64_t blocks = limits.tokens * CeilDiv(limits.columns, kBlockColumns);
    const int64_t float_bytes = blocks * kBlockColumns * sizeof(float);
    const int64_t integer_bytes = blocks * sizeof(InputBlock);
    row_floats_ = RoundUp(std::max<int64_t>(limits.columns, limits.vocabulary), kScratchQuantum);
    const int64_t row_bytes = pool_.threads() * row_floats_ * sizeof(float);
    ASSIGN_OR_RETURN(float_inputs_, Allocate(float_bytes));
    ASSIGN_OR_RETURN(integer_inputs_, Allocate(integer_bytes));
    ASSIGN_OR_RETURN(thread_rows_, Allocate(row_bytes));
    attention_tiles_.reserve(int64_t{limits.tokens} * limits.attention.heads / kQueriesPerTile +
                             limits.sequences);
    return float_bytes + integer_bytes + row_bytes;
  }

  int64_t KvPageBytes(const AttentionShape& shape) const override {
    return kernels_.kv_page_bytes(shape);
  }

  void GatherRows(const GatherRowsOp& op) override {
    ForEach(op.count, 1, [&](int64_t i, int /*thread*/) {
      Panels(op.table).DecodeRow(op.indexes[i], op.accumulate, op.output + i * op.table->columns());
    });
  }

  void Linear(const LinearOp& op) override {
    LinearWork work{.op = &op,
                    .output_width = op.output_width(),
                    .blocks = CeilDiv(op.columns(), kBlockColumns)};
    int64_t panels = 0;
    for (size_t i = 0; i < op.weights.size(); ++i) {
      const PanelWeights& weights = Panels(op.weights[i]);
      work.matrices[i] = &weights.matrix();
      if (i == 0 || !op.gated) panels += weights.panels();
      if (MultipliesInIntegers(weights.format().codec)) {
        work.integers = As<InputBlock>(integer_inputs_);
      } else {
        work.floats = As<float>(float_inputs_);
      }
    }
    ForEach(op.tokens, CeilDiv(kFloatsWorthAThread, op.columns()), [&](int64_t token, int thread) {
      kernels_.prepare_input(work, token, ThreadRow(thread));
    });

    ForEach(CeilDiv(op.tokens, kTokensPerPass) * panels, 1, [&](int64_t index, int /*thread*/) {
      const int first_token = index / panels * kTokensPerPass;
      LinearTile tile{.panel = index % panels,
                      .first_token = first_token,
                      .tokens = std::min(kTokensPerPass, op.tokens - first_token)};
      while (tile.panel >= Panels(op.weights[tile.matrix]).panels()) {
        tile.panel -= Panels(op.weights[tile.matrix]).panels();
        tile.first_row += op.weights[tile.matrix++]->rows();
      }
      kernels_.multiply(work, tile);
    });
  }

  void Attention(const AttentionOp& op) override {
    ForEach(op.batch.tokens, CeilDiv(kFloatsWorthAThread, op.shape.qkv_width()),
            [&](int64_t token, int /*thread*/) { kernels_.prepare_heads(op, token); });

    attention_tiles_.clear();
    for (int sequence = 0; sequence < op.batch.sequences; ++sequence) {
      const int tokens = op.batch.run_starts[sequence + 1] - op.batch.run_starts[sequence];
      const int queries = tokens * op.shape.heads / op.shape.kv_heads;
      for (int first = 0; first < queries; first += kQueriesPerTile) {
        attention_tiles_.push_back({sequence, first, std::min(kQueriesPerTile, queries - first)});
      }
    }
    const int64_t tiles = std::ssize(attention_tiles_);
    ForEach(op.shape.kv_heads * tiles, 1, [&](int64_t index, int /*thread*/) {
      kernels_.attend(op, attention_tiles_[index % tiles], index / tiles);
    });
  }

  void Sample(const SampleOp& op) override {
    ForEach(op.rows, 1, [&](int64_t row, int thread) {
      op.results[row] = kernels_.sample(op, row, ThreadRow(thread));
    });
  }

 private:
  void ForEach(int64_t count, int64_t grain, const auto& body) {
    pool_.ParallelFor(count, grain, [&](int64_t begin, int64_t end, int thread) {
      for (int64_t i = begin; i < end; ++i) body(i, thread);
    });
  }

  float* ThreadRow(int thread) const { return As<float>(thread_rows_) + thread * row_floats_; }

  std::string_view description_;
  const Kernels& kernels_;
  ThreadPool pool_;
  WeightArena arena_;
  Buffer float_inputs_;
  Buffer integer_inputs_;
  Buffer thread_rows_;
  int64_t row_floats_ = 0;
  std::vector<AttentionTile> attention_tiles_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> CreateCpuBackend(const cpu::InstructionSet& instruction_set, int threads) {
  return std::make_unique<cpu::CpuBackend>(instruction_set, threads);
}

}  // namespace bitsift
