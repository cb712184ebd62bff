// Exporting to compressed-tensors, which vLLM and transformers read. No scale of activations is
// stored.
#pragma once

#include "server/quantize/export/shard.h"

namespace bitsift::quantizer {

// These refuse what the format cannot express, and what vLLM selects no scheme for.
absl::Status CheckExportable(const model::ModelSpec& spec);
absl::Status CheckExportable(const model::TensorSpec& spec, QuantFormat format);
// For the matrices of one layer's experts: those that read its input, and those that give its
// output.
absl::Status CheckExportableExperts(const model::ModelSpec& spec, QuantFormat up, QuantFormat down);

// Of the codes and scales, in a quantized format that CheckExportable accepts.
int64_t CompressedBytes(QuantFormat format, int64_t rows, int64_t columns);

void AddCompressed(const std::string& module, const QuantMatrix& matrix, TensorBundle& bundle);

// config.json's "quantization_config".
Json CompressedSettings(const Catalog& catalog);

}  // namespace bitsift::quantizer
