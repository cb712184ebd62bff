#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace bitsift {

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

}  // namespace bitsift
