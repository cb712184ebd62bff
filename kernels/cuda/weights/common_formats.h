// The formats that most checkpoints have. Their GEMM kernels are compiled for the way in which they
// store scales and shifts, and in more tile sizes. All others decode that as they run.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/quant/scale_layout.h"

namespace bitsift::gpu {

// What a kernel needs to know of a packed format. With one level of scales, groups of any number of
// whole units are alike.
constexpr QuantFormat KernelFormat(QuantFormat format) {
  if (format.group_size > kGroupQuantum && format.scale_type != ScaleType::kTwoLevel)
    format.group_size = kScaleColumns;
  return format;
}

// Scales of bf16 or f32 that f16 can hold are converted at load, and so need no entry.
inline constexpr std::array kCommonFormats = {
    QuantFormat{Codec::kInt4, 32},                                        // also GPTQ, Q4_0
    QuantFormat{Codec::kInt4, 32, ScaleType::kF16, Shift::kZeroPoint},    // AWQ
    QuantFormat{Codec::kInt4, 32, ScaleType::kTwoLevel, Shift::kOffset},  // Q4_K
    QuantFormat{Codec::kInt5, 32, ScaleType::kTwoLevel, Shift::kOffset},  // Q5_K
    QuantFormat{Codec::kInt6, 16, ScaleType::kTwoLevel},                  // Q6_K
    QuantFormat{Codec::kInt8, 32},                                        // also Q8_0
    QuantFormat{Codec::kInt4Plus4, 32},
    QuantFormat{Codec::kFp4, 32},                    // also MXFP4
    QuantFormat{Codec::kFp4, 16, ScaleType::kE4m3},  // NVFP4
    QuantFormat{Codec::kFp8, 32},
    QuantFormat{Codec::kFp8, 32, ScaleType::kF32},  // block FP8
};

// For a packed format. One without scales is common too.
constexpr bool IsCommon(QuantFormat format) {
  return format.group_size == 0 || std::ranges::count(kCommonFormats, KernelFormat(format)) > 0;
}

}  // namespace bitsift::gpu
