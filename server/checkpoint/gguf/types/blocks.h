// GGUF's tensor types (ggml_type). A row is a run of blocks, each with the codes and scales of its
// weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/thread_pool.h"
#include "kernels/quant/quant_matrix.h"

namespace bitsift::checkpoint {

struct GgmlType {
  int64_t BytesOf(int64_t count) const { return count / weights * bytes; }

  uint32_t id;
  std::string_view name;
  int weights;  // in a block
  int bytes;
  QuantFormat format;  // our format that holds the same values exactly
  // Fills a row of a matrix in `format`. `codes` is scratch, a byte for each weight.
  void (*import_row)(const std::byte* blocks, std::span<uint8_t> codes, QuantMatrix& matrix,
                     int64_t row);
};

// A type that we cannot run is UNIMPLEMENTED, and named.
absl::StatusOr<const GgmlType*> FindGgmlType(uint32_t id);

// `blocks_of` says where each row is stored, and is called from the pool's threads.
QuantMatrix ImportBlocks(const GgmlType& type, int64_t rows, int64_t columns,
                         absl::FunctionRef<const std::byte*(int64_t row)> blocks_of,
                         ThreadPool& pool);

}  // namespace bitsift::checkpoint
