// Writing modules as one safetensors file.
#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "server/checkpoint/safetensors/tensor_files.h"
#include "server/quantize/run/host_model.h"

namespace bitsift::quantizer {

// What has been written so far.
struct Catalog {
  struct Entry {
    std::string format;
    std::vector<int64_t> shape;
    bool is_linear = false;  // and not a table
  };

  std::map<std::string, Entry> matrices;         // by their names in an unquantized model
  std::map<std::string, std::string> shards;     // by the names that are stored
  std::map<std::string, std::string> checksums;  // by file
  std::vector<std::string> basis_checksums;      // of the shards' records, in order
  int64_t bytes = 0;
};

// Tensors that own their data.
class TensorBundle {
 public:
  // Returns its data, all zeros, to be filled.
  std::span<std::byte> Add(const std::string& name, const char* type, int64_t element_bytes,
                           std::vector<int64_t> shape);

  const checkpoint::StoredTensors& tensors() const { return tensors_; }

 private:
  std::deque<std::vector<std::byte>> data_;
  checkpoint::StoredTensors tensors_;
};

// What a matrix takes in a file.
int64_t StoredBytes(Container container, QuantFormat format, int64_t rows, int64_t columns);

struct ShardTarget {
  std::filesystem::path path;
  Container container;
  std::string basis_record;  // empty: none
};

// `layout` has the modules' names and shapes in the new model.
absl::Status WriteShard(const ShardTarget& target, const std::vector<model::ModuleSpec>& layout,
                        const HostModules& modules, Catalog& catalog);

}  // namespace bitsift::quantizer
