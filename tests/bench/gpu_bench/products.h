#pragma once

#include <memory>
#include <vector>

#include "kernels/cuda/runtime/cuda_backend.h"
#include "tests/bench/gpu_bench/kinds.h"
#include "tests/kernels/problems.h"

namespace bitsift::bench {

// Times a matrix product with the kernel, tile and splits that a case asks for, and compares its
// output with that of the portable kernels. Neighbouring cases share their weights and inputs, so a
// sweep spends its time on the GPU.
class Products {
 public:
  Json Measure(const Json& spec);

  // The same for each of the tuner's candidates, the built-in one first.
  Json Sweep(const Json& spec);

 private:
  Json MeasureWith(const Json& spec, const CudaOptions& options);

  // Weights are plain device memory. Any back end on the same GPU can multiply them, in 16 bits or
  // with the activations that they were packed for.
  struct Data {
    std::unique_ptr<Backend> packer;
    std::unique_ptr<Backend> portable;
    // The first has the inputs and the output, for the most tokens. The others only add weights.
    std::vector<std::unique_ptr<LinearProblem>> copies;
  };

  Kept<Data> data_;
  Kept<std::vector<float>> expected_;
};

}  // namespace bitsift::bench
