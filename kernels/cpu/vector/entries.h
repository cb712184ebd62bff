// This instruction set's members of Kernels.
#pragma once

#include "kernels/cpu/kernels.h"

namespace bitsift::cpu::BITSIFT_ISA {

void PrepareInput(const InputWork& work, int64_t columns, float* row);
void Multiply(const LinearWork& work, const LinearTile& tile);
void BoundPanel(const BoundWork* works, int tokens, int64_t panel);
int64_t KvPageBytes(const AttentionShape& shape);
void PrepareHeads(const AttentionOp& op, int token);
void Attend(const AttentionWork& work, const AttentionTile& tile, float* row);
void MergePartials(const AttentionWork& work, const AttentionTile& tile, float* row);
int64_t LatentPageBytes(const LatentShape& shape);
void PrepareLatent(const LatentAttentionOp& op, int token);
void AddNormed(const AddNormedOp& op, int token);
void SoftCap(const SoftCapOp& op);
void Shortlist(const ShortlistOp& op, int row, float* scratch);
void Logprobs(const LogprobsOp& op, int row, float* scratch);
SampleResult Sample(const SampleOp& op, int row, float* scratch);
void Gate(const GateOp& op, int token);
void GatedNorm(const GatedNormOp& op, int token, int64_t first);
void ConvolveStart(const CausalConvOp& op, int sequence, int first_channel);
void ConvolveLater(const CausalConvOp& op, int token);
void Recur(const RecurrenceOp& op, const RecurrenceTile& tile, float* scratch);

}  // namespace bitsift::cpu::BITSIFT_ISA
