#include "server/text/tokenizer/files/pipeline.h"

#include <nlohmann/json.hpp>
#include <span>

#include "base/status.h"
#include "base/utf8.h"

namespace bitsift::text {
namespace {

using Behavior = PreTokenizer::Split::Behavior;
using Prepend = PreTokenizer::Metaspace::Prepend;

// Pre-tokenizers call each other, so their number bounds the depth of the stack.
constexpr size_t kMaxSequence = 32;

// The split that GPT-2 defined, and that ByteLevel implies.
constexpr const char* kByteLevelRegex =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// The Digits pre-tokenizer uses Rust's own tables, which have the numerals of Unicode 17. The
// regular expressions' tables lack those.
constexpr const char* kDigitRegex = R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])";

absl::Status Unsupported(std::string_view what) {
  return absl::UnimplementedError(absl::StrFormat("%.100s is not supported", what));
}

// The elements of the member `key`; none if it is absent.
absl::StatusOr<std::span<const Json>> GetList(const Json& object, const char* key) {
  const Json* list = FindMember(object, key);
  if (list == nullptr) return std::span<const Json>();
  if (!list->is_array()) return Invalid("\"%s\" must be a list, got %s", key, list->type_name());
  return std::span(list->get_ref<const Json::array_t&>());
}

absl::StatusOr<TextPattern> ReadPattern(const Json& step) {
  const Json* pattern = FindMember(step, "pattern");
  if (pattern == nullptr) return Invalid("\"pattern\" is missing");
  const bool is_regex = FindMember(*pattern, "Regex") != nullptr;
  ASSIGN_OR_RETURN(std::string text,
                   GetMember<std::string>(*pattern, is_regex ? "Regex" : "String"));
  if (text.empty()) return Unsupported("an empty pattern");
  return is_regex ? TextPattern::Regex(text) : TextPattern::Literal(std::move(text));
}

absl::StatusOr<PreTokenizer::Metaspace> ReadMetaspace(const Json& step) {
  ASSIGN_OR_RETURN(const std::string space, GetMember<std::string>(step, "replacement"));
  if (space.empty() || space.size() != CharacterLength(space[0])) {
    return Invalid("\"replacement\" must be one character, got \"%.60s\"", space);
  }
  ASSIGN_OR_RETURN(const bool prefix, GetMember<bool>(step, "add_prefix_space", true));
  ASSIGN_OR_RETURN(const auto scheme, GetMember<std::string>(step, "prepend_scheme", "always"));
  if (!prefix || scheme == "never") return PreTokenizer::Metaspace{space, Prepend::kNever};
  if (scheme == "first") return PreTokenizer::Metaspace{space, Prepend::kFirst};
  if (scheme == "always") return PreTokenizer::Metaspace{space, Prepend::kAlways};
  return Unsupported("prepend_scheme " + scheme);
}

absl::StatusOr<Behavior> ReadBehavior(const Json& step) {
  ASSIGN_OR_RETURN(const std::string name, GetMember<std::string>(step, "behavior"));
  if (name == "Removed") return Behavior::kRemoved;
  if (name == "Isolated") return Behavior::kIsolated;
  if (name == "MergedWithPrevious") return Behavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::kMergedWithNext;
  if (name == "Contiguous") return Behavior::kContiguous;
  return Unsupported("behavior " + name);
}

// The ids that a TemplateProcessing step gives one of its special tokens.
absl::StatusOr<std::vector<int32_t>> ReadSpecialIds(const Json& step, const Json& token) {
  ASSIGN_OR_RETURN(const std::string name, GetMember<std::string>(token, "id"));
  const Json* table = FindMember(step, "special_tokens");
  const Json* entry = table == nullptr ? nullptr : FindMember(*table, name);
  if (entry == nullptr) return Invalid("\"special_tokens\" lacks \"%.60s\"", name);
  ASSIGN_OR_RETURN(const std::span<const Json> list, GetList(*entry, "ids"));
  std::vector<int32_t> ids;
  for (const Json& id : list) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() > BpeVocabulary::kMaxId) {
      return Invalid("expected a token id for \"%.60s\", got %.60s", name, id.dump());
    }
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

class PipelineReader {
 public:
  absl::StatusOr<TokenizerPipeline> Read(const Json& settings) && {
    RETURN_IF_ERROR(WithContext(ReadModel(settings), "model"));
    RETURN_IF_ERROR(WithContext(ReadAddedTokens(settings), "added_tokens"));
    if (FindMember(settings, "decoder") == nullptr) return Unsupported("a missing decoder");
    for (const Stage& stage : {
             Stage{"normalizer", "normalizers", &PipelineReader::AddNormalizer},
             Stage{"pre_tokenizer", "pretokenizers", &PipelineReader::AddPreTokenizer},
             Stage{"post_processor", "processors", &PipelineReader::AddPostProcessor},
             Stage{"decoder", "decoders", &PipelineReader::AddDecoder},
         }) {
      steps_in_stage_ = 0;
      if (const Json* step = FindMember(settings, stage.key)) {
        RETURN_IF_ERROR(WithContext(AddStep(stage, *step), stage.key));
      }
    }
    return std::move(pipeline_);
  }

