// The reference's operations, and what they share.
#pragma once

#include <span>
#include <vector>

#include "kernels/ops/ops.h"

namespace bitsift::reference {

// Each operation specializes this, in the file that is named after its header in ops/. A program
// that lacks a specialization does not link.
template <typename T>
void Run(const T& op);

const QuantMatrix& SliceOf(const Weights& weights, int slice);
std::vector<float> RowOf(const Weights& weights, int slice, int64_t row, Precision precision);
double Dot(std::span<const float> a, const float* b);
void Normalize(const Norm& norm, std::span<float> values);
std::vector<float> Multiply(const Weights& stack, int slice, std::span<const float> input,
                            Precision precision, const float* bias = nullptr);
double Sigmoid(double x);
double Softplus(double x);
double Activate(Activation activation, double x);
double GatedUnit(Activation activation, double gate, double up);
double Capped(double x, double cap);

// The row of `op.input` for a token, after the norm.
std::vector<float> NormedInput(const LinearOp& op, int token);
double LogSumExp(std::span<const float> logits);

// The indexes of the `count` highest values, from the best down, the lowest among equals.
std::vector<int32_t> Best(std::span<const float> values, int count);

// A token's queries, keys and values, as attention norms, rotates and scales them. With
// KvSource::kCache, only its queries.
std::vector<float> PrepareHeads(const AttentionOp& op, int token);
// The cache's slot for a position, in pages of `slot_floats` for each token.
float* CacheSlot(const Batch& batch, std::byte* cache, int64_t page_gap, int64_t slot_floats,
                 int sequence, int position);
// Rounds a head's key or value as an 8-bit cache does. A wider type changes nothing.
void RoundToBytes(KvType type, std::span<float> head);

}  // namespace bitsift::reference
