#include "server/text/tokenizer/bpe/vocabulary.h"

#include <algorithm>

#include "base/check.h"

namespace bitsift::text {

BpeVocabulary::BpeVocabulary(StringList tokens, std::span<const int32_t> ids)
    : tokens_(std::move(tokens)), spellings_(ids.empty() ? 0 : std::ranges::max(ids) + 1) {
  DCHECK(tokens_.size() == ids.size());
  ids_.reserve(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    ids_[tokens_[i]] = ids[i];
    spellings_[ids[i]] = tokens_[i];
  }
}

std::optional<int32_t> BpeVocabulary::Find(std::string_view token) const {
  const auto found = ids_.find(token);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace bitsift::text
