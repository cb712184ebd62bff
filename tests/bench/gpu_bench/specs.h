// The parts that several kinds of case share.
#pragma once

#include <memory>

#include "base/json.h"
#include "kernels/cuda/runtime/cuda_backend.h"
#include "tests/kernels/cases.h"

namespace bitsift::bench {

// {"disable": ["dependent_launch", "wgmma", "graphs"], "activations": "int8" | "fp8",
//  "deterministic", "portable", "cublas", "slice_mb", "tune_seconds",
//  "kernel": "smallbatch" | "tiled" | "hopper" | "cublas", with "tile" and "splits"}, all optional.
CudaOptions CudaOptionsFrom(const Json& options);
std::unique_ptr<Backend> OpenGpu(const Json& options);

// As --quantize takes it, or with "_zero" after it for zero points, or "q4_k", "nvfp4" or
// "block_fp8".
QuantFormat FormatFrom(const Json& name);

// {"rows": [...], "columns", "format", "tokens"}, and optionally "normed", "gated", "accumulate".
LinearCase LinearCaseFrom(const Json& product);

// [[count, position, length], ...]: so many sequences, each with `length` tokens at `position`.
std::vector<RunCase> RunsFrom(const Json& runs);

// {"temperature", "top_k", "top_p"}, all optional. The default is greedy.
SamplingSettings SamplingFrom(const Json& sampling);

}  // namespace bitsift::bench
