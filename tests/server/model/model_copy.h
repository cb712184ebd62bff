#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/json.h"
#include "server/checkpoint/safetensors/tensor_files.h"
#include "tests/testing.h"

namespace bitsift::model {

// A model folder's config.json and tensors, to alter and then save. A failure throws.
class ModelCopy {
 public:
  struct Tensor {
    std::string dtype;
    std::vector<int64_t> shape;
    std::string data;
  };

  explicit ModelCopy(const std::filesystem::path& model)
      : config(ReadJsonObject(model / "config.json").value()) {
    const checkpoint::TensorFiles files = checkpoint::TensorFiles::Open(model).value();
    for (const auto& [name, stored] : files.tensors) {
      tensors[name] = {stored.dtype,
                       stored.shape,
                       {reinterpret_cast<const char*>(stored.data.data()), stored.data.size()}};
    }
  }

  // Deals the tensors to the shards in turn. The data of each starts at an odd address.
  const std::filesystem::path& Save(int shards = 1) const {
    std::map<std::string, std::pair<Json, std::string>> files;
    Json places;
    for (const auto& [name, tensor] : tensors) {
      const std::string file = shards == 1
                                   ? "model.safetensors"
                                   : absl::StrFormat("%d.safetensors", places.size() % shards);
      auto& [header, data] = files[file];
      header[name] = {{"dtype", tensor.dtype},
                      {"shape", tensor.shape},
                      {"data_offsets", {data.size(), data.size() + tensor.data.size()}}};
      data += tensor.data;
      places[name] = file;
    }
    for (const auto& [file, contents] : files) {
      std::string text = contents.first.dump();
      if (text.size() % 2 == 0) text += ' ';
      const uint64_t length = text.size();
      folder.Write(file,
                   std::string(reinterpret_cast<const char*>(&length), 8) + text + contents.second);
    }
    if (shards > 1) {
      folder.Write("model.safetensors.index.json", Json{{"weight_map", places}}.dump());
    }
    folder.Write("config.json", config.dump());
    return folder.path();
  }

  Json config;
  std::map<std::string, Tensor> tensors;
  TempFolder folder;
};

}  // namespace bitsift::model
