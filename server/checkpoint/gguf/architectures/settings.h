// What a GGUF file says of its model's mathematics: the keys of its architecture, and the tensors
// that stand for settings.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "server/checkpoint/gguf/architectures/architectures.h"
#include "server/checkpoint/gguf/gguf.h"

namespace bitsift::checkpoint {

// Keys are named without the architecture's prefix. Reading one records it as applied, so that any
// other can be refused. Before a download the file has no tensors.
class GgufSettings {
 public:
  // The file must outlive the result.
  static absl::StatusOr<GgufSettings> Of(const Gguf& gguf);

  const Gguf& file() const { return gguf_; }
  const GgufArchitecture& architecture() const { return architecture_; }
  int64_t layers() const { return layers_; }
  // With those of an MTP head, which follow the model's own.
  int64_t stored_layers() const { return stored_layers_; }

  std::string FullKey(std::string_view key) const;
  bool Has(std::string_view key) const { return gguf_.metadata.Has(FullKey(key)); }
  bool IsList(std::string_view key) const;
  bool IsApplied(std::string_view key) const { return applied_.contains(key); }
  void MarkApplied(std::string_view key) { applied_.emplace(key); }

  template <typename T>
  absl::StatusOr<T> Get(std::string_view key, std::optional<T> fallback = std::nullopt) {
    MarkApplied(key);
    return gguf_.metadata.Get<T>(FullKey(key), fallback);
  }

  // Copies each of `keys` that the file has to its member of `target`. T is bool or double.
  template <typename T>
  absl::Status Copy(const GgufNameMap& keys, Json& target);

  // A value for each of layers(), from a list or from one integer or bool.
  absl::StatusOr<std::vector<int64_t>> GetEach(std::string_view key,
                                               std::optional<int64_t> fallback = std::nullopt);
  // The value of all the layers that do not have 0, or else 0.
  absl::StatusOr<int64_t> GetShared(std::string_view key,
                                    std::optional<int64_t> fallback = std::nullopt);
  // As GetShared, from 1 to `most`.
  absl::StatusOr<int64_t> GetSize(std::string_view key, int64_t most = INT32_MAX);

  // Null if the file has no such tensor.
  const Gguf::Tensor* FindTensor(int64_t layer, std::string_view name) const;
  bool AnyLayerHas(std::string_view name) const;
  // The values of a short F32 vector of positive numbers; none if there is no such tensor.
  absl::StatusOr<std::vector<float>> ReadFactors(std::string_view whole_name) const;

  // UNIMPLEMENTED: `key` has a value that we cannot follow, for this reason.
  absl::Status Refuse(std::string_view key, std::string_view reason) const;

 private:
  GgufSettings(const Gguf& gguf, const GgufArchitecture& architecture)
      : gguf_(gguf), architecture_(architecture) {}

  const Gguf& gguf_;
  const GgufArchitecture& architecture_;
  int64_t layers_ = 0;
  int64_t stored_layers_ = 0;
  std::set<std::string, std::less<>> applied_;
};

}  // namespace bitsift::checkpoint
