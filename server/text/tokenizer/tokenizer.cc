#include "server/text/tokenizer/tokenizer.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "base/files.h"
#include "base/sharing/interruption.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/text/common/spelled_text.h"
#include "server/text/common/text_documents.h"
#include "server/text/tokenizer/alignment.h"
#include "server/text/tokenizer/detokenizer.h"
#include "server/text/tokenizer/files/tokenizer_file.h"
#include "server/text/tokenizer/parts.h"

namespace bitsift::text {
namespace {

// As in `tokenizers`, the ids written beside added tokens are ignored: a token that is in the
// vocabulary keeps its id there, and the others follow the vocabulary in order.
absl::flat_hash_map<std::string, int32_t> AssignIds(const BpeVocabulary& vocabulary,
                                                    std::span<AddedToken> tokens) {
  absl::flat_hash_map<std::string, int32_t> ids;
  int32_t next_id = vocabulary.count();
  for (AddedToken& token : tokens) {
    const auto [entry, is_new] = ids.try_emplace(token.content);
    if (is_new) entry->second = vocabulary.Find(token.content).value_or(next_id);
    token.id = entry->second;
    next_id = std::max(next_id, token.id + 1);
  }
  return ids;
}

absl::Status CheckIds(std::span<const int32_t> ids, int32_t size) {
  for (const int32_t id : ids) {
    if (id < 0 || id >= size) {
      return Invalid("token id %d is out of range: expected 0 to %d", id, size - 1);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckLength(std::string_view text) {
  if (text.size() <= Tokenizer::kMaxTextBytes) return absl::OkStatus();
  return Invalid("the text has %d bytes, and at most %d can be tokenized", text.size(),
                 Tokenizer::kMaxTextBytes);
}

// Gemma 4 writes nonsense without its BOS token, which some of its tokenizer.json files do not add.
std::string RequiredBos(const TextDocuments& documents) {
  const absl::StatusOr<Json> config = documents.ParseJson("config.json");
  if (!config.ok()) return "";
  const std::string family = GetMember<std::string>(*config, "model_type").value_or("");
  return family.starts_with("gemma4") ? "<bos>" : "";
}

bool IsInBrackets(std::string_view content) {
  return content.starts_with('<') || content.starts_with('[');
}

}  // namespace

absl::StatusOr<Tokenizer> Tokenizer::Load(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string json, ReadFile(path));
  absl::StatusOr<Tokenizer> tokenizer = Parse(json);
  RETURN_IF_ERROR(WithContext(tokenizer.status(), path.string()));
  return tokenizer;
}

absl::StatusOr<Tokenizer> Tokenizer::Parse(const TextDocuments& documents) {
  const auto parse = [&](std::string_view json, const std::string& source) {
    absl::StatusOr<Tokenizer> tokenizer = Parse(json, RequiredBos(documents));
    if (!tokenizer.ok()) tokenizer = WithContext(tokenizer.status(), documents.Describe(source));
    return tokenizer;
  };
  if (const std::string* json = documents.Find("tokenizer.json")) {
    return parse(*json, "tokenizer.json");
  }
  if (documents.Find("vocab.json") != nullptr) {
    ASSIGN_OR_RETURN(const std::string converted, ConvertGpt2Files(documents));
    return parse(converted, "vocab.json and merges.txt");
  }
  if (documents.Find("tiktoken.model") != nullptr) {
    ASSIGN_OR_RETURN(const std::string converted, ConvertTiktokenFile(documents));
    return parse(converted, "tiktoken.model");
  }
  return absl::ErrnoToStatus(ENOENT, "cannot read " + documents.Describe("tokenizer.json"));
}

absl::StatusOr<Tokenizer> Tokenizer::Parse(std::string_view json, const std::string& required_bos) {
  ASSIGN_OR_RETURN(TokenizerFile file, ParseTokenizerFile(json));
  std::vector<AddedToken> added_tokens = std::move(file.pipeline.added_tokens);
  auto added_ids = AssignIds(file.vocabulary, added_tokens);
  if (file.pipeline.prefix_ids.empty() && added_ids.contains(required_bos)) {
    file.pipeline.prefix_ids = {added_ids.at(required_bos)};
    file.pipeline.ensures_prefix = true;
  }
  int32_t size = file.vocabulary.size();
  absl::flat_hash_set<int32_t> all_ids;
  absl::flat_hash_set<int32_t> special_ids;
  for (const AddedToken& token : added_tokens) {
    size = std::max(size, token.id + 1);
    all_ids.insert(token.id);
    if (token.special) special_ids.insert(token.id);
  }
  RETURN_IF_ERROR(WithContext(CheckIds(file.pipeline.prefix_ids, size), "post_processor"));
  RETURN_IF_ERROR(WithContext(CheckIds(file.pipeline.suffix_ids, size), "post_processor"));
  ASSIGN_OR_RETURN(Bpe bpe, Bpe::Create(std::move(file.vocabulary), file.merges, file.pipeline.bpe,
                                        std::move(special_ids)));

  auto parts = std::make_shared<Parts>(
      Parts{std::move(file.pipeline), std::move(bpe), size, std::move(added_ids)});
  parts->added_bpe_tokens = parts->bpe.FindReachable(all_ids);
  for (AddedToken& token : added_tokens) {
    if (token.normalized) {
      ASSIGN_OR_RETURN(const MarkedText content,
                       parts->pipeline.normalizer.Apply(MarkedText(token.content)));
      token.content = content.view();
    }
    (token.normalized ? parts->normalized_matcher : parts->raw_matcher).Add(token);
    parts->added_tokens[token.id] = token;
  }
  return Tokenizer(std::move(parts));
}

absl::StatusOr<std::vector<int32_t>> Tokenizer::Encode(std::string_view text,
                                                       const EncodeOptions& options) const {
  RETURN_IF_ERROR(CheckLength(text));
  ASSIGN_OR_RETURN(std::vector<int32_t> ids, EncodeWithoutPostProcessor(MarkedText(text), {}));
  if (options.add_special_tokens) {
    const TokenizerPipeline& pipeline = parts_->pipeline;
    if (!pipeline.ensures_prefix || !HasPrefix(ids)) {
      ids.insert(ids.begin(), pipeline.prefix_ids.begin(), pipeline.prefix_ids.end());
    }
    ids.insert(ids.end(), pipeline.suffix_ids.begin(), pipeline.suffix_ids.end());
  }
  return ids;
}

absl::StatusOr<std::vector<int32_t>> Tokenizer::EncodeMarked(const MarkedText& text,
                                                             std::span<const int32_t> tags) const {
  ASSIGN_OR_RETURN(std::vector<int32_t> ids, EncodeWithoutPostProcessor(text, tags));
  const TokenizerPipeline& pipeline = parts_->pipeline;
  if (pipeline.ensures_prefix && !HasPrefix(ids)) {
    ids.insert(ids.begin(), pipeline.prefix_ids.begin(), pipeline.prefix_ids.end());
  }
  return ids;
}

bool Tokenizer::HasPrefix(std::span<const int32_t> ids) const {
  const auto prefix = std::ranges::search(ids, prefix_ids());
  if (prefix.empty()) return false;
  const absl::StatusOr<std::string> before = Decode({ids.begin(), prefix.begin()});
  return before.ok() && std::ranges::all_of(*before, absl::ascii_isspace);
}

absl::StatusOr<std::vector<int32_t>> Tokenizer::EncodeWithoutPostProcessor(
    const MarkedText& text, std::span<const int32_t> tags) const {
  RETURN_IF_ERROR(CheckLength(text.view()));
  if (const std::optional<size_t> offset = FindInvalidUtf8(text.view())) {
    return Invalid("the text is not valid UTF-8 at byte %d", *offset);
  }
  const Parts& parts = *parts_;
  ++std::atomic_ref(parts.encoded_texts);
  std::vector<int32_t> ids;
  Bpe::Workspace workspace;
  const auto encode_word = [&](std::string_view word) {
    if (!Interrupted()) parts.bpe.Encode(word, workspace, ids);
  };
  const auto encode_between_raw_tokens = [&](ByteRange raw) -> absl::Status {
    ASSIGN_OR_RETURN(const MarkedText normal, parts.pipeline.normalizer.Apply(text.Substring(raw)));
    return parts.normalized_matcher.Split(normal, tags, ids, [&](ByteRange piece) {
      const bool at_start = raw.begin == 0 && piece.begin == 0;
      return parts.pipeline.pre_tokenizer.ForEachWord(normal.view(piece), at_start, encode_word);
    });
  };
  RETURN_IF_ERROR(parts.raw_matcher.Split(text, tags, ids, encode_between_raw_tokens));
  if (Interrupted()) return absl::CancelledError("tokenizing was interrupted");
  return ids;
}

std::vector<int32_t> Tokenizer::FindTags(std::string_view text) const {
  std::vector<int32_t> tags;
  for (const auto& [content, id] : parts_->added_ids) {
    if (IsTag(id) && FindText(text, content) != std::string_view::npos) tags.push_back(id);
  }
  std::ranges::sort(tags);
  return tags;
}

bool Tokenizer::IsTag(int32_t id) const {
  const auto added = parts_->added_tokens.find(id);
  return added != parts_->added_tokens.end() &&
         (added->second.special || IsInBrackets(added->second.content));
}

std::string Tokenizer::SpellTag(int32_t id) const {
  const auto& added = parts_->added_tokens.at(id);
  return (added.special ? kHiddenTag : kVisibleTag) + added.content + kTagEnd;
}

absl::StatusOr<std::string> Tokenizer::Decode(std::span<const int32_t> ids,
                                              const DecodeOptions& options) const {
  RETURN_IF_ERROR(CheckIds(ids, std::max(size(), options.padded_size)));
  Detokenizer detokenizer(*this, {.skip_special_tokens = options.skip_special_tokens});
  Detokenizer::Decoded decoded;
  for (const int32_t id : ids) {
    detokenizer.Push(id, decoded);
    decoded.token_ends.clear();
  }
  detokenizer.Flush(decoded);
  return std::move(decoded.text);
}

std::vector<TokenText> Tokenizer::DecodeEach(std::span<const int32_t> ids) const {
  Detokenizer detokenizer(*this, {});
  Detokenizer::Decoded decoded;
  std::vector<TokenText> shares(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    shares[i].drops_space = detokenizer.drops_space();
    detokenizer.Push(ids[i], decoded);
  }
  detokenizer.Flush(decoded);
  for (size_t i = 0, begin = 0; i < ids.size(); begin = decoded.token_ends[i++]) {
    shares[i].bytes = decoded.text.substr(begin, decoded.token_ends[i] - begin);
  }
  return shares;
}

std::vector<TokenText> Tokenizer::Align(std::string_view text, std::span<const int32_t> ids) const {
  std::vector<TokenText> shares =
      DecodeEach(ids.first(ids.size() - parts_->pipeline.suffix_ids.size()));
  std::vector<DecodedToken> tokens;
  tokens.reserve(shares.size());
  for (size_t i = 0; i < shares.size(); ++i) {
    tokens.push_back({.bytes = shares[i].bytes, .unknown = ids[i] == parts_->bpe.unknown_id()});
  }
  const std::vector<std::string_view> found = FindTokensInText(text, tokens);
  for (size_t i = 0; i < shares.size(); ++i) {
    shares[i].drops_space |= shares[i].bytes.starts_with(' ') && !found[i].starts_with(' ');
    shares[i].bytes = found[i];
  }
  shares.resize(ids.size());
  return shares;
}

std::string Tokenizer::BytesInPlaceOf(const TokenText& share, int32_t id) const {
  std::string bytes = Detokenizer(*this, {}).BytesOf(id);
  if (share.drops_space && bytes.starts_with(' ')) bytes.erase(0, 1);
  return bytes;
}

std::vector<std::string> Tokenizer::TokenBytes(std::span<const int32_t> ids,
                                               std::span<const int32_t> spelled) const {
  const Detokenizer detokenizer(*this, {.skip_special_tokens = true});
  std::vector<std::string> bytes;
  bytes.reserve(ids.size());
  for (const int32_t id : ids) {
    bytes.push_back(detokenizer.Skips(id) ? "" : detokenizer.BytesOf(id));
    if (std::ranges::any_of(bytes.back(), IsOutsideUtf8)) bytes.back().clear();
    if (std::ranges::binary_search(spelled, id)) bytes.back() = SpellTag(id);
  }
  return bytes;
}

std::optional<int32_t> Tokenizer::FindToken(std::string_view token) const {
  const auto added = parts_->added_ids.find(std::string(token));
  return added == parts_->added_ids.end() ? parts_->bpe.vocabulary().Find(token) : added->second;
}

std::span<const int32_t> Tokenizer::prefix_ids() const { return parts_->pipeline.prefix_ids; }

int32_t Tokenizer::size() const { return parts_->size; }

int64_t Tokenizer::encoded_texts() const { return std::atomic_ref(parts_->encoded_texts); }

}  // namespace bitsift::text
