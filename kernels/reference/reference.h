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
double Activate(Activation activation, double x);
double Capped(double x, double cap);

// The row of `op.input` for a token, after the norm.
std::vector<float> NormedInput(const LinearOp& op, int token);
double LogSumExp(std::span<const float> logits);

// The indexes of the `count` highest values, from the best down, the lowest among equals.
std::vector<int32_t> Best(std::span<const float> values, int count);

// What attention first does to a token's queries and keys, in place.
void NormAndRotate(const AttentionOp& op, int token);
// Rounds a head's key or value as an 8-bit cache does. A wider type changes nothing.
void RoundToBytes(KvType type, std::span<float> head);

}  // namespace bitsift::reference
