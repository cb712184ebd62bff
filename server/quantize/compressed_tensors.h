// Exporting to compressed-tensors, which vLLM and transformers read. Only weights are quantized.
#pragma once

#include "server/quantize/shard.h"

namespace bitsift::quantizer {

// These refuse what the format cannot express.
absl::Status CheckExportable(const ModelConfig& config);
absl::Status CheckExportable(const TensorSpec& spec, QuantFormat format);

// Of the codes and scales, in a quantized format that CheckExportable accepts.
int64_t CompressedBytes(QuantFormat format, int64_t rows, int64_t columns);

void AddCompressed(const std::string& module, const QuantMatrix& matrix, TensorBundle& bundle);

// config.json's "quantization_config".
Json CompressedSettings(const Catalog& catalog);

}  // namespace bitsift::quantizer
