#include "server/checkpoint/importers/module.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"

namespace bitsift::checkpoint {
namespace {

std::string ShapeText(const std::vector<int64_t>& shape) {
  return absl::StrJoin(shape, ", ", [](std::string* text, int64_t size) {
    *text += size == ModuleTensors::kAny ? "any" : std::to_string(size);
  });
}

}  // namespace

bool ModuleTensors::IsEmbedding() const {
  const std::string_view last = std::string_view(name_).substr(name_.rfind('.') + 1);
  return last.starts_with("embed") ? last != "embed_out" : last == "wte" || last == "wpe";
}

std::string ModuleTensors::NameOf(std::string_view part) const {
  return part.empty() ? name_ : name_ + separator_ + std::string(part);
}

const StoredTensor* ModuleTensors::Find(std::string_view part) const {
  const auto tensor = tensors_.find(NameOf(part));
  return tensor == tensors_.end() ? nullptr : &tensor->second;
}

absl::StatusOr<StoredTensor> ModuleTensors::Take(std::string_view part, Types types,
                                                 const std::vector<int64_t>& shape) {
  const std::string label =
      separator_ == '.' ? std::string(part) : NameOf(part).substr(name_.rfind('.') + 1);
  const auto node = tensors_.extract(NameOf(part));
  if (!node) return Invalid("the tensor %s is missing", label);
  const StoredTensor& tensor = node.mapped();
  if (std::ranges::count(types, tensor.dtype) == 0) {
    return Invalid("the tensor %s has the type %s: expected %s", label, tensor.dtype,
                   absl::StrJoin(types, " or ", absl::StreamFormatter()));
  }
  const auto fits = [](int64_t size, int64_t wanted) {
    return size > 0 && (wanted == kAny || wanted == size);
  };
  if (!std::ranges::equal(tensor.shape, shape, fits)) {
    return Invalid("the tensor %s has the shape [%.100s]: expected [%.100s]", label,
                   ShapeText(tensor.shape), ShapeText(shape));
  }
  taken_.push_back(tensor.data);
  return tensor;
}

absl::StatusOr<StoredTensor> ModuleTensors::TakeVector(std::string_view part, Types types,
                                                       int64_t count) {
  const StoredTensor* tensor = Find(part);
  const bool fits = tensor != nullptr && ElementsOf(*tensor) == count &&
                    (count == 1 || std::ranges::count(tensor->shape, count) == 1);
  return Take(part, types, fits ? std::vector(tensor->shape) : std::vector{count});
}

ModuleTensors ModuleTensors::Sibling(std::string_view name) const {
  return {name_.substr(0, name_.rfind('.') + 1) + std::string(name), tensors_, separator_};
}

}  // namespace bitsift::checkpoint
