// Prompt lookup: a reply that has begun to repeat earlier text is likely to go on with it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "absl/container/flat_hash_map.h"

namespace bitsift::engine {

// An earlier place in a text that its end repeats.
struct NgramMatch {
  static constexpr int kLongest = 32;

  int next = 0;    // the index of the token that followed there
  int length = 0;  // of the tokens that agree, up to kLongest
  // It lies just after where a long copy broke off, as when the reply has edited a word.
  bool resumes_copy = false;
  int32_t token = 0;  // that at `next`, or what the copy has been putting in its place
};

// An index of one sequence's own tokens, so that no request's timing depends on another's text.
class NgramIndex {
 public:
  // Takes in the tokens that are new. `known` must start with those of the last call. The work of a
  // call is bounded, so a long prompt takes several.
  void Update(std::span<const int32_t> known);

  // The longest match for the end of `text`, which is the known tokens and then any guesses.
  std::optional<NgramMatch> Find(std::span<const int32_t> text) const;

 private:
  // Where the latest long copy has got to, in its source and in itself.
  struct Copy {
    int from = 0;
    int to = 0;
  };

  int32_t Replacement(int32_t token) const;
  // How many of the tokens before index `next` are the text's last ones, or were replaced by them.
  int MatchLength(std::span<const int32_t> text, int next) const;
  void FollowCopy(std::span<const int32_t> known);
  std::optional<NgramMatch> FindNearCopy(std::span<const int32_t> text) const;

  // From the hash of an n-gram to the index of the token that last followed it.
  absl::flat_hash_map<uint32_t, int32_t> followers_;
  int indexed_ = 0;
  std::optional<Copy> copy_;
  // The tokens that a copy has last replaced by others, as when it renames a variable.
  absl::flat_hash_map<int32_t, int32_t> replacements_;
};

}  // namespace bitsift::engine
