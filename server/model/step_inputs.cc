#include "server/model/step_inputs.h"

#include <algorithm>
#include <numeric>

#include "kernels/quant/quant_matrix.h"

namespace bitsift {
namespace {

constexpr int64_t kAlignment = 16;

template <typename T>
int64_t ArrayBytes(int64_t count) {
  return RoundUp(count * sizeof(T), kAlignment);
}

// Lays arrays out one after another, at the same offsets on both sides.
class Block {
 public:
  template <typename T>
  struct Array {
    T* host;
    T* device;
  };

  Block(std::byte* host, std::byte* device) : host_(host), device_(device) {}

  template <typename T>
  Array<T> Add(int64_t count) {
    const int64_t offset = bytes_;
    bytes_ += ArrayBytes<T>(count);
    return {reinterpret_cast<T*>(host_ + offset), reinterpret_cast<T*>(device_ + offset)};
  }

  template <typename T>
  T* Copy(const std::vector<T>& values) {
    const Array<T> array = Add<T>(std::ssize(values));
    std::ranges::copy(values, array.host);
    return array.device;
  }

  int64_t bytes() const { return bytes_; }

 private:
  std::byte* host_;
  std::byte* device_;
  int64_t bytes_ = 0;
};

Batch StageBatch(const StepPlan& plan, Block& block) {
  Batch batch{.tokens = static_cast<int>(plan.tokens.size()),
              .sequences = static_cast<int>(plan.runs.size())};
  const auto positions = block.Add<int32_t>(batch.tokens);
  const auto token_sequences = block.Add<int32_t>(batch.tokens);
  const auto run_starts = block.Add<int32_t>(batch.sequences + 1);
  const auto page_starts = block.Add<int32_t>(batch.sequences);
  int32_t token = 0;
  int32_t page = 0;
  for (int sequence = 0; sequence < batch.sequences; ++sequence) {
    const auto [position, length] = plan.runs[sequence];
    std::iota(positions.host + token, positions.host + token + length, position);
    std::fill_n(token_sequences.host + token, length, sequence);
    run_starts.host[sequence] = token;
    page_starts.host[sequence] = page;
    token += length;
    page += CeilDiv(position + length, kPageTokens);
    batch.longest_run = std::max(batch.longest_run, length);
    batch.longest_context = std::max(batch.longest_context, position + length);
  }
  run_starts.host[batch.sequences] = token;

  batch.positions = positions.device;
  batch.token_sequences = token_sequences.device;
  batch.run_starts = run_starts.device;
  batch.page_starts = page_starts.device;
  batch.pages = block.Copy(plan.pages);
  return batch;
}

}  // namespace

int64_t MaxStepInputBytes(const StepLimits& limits) {
  // Sequences that share pages each list them.
  const int64_t pages = limits.sequences * CeilDiv(limits.context, kPageTokens);
  return 4 * ArrayBytes<int32_t>(limits.tokens) + 2 * ArrayBytes<int32_t>(limits.sequences + 1) +
         ArrayBytes<int32_t>(pages) + ArrayBytes<SampleRequest>(limits.tokens);
}

StepInputs StageInputs(const StepPlan& plan, std::byte* staging, std::byte* device) {
  Block block(staging, device);
  return {.batch = StageBatch(plan, block),
          .tokens = block.Copy(plan.tokens),
          .samples = static_cast<int>(plan.samples.size()),
          .sample_tokens = block.Copy(plan.sample_tokens),
          .sample_requests = block.Copy(plan.samples),
          .bytes = block.bytes()};
}

}  // namespace bitsift
