#pragma once

#include "kernels/cuda/runtime/gpu.h"

namespace bitsift::gpu {

// Up to here, the weights of a row add up within 64 bits.
inline constexpr int kMaxVocabulary = 1 << 23;

void LaunchRecordTokens(const Queue& queue, const RecordTokensOp& op);

// The words of scratch memory that LaunchSample needs.
int64_t SampleScratchWords(const Queue& queue, const Limits& limits);

void LaunchMask(const Queue& queue, const MaskOp& op);
void LaunchBias(const Queue& queue, const BiasOp& op);
void LaunchLogprobs(const Queue& queue, const LogprobsOp& op);
void LaunchShortlist(const Queue& queue, const ShortlistOp& op);
void LaunchSample(const Queue& queue, const SampleOp& op, uint32_t* scratch);

}  // namespace bitsift::gpu
