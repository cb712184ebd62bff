#pragma once

#include <memory>

#include "kernels/backend.h"
#include "tests/kernels/cases.h"

namespace bitsift {

// An operation with its data on a device. Failures throw.
class Workload {
 public:
  virtual ~Workload() = default;

  // Queues the operation this many times.
  virtual void Run(int times) = 0;
  // Waits for everything that was queued.
  virtual void Finish() = 0;
};

// What a server without quantization would run in place of the case: one cuBLASLt product of bf16
// weights and inputs, with nothing before or after it. Each run takes the next of `copies` sets of
// weights. `gpu` is a CUDA back end.
std::unique_ptr<Workload> MakeCublasBaseline(Backend& gpu, const LinearCase& spec, int copies);

inline int64_t TotalRows(const LinearCase& spec) {
  int64_t rows = 0;
  for (const MatrixCase& matrix : spec.matrices) rows += matrix.rows;
  return rows;
}

}  // namespace bitsift
