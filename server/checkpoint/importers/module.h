#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/checkpoint/common/contents.h"

namespace bitsift::checkpoint {

// The tensors of one module, such as model.layers.0.mlp.up_proj, by the last part of their names,
// such as "qweight".
//
// `transformers` keeps a stack of experts as a bare tensor, such as experts.down_proj, and its
// other parts after an underscore, such as experts.down_proj_scale_inv. The bare one is the part
// "".
class ModuleTensors {
 public:
  using Types = std::initializer_list<std::string_view>;
  // In an expected shape, any size above 0.
  static constexpr int64_t kAny = -1;

  ModuleTensors(std::string name, StoredTensors& tensors, char separator = '.')
      : name_(std::move(name)), tensors_(tensors), separator_(separator) {}

  const std::string& name() const { return name_; }
  bool IsEmbedding() const;

  // The tensor if it is there and has not been taken, or nullptr.
  const StoredTensor* Find(std::string_view part) const;

  // Removes a tensor from the checkpoint, and returns it. It must have one of `types`, and `shape`.
  absl::StatusOr<StoredTensor> Take(std::string_view part, Types types,
                                    const std::vector<int64_t>& shape);

  // As Take, for `count` elements in a row or a column, or as a scalar.
  absl::StatusOr<StoredTensor> TakeVector(std::string_view part, Types types, int64_t count);

  // Another module with the same parent.
  ModuleTensors Sibling(std::string_view name) const;

  // The data of every tensor taken so far.
  const std::vector<std::span<const std::byte>>& taken() const { return taken_; }

 private:
  std::string NameOf(std::string_view part) const;

  std::string name_;
  StoredTensors& tensors_;
  char separator_;
  std::vector<std::span<const std::byte>> taken_;
};

inline const ModuleTensors::Types kFloatTypes = {"F32", "F16", "BF16"};

}  // namespace bitsift::checkpoint
