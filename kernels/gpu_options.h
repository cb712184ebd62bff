#pragma once

namespace bitsift {

// What a GPU multiplies large batches in.
enum class Activations { k16Bit, kInt8, kFp8 };

struct GpuOptions {
  Activations activations = Activations::k16Bit;
  bool deterministic = false;  // a token's results do not depend on its batch
  bool portable = false;       // uses nothing that only sm_90 has
};

}  // namespace bitsift
