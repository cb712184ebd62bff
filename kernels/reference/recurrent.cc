#include <algorithm>
#include <cmath>

#include "kernels/reference/reference.h"

namespace bitsift::reference {
namespace {

// The first `count` floats of an operation's state.
std::vector<float> LoadState(const auto& op, int sequence, int64_t count) {
  std::vector<float> state(count);
  for (int i = 0; i < count; ++i) {
    if (const float* stored = op.state.Before(op.batch, sequence, i)) state[i] = *stored;
  }
  return state;
}

void StoreState(const auto& op, int sequence, std::span<const float> state) {
  for (int i = 0; i < std::ssize(state); ++i) {
    if (float* stored = op.state.After(op.batch, sequence, i)) *stored = state[i];
  }
}

std::vector<float> KeyOrQuery(const RecurrenceOp& op, const float* rows, int64_t token, int head) {
  const float* first = rows + token * op.stride + int64_t{op.KeyHeadOf(head)} * op.shape.key_size;
  std::vector<float> values(first, first + op.shape.key_size);
  if (op.rule != RecurrenceRule::kDelta) return values;
  const double length = std::sqrt(Dot(values, first) + kUnitLengthEpsilon);
  for (float& value : values) value /= length;
  return values;
}

// `state` is [value_size][key_size].
void AdvanceHead(const RecurrenceOp& op, int64_t token, int head, std::span<float> state) {
  const RecurrenceShape& shape = op.shape;
  const std::vector<float> query = KeyOrQuery(op, op.queries, token, head);
  const std::vector<float> key = KeyOrQuery(op, op.keys, token, head);
  const int64_t scalar = token * op.step_stride + head;
  const double step = Softplus(double{op.steps[scalar]} + op.step_biases[head]);
  const double decay = std::exp(-step * std::exp(double{op.log_rates[head]}));
  const bool is_delta = op.rule == RecurrenceRule::kDelta;
  for (int64_t i = 0; i < shape.value_size; ++i) {
    const std::span<float> row = state.subspan(i * shape.key_size, shape.key_size);
    const int64_t channel = int64_t{head} * shape.value_size + i;
    const double value = op.values[token * op.stride + channel];
    const double update =
        is_delta ? Sigmoid(op.strengths[scalar]) * (value - decay * Dot(row, key.data()))
                 : step * value;
    for (size_t j = 0; j < row.size(); ++j) row[j] = decay * row[j] + key[j] * update;
    const double read = Dot(row, query.data());
    op.output[token * shape.value_width() + channel] =
        is_delta ? read / std::sqrt(shape.key_size) : read + op.skips[head] * value;
  }
}

}  // namespace

template <>
void Run(const CausalConvOp& op) {
  const int64_t channels = op.shape.channels;
  const int64_t kept = (op.shape.taps - 1) * channels;
  const auto gate = [&](const float* gates, int64_t token, int64_t channel) {
    return gates != nullptr ? gates[token * op.stride + channel] : 1;
  };
  for (int sequence = 0; sequence < op.batch.sequences; ++sequence) {
    std::vector<float> inputs = LoadState(op, sequence, kept);
    for (int64_t token = op.batch.run_starts[sequence]; token < op.batch.run_starts[sequence + 1];
         ++token) {
      for (int64_t i = 0; i < channels; ++i)
        inputs.push_back(op.input[token * op.stride + i] * gate(op.input_gates, token, i));
      const std::span<const float> window = std::span(inputs).last(kept + channels);
      for (int64_t i = 0; i < channels; ++i) {
        double sum = op.bias != nullptr ? op.bias[i] : 0;
        for (int64_t j = i; j < std::ssize(window); j += channels)
          sum += double{op.weights[j]} * window[j];
        op.output[token * channels + i] =
            Activate(op.activation, sum) * gate(op.output_gates, token, i);
      }
    }
    StoreState(op, sequence, std::span(inputs).last(kept));
  }
}

template <>
void Run(const RecurrenceOp& op) {
  const int64_t head_floats = int64_t{op.shape.key_size} * op.shape.value_size;
  for (int sequence = 0; sequence < op.batch.sequences; ++sequence) {
    std::vector<float> state = LoadState(op, sequence, op.shape.heads * head_floats);
    for (int token = op.batch.run_starts[sequence]; token < op.batch.run_starts[sequence + 1];
         ++token) {
      for (int head = 0; head < op.shape.heads; ++head)
        AdvanceHead(op, token, head, std::span(state).subspan(head * head_floats, head_floats));
    }
    StoreState(op, sequence, state);
  }
}

}  // namespace bitsift::reference
