#include "server/checkpoint/gguf/text/merges.h"

#include <algorithm>
#include <functional>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "server/checkpoint/common/model_files.h"

namespace bitsift::checkpoint {
namespace {

// SentencePiece's tokens have at most 16 characters by default. Finding a token's merges takes time
// quadratic in its length.
constexpr size_t kMaxTokenBytes = 256;

bool IsSpaces(std::string_view token) {
  while (token.starts_with(kMetaspace)) token.remove_prefix(kMetaspace.size());
  return token.empty();
}

// A file made from a tokenizer.json has the same score for all tokens. The tokens were learned in
// the order of their ids, except runs of spaces, which merge last.
absl::StatusOr<std::vector<double>> ReadScores(const GgufMetadata& metadata,
                                               const GgufVocabulary& vocabulary) {
  const size_t size = vocabulary.tokens.size();
  ASSIGN_OR_RETURN(std::vector<double> scores, metadata.GetArray<double>("tokenizer.ggml.scores"));
  if (scores.size() != size) {
    return Invalid("expected the scores of %d tokens, got %d", size, scores.size());
  }
  if (std::ranges::adjacent_find(scores, std::not_equal_to()) != scores.end()) return scores;
  for (size_t id = 0; id < size; ++id) {
    scores[id] = -static_cast<double>(IsSpaces(vocabulary.tokens[id]) ? size : id);
  }
  return scores;
}

}  // namespace

absl::StatusOr<std::vector<BpeMerge>> ReadMerges(const GgufMetadata& metadata) {
  constexpr const char* kKey = "tokenizer.ggml.merges";
  if (!metadata.Has(kKey)) return Invalid("the key \"%s\" is missing", kKey);
  ASSIGN_OR_RETURN(const auto lines, metadata.GetArray<std::string_view>(kKey));
  std::vector<BpeMerge> merges;
  merges.reserve(lines.size());
  for (const std::string_view line : lines) {
    const size_t space = line.find(' ', 1);
    if (space == std::string_view::npos) {
      return Invalid("merge %d must be two tokens, got %s", merges.size(), Quoted(line));
    }
    merges.push_back({line.substr(0, space), line.substr(space + 1)});
  }
  return merges;
}

absl::StatusOr<std::vector<BpeMerge>> MergesFromScores(const GgufMetadata& metadata,
                                                       const GgufVocabulary& vocabulary) {
  ASSIGN_OR_RETURN(const std::vector<double> scores, ReadScores(metadata, vocabulary));
  absl::flat_hash_set<std::string_view> normal;
  normal.reserve(scores.size());
  for (size_t id = 0; id < scores.size(); ++id) {
    if (vocabulary.types[id] == GgufVocabulary::kNormal) normal.insert(vocabulary.tokens[id]);
  }

  struct Scored {
    double score;
    BpeMerge merge;
  };
  std::vector<Scored> found;
  for (size_t id = 0; id < scores.size(); ++id) {
    if (vocabulary.types[id] != GgufVocabulary::kNormal) continue;
    const std::string_view token = vocabulary.tokens[id];
    if (token.size() > kMaxTokenBytes) {
      return Invalid("expected at most %d bytes in token %d, got %d", kMaxTokenBytes, id,
                     token.size());
    }
    for (size_t cut = 1; cut < token.size(); ++cut) {
      const BpeMerge merge = {token.substr(0, cut), token.substr(cut)};
      if (normal.contains(merge.left) && normal.contains(merge.right)) {
        found.push_back({scores[id], merge});
      }
    }
  }
  // Of equal scores SentencePiece takes the leftmost pair, so in a run one token keeps growing.
  std::ranges::stable_sort(found, std::greater(), [](const Scored& scored) {
    return std::pair(scored.score, scored.merge.left.size());
  });
  std::vector<BpeMerge> merges(found.size());
  std::ranges::transform(found, merges.begin(), &Scored::merge);
  return merges;
}

}  // namespace bitsift::checkpoint
