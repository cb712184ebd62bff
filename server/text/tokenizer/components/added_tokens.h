#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/text/common/marked_text.h"

namespace bitsift::text {

// A token that is found in the text as a whole, before BPE sees it.
struct AddedToken {
  std::string content;
  int32_t id = 0;
  bool special = false;
  bool normalized = false;   // Matched in the normalized text.
  bool single_word = false;  // Does not match beside a letter or digit.
  bool lstrip = false;       // Swallows the white space before the token.
  bool rstrip = false;       // Swallows the white space after the token.
};

// Finds added tokens in a text: the leftmost first, and the longest of those that start there.
class AddedTokenMatcher {
 public:
  using TextVisitor = absl::FunctionRef<absl::Status(ByteRange between_tokens)>;

  void Add(const AddedToken& token);

  // Goes through the text in order, appending each token to `ids` and visiting what lies between.
  // A token that is special or among `tags` (sorted) does not match where it overlaps a mark.
  absl::Status Split(const MarkedText& text, std::span<const int32_t> tags,
                     std::vector<int32_t>& ids, TextVisitor visit) const;

 private:
  const AddedToken* LongestAt(const MarkedText& text, size_t begin,
                              std::span<const int32_t> tags) const;

  // A trie whose root is node 0.
  absl::flat_hash_map<std::pair<int32_t, char>, int32_t> children_;
  absl::flat_hash_map<int32_t, AddedToken> tokens_;  // By the node where they end.
  std::array<bool, 256> starts_token_{};
};

}  // namespace bitsift::text
