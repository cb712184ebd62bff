#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace bitsift::text {

// Many short strings, under 4 GiB in all, in one allocation. Views survive a move of the list.
class StringList {
 public:
  size_t size() const { return ends_.size(); }

  std::string_view operator[](size_t index) const {
    const uint32_t begin = index == 0 ? 0 : ends_[index - 1];
    return {bytes_.data() + begin, ends_[index] - begin};
  }

  void Add(std::string_view text) {
    bytes_.insert(bytes_.end(), text.begin(), text.end());
    ends_.push_back(bytes_.size());
  }

 private:
  std::vector<char> bytes_;
  std::vector<uint32_t> ends_;
};

// The tokens of a BPE model, as its file spells them, and their ids.
class BpeVocabulary {
 public:
  static constexpr int32_t kMaxId = (1 << 22) - 1;

  BpeVocabulary() = default;
  // ids[i], which is in [0, kMaxId], belongs to tokens[i].
  BpeVocabulary(StringList tokens, std::span<const int32_t> ids);
  BpeVocabulary(BpeVocabulary&&) = default;
  BpeVocabulary& operator=(BpeVocabulary&&) = default;

  int32_t count() const { return static_cast<int32_t>(ids_.size()); }

  // One more than the highest id.
  int32_t size() const { return static_cast<int32_t>(spellings_.size()); }

  std::optional<int32_t> Find(std::string_view token) const;

  // Empty for an id that no token has.
  std::string_view TokenOf(int32_t id) const {
    return id >= 0 && id < size() ? spellings_[id] : std::string_view();
  }

 private:
  StringList tokens_;  // `ids_` and `spellings_` point into this list.
  absl::flat_hash_map<std::string_view, int32_t> ids_;
  std::vector<std::string_view> spellings_;
};

}  // namespace bitsift::text