 private:
  struct Stage {
    const char* key;
    const char* sequence_key;
    absl::Status (PipelineReader::*add)(const std::string& type, const Json& step);
  };

  absl::Status AddStep(const Stage& stage, const Json& step) {
    if (++steps_in_stage_ > kMaxSequence) return Invalid("more than %d steps", kMaxSequence);
    ASSIGN_OR_RETURN(const std::string type, GetMember<std::string>(step, "type"));
    if (type != "Sequence") return (this->*stage.add)(type, step);
    ASSIGN_OR_RETURN(const std::span<const Json> children, GetList(step, stage.sequence_key));
    for (const Json& child : children) RETURN_IF_ERROR(AddStep(stage, child));
    return absl::OkStatus();
  }

  absl::Status ReadModel(const Json& settings) {
    const Json* model = FindMember(settings, "model");
    if (model == nullptr) return Invalid("it is missing");
    ASSIGN_OR_RETURN(const std::string type, GetMember<std::string>(*model, "type", "BPE"));
    if (type != "BPE") return Unsupported(type);
    if (FindMember(*model, "vocab") == nullptr || FindMember(*model, "merges") == nullptr) {
      return Invalid("expected a BPE model, with \"vocab\" and \"merges\"");
    }
    ASSIGN_OR_RETURN(const double dropout, GetMember<double>(*model, "dropout", 0));
    if (dropout != 0) return Unsupported("dropout");
    for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
      ASSIGN_OR_RETURN(const std::string affix, GetMember<std::string>(*model, key, ""));
      if (!affix.empty()) return Unsupported(key);
    }
    BpeOptions& bpe = pipeline_.bpe;
    ASSIGN_OR_RETURN(bpe.byte_fallback, GetMember<bool>(*model, "byte_fallback", false));
    ASSIGN_OR_RETURN(bpe.ignore_merges, GetMember<bool>(*model, "ignore_merges", false));
    ASSIGN_OR_RETURN(bpe.fuse_unknown, GetMember<bool>(*model, "fuse_unk", false));
    ASSIGN_OR_RETURN(bpe.unknown_token, GetMember<std::string>(*model, "unk_token", ""));
    return absl::OkStatus();
  }

  absl::Status ReadAddedTokens(const Json& settings) {
    ASSIGN_OR_RETURN(const std::span<const Json> entries, GetList(settings, "added_tokens"));
    for (const Json& entry : entries) {
      AddedToken token;
      ASSIGN_OR_RETURN(token.content, GetMember<std::string>(entry, "content"));
      ASSIGN_OR_RETURN(token.special, GetMember<bool>(entry, "special", false));
      ASSIGN_OR_RETURN(token.normalized, GetMember<bool>(entry, "normalized", !token.special));
      ASSIGN_OR_RETURN(token.single_word, GetMember<bool>(entry, "single_word", false));
      ASSIGN_OR_RETURN(token.lstrip, GetMember<bool>(entry, "lstrip", false));
      ASSIGN_OR_RETURN(token.rstrip, GetMember<bool>(entry, "rstrip", false));
      if (!token.content.empty()) pipeline_.added_tokens.push_back(std::move(token));
    }
    return absl::OkStatus();
  }

  absl::Status AddNormalizer(const std::string& type, const Json& step) {
    auto& steps = pipeline_.normalizer.steps;
    if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
      steps.emplace_back(
          Normalizer::NormalForm{.compose = type.back() == 'C', .compatibility = type[2] == 'K'});
    } else if (type == "Prepend") {
      ASSIGN_OR_RETURN(std::string prefix, GetMember<std::string>(step, "prepend"));
      steps.emplace_back(Normalizer::Prepend{std::move(prefix)});
    } else if (type == "Replace") {
      ASSIGN_OR_RETURN(TextPattern pattern, ReadPattern(step));
      ASSIGN_OR_RETURN(std::string content, GetMember<std::string>(step, "content"));
      steps.emplace_back(Normalizer::Replace{std::move(pattern), std::move(content)});
    } else {
      return Unsupported(type);
    }
    return absl::OkStatus();
  }

  absl::Status AddSplit(absl::StatusOr<TextPattern> pattern, Behavior behavior,
                        bool invert = false) {
    RETURN_IF_ERROR(pattern.status());
    pipeline_.pre_tokenizer.steps.emplace_back(
        PreTokenizer::Split{*std::move(pattern), behavior, invert});
    return absl::OkStatus();
  }

  absl::Status AddPreTokenizer(const std::string& type, const Json& step) {
    // Words stay raw bytes until BPE, so no step can see them in the byte-level alphabet.
    if (pipeline_.bpe.byte_level) return Unsupported(type + " after ByteLevel");
    auto& steps = pipeline_.pre_tokenizer.steps;
    if (type == "ByteLevel") {
      pipeline_.bpe.byte_level = true;
      ASSIGN_OR_RETURN(const bool prefix, GetMember<bool>(step, "add_prefix_space"));
      ASSIGN_OR_RETURN(const bool split, GetMember<bool>(step, "use_regex", true));
      if (prefix) steps.emplace_back(PreTokenizer::Metaspace{" ", Prepend::kAlways});
      if (!split) return absl::OkStatus();
      return AddSplit(TextPattern::Regex(kByteLevelRegex), Behavior::kIsolated);
    }
    if (type == "Split") {
      ASSIGN_OR_RETURN(const Behavior behavior, ReadBehavior(step));
      ASSIGN_OR_RETURN(const bool invert, GetMember<bool>(step, "invert", false));
      return AddSplit(ReadPattern(step), behavior, invert);
    }
    if (type == "Digits") {
      ASSIGN_OR_RETURN(const bool individual, GetMember<bool>(step, "individual_digits"));
      return AddSplit(TextPattern::Regex(kDigitRegex),
                      individual ? Behavior::kIsolated : Behavior::kContiguous);
    }
    if (type == "Metaspace") {
      ASSIGN_OR_RETURN(const PreTokenizer::Metaspace metaspace, ReadMetaspace(step));
      ASSIGN_OR_RETURN(const bool split, GetMember<bool>(step, "split", true));
      steps.emplace_back(metaspace);
      if (!split) return absl::OkStatus();
      return AddSplit(TextPattern::Literal(metaspace.space), Behavior::kMergedWithNext);
    }
    return Unsupported(type);
  }

  absl::Status AddPostProcessor(const std::string& type, const Json& step) {
    if (type == "ByteLevel") return absl::OkStatus();  // ByteLevel changes only offsets.
    if (type != "TemplateProcessing") return Unsupported(type);
    ASSIGN_OR_RETURN(const std::span<const Json> pieces, GetList(step, "single"));
    int texts = 0;
    std::vector<int32_t> prefix;
    for (const Json& piece : pieces) {
      const Json* token = FindMember(piece, "SpecialToken");
      if (token == nullptr) {
        ++texts;
        continue;
      }
      ASSIGN_OR_RETURN(const std::vector<int32_t> ids, ReadSpecialIds(step, *token));
      std::vector<int32_t>& side = texts == 0 ? prefix : pipeline_.suffix_ids;
      side.insert(side.end(), ids.begin(), ids.end());
    }
    if (texts != 1) return Invalid("\"single\" must hold the text once, not %d times", texts);
    pipeline_.prefix_ids.insert(pipeline_.prefix_ids.begin(), prefix.begin(), prefix.end());
    ASSIGN_OR_RETURN(pipeline_.ensures_prefix, GetMember<bool>(step, "ensure_prefix", false));
    return absl::OkStatus();
  }

  absl::Status AddDecoder(const std::string& type, const Json& step) {
    DecoderRules& rules = pipeline_.decoder;
    if (type == "Fuse") {
      fused_ = true;
    } else if (type == "Strip") {
      ASSIGN_OR_RETURN(const std::string content, GetMember<std::string>(step, "content"));
      ASSIGN_OR_RETURN(const int64_t start, GetMember<int64_t>(step, "start"));
      ASSIGN_OR_RETURN(const int64_t stop, GetMember<int64_t>(step, "stop"));
      if (!fused_ || content != " " || stop != 0 || rules.leading_spaces_dropped != 0) {
        return Unsupported("Strip of anything but the spaces that start the fused text");
      }
      rules.leading_spaces_dropped = start;
    } else if (fused_ || rules.bytes != DecoderRules::Bytes::kNone) {
      return Unsupported(type + " after tokens are joined");
    } else if (type == "ByteLevel") {
      rules.bytes = DecoderRules::Bytes::kByteLevel;
      fused_ = true;
    } else if (type == "ByteFallback") {
      rules.bytes = DecoderRules::Bytes::kFallback;
    } else if (type == "Metaspace") {
      ASSIGN_OR_RETURN(const PreTokenizer::Metaspace metaspace, ReadMetaspace(step));
      rules.replacements.push_back({metaspace.space, " ", metaspace.prepend != Prepend::kNever});
    } else if (type == "Replace") {
      const Json* pattern = FindMember(step, "pattern");
      if (pattern == nullptr) return Invalid("\"pattern\" is missing");
      ASSIGN_OR_RETURN(const std::string from, GetMember<std::string>(*pattern, "String", ""));
      ASSIGN_OR_RETURN(const std::string to, GetMember<std::string>(step, "content"));
      if (from.empty()) return Unsupported("Replace of anything but a string");
      if (to.size() > from.size()) return Unsupported("Replace with a longer string");
      rules.replacements.push_back({from, to});
    } else {
      return Unsupported(type);
    }
    return absl::OkStatus();
  }

  TokenizerPipeline pipeline_;
  size_t steps_in_stage_ = 0;
  bool fused_ = false;  // The decoders so far have joined the tokens into one text.
};

}  // namespace

absl::StatusOr<TokenizerPipeline> ReadPipeline(const Json& settings) {
  return PipelineReader().Read(settings);
}

}  // namespace bitsift::text
