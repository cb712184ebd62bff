// The reference's operations, and what they share.
#pragma once

#include <span>
#include <vector>

#include "kernels/operations.h"

namespace bitsift::reference {

const QuantMatrix& SliceOf(const Weights& weights, int slice);
std::vector<float> RowOf(const Weights& weights, int slice, int64_t row, Precision precision);
double Dot(std::span<const float> a, const float* b);
void Normalize(const Norm& norm, std::span<float> values);
double Activate(Activation activation, double x);
double Capped(double x, double cap);

// The indexes of the `count` highest values, from the best down, the lowest among equals.
std::vector<int32_t> Best(std::span<const float> values, int count);

// What attention first does to a token's queries and keys, in place.
void NormAndRotate(const AttentionOp& op, int token);
// Rounds a head's key or value as an 8-bit cache does. Other types leave it alone.
void RoundToBytes(KvType type, std::span<float> head);

void Linear(const LinearOp& op);
void ChosenRows(const ChosenRowsOp& op);
void Rescore(const RescoreOp& op);
void Route(const RouteOp& op);
void Experts(const ExpertsOp& op);
void Attention(const AttentionOp& op);
void AddNormed(const AddNormedOp& op);
void SoftCap(const SoftCapOp& op);
void Shortlist(const ShortlistOp& op);
void Logprobs(const LogprobsOp& op);
SampleResult Sample(const SampleOp& op, int row);

}  // namespace bitsift::reference
