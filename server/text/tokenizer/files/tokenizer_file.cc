#include "server/text/tokenizer/files/tokenizer_file.h"

#include <nlohmann/json.hpp>

#include "base/status.h"

namespace bitsift::text {
namespace {

constexpr size_t kMaxFileBytes = size_t{1} << 30;
constexpr size_t kMaxDepth = 64;

// Builds the document from SAX events, except for model.vocab and model.merges, which go straight
// into string lists. They are nearly all of the file, and as JSON nodes would take ten times its
// size.
class Reader final : public nlohmann::json_sax<Json> {
 public:
  explicit Reader(Json* settings) : settings_(settings) {}

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override { return Add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return Add(value); }
  bool binary(binary_t& /*value*/) override { return false; }

  bool number_unsigned(uint64_t value) override {
    if (table_ != Table::kVocabulary || value > BpeVocabulary::kMaxId) return Add(value);
    tokens.Add(key_);
    ids.push_back(static_cast<int32_t>(value));
    return true;
  }

  bool string(std::string& value) override {
    if (table_ == Table::kPair) {
      merges.Add(value);
      return true;
    }
    const size_t space = value.find(' ');
    if (table_ != Table::kMerges || space == std::string::npos) return Add(value);
    merges.Add(std::string_view(value).substr(0, space));
    merges.Add(std::string_view(value).substr(space + 1));
    return true;
  }

  bool key(std::string& value) override {
    key_ = value;
    if (open_.size() == 1) in_model_ = value == "model";
    return true;
  }

  bool start_object(size_t /*size*/) override {
    return Open(Json::object(), AtModelKey("vocab") ? Table::kVocabulary : Table::kNone);
  }

  bool start_array(size_t /*size*/) override {
    if (table_ != Table::kMerges) {
      return Open(Json::array(), AtModelKey("merges") ? Table::kMerges : Table::kNone);
    }
    table_ = Table::kPair;
    pair_start_ = merges.size();
    return true;
  }

  bool end_object() override { return Close(); }

  bool end_array() override {
    if (table_ != Table::kPair) return Close();
    table_ = Table::kMerges;
    const size_t count = merges.size() - pair_start_;
    return count == 2 || Fail(Invalid("merge %d has %d tokens, not 2", pair_start_ / 2, count));
  }

  bool parse_error(size_t /*offset*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string message = error.what();
    return Fail(Invalid("not valid JSON: %.300s", message.substr(message.find("] ") + 2)));
  }

  absl::Status status;
  StringList tokens;
  std::vector<int32_t> ids;
  StringList merges;

 private:
  enum class Table { kNone, kVocabulary, kMerges, kPair };

  bool AtModelKey(std::string_view key) const {
    return in_model_ && open_.size() == 2 && key_ == key;
  }

  bool Fail(absl::Status error) {
    status = std::move(error);
    return false;
  }

  bool Add(Json value) {
    if (table_ == Table::kVocabulary) {
      return Fail(Invalid("the id of token \"%.60s\" must be from 0 to %d, got %.60s", key_,
                          BpeVocabulary::kMaxId, value.dump()));
    }
    if (table_ != Table::kNone) {
      return Fail(
          Invalid("merge %d must be two tokens, got %.60s", merges.size() / 2, value.dump()));
    }
    if (open_.empty()) {
      last_ = settings_;
    } else {
      Json& parent = *open_.back();
      last_ = parent.is_array() ? &parent.emplace_back() : &parent[key_];
    }
    *last_ = std::move(value);
    return true;
  }

  bool Open(Json container, Table table) {
    if (open_.size() == kMaxDepth) return Fail(Invalid("JSON nested more than %d deep", kMaxDepth));
    if (!Add(std::move(container))) return false;
    open_.push_back(last_);
    table_ = table;
    return true;
  }

  bool Close() {
    open_.pop_back();
    table_ = Table::kNone;
    return true;
  }

  Json* settings_;
  std::vector<Json*> open_;  // The containers that have not ended, outermost first.
  Json* last_ = nullptr;
  std::string key_;
  bool in_model_ = false;
  Table table_ = Table::kNone;
  size_t pair_start_ = 0;
};

}  // namespace

absl::StatusOr<TokenizerFile> ParseTokenizerFile(std::string_view json) {
  if (json.size() > kMaxFileBytes) {
    return Invalid("expected at most %d bytes, got %d", kMaxFileBytes, json.size());
  }
  if (json.starts_with("version https://git-lfs")) {
    return Invalid("this is a Git LFS pointer and not the file: run `git lfs pull`");
  }
  // The parser would take a NUL byte for the end of the file.
  if (json.find('\0') != std::string_view::npos) {
    return Invalid("not valid JSON: it has NUL bytes, as UTF-16 does; expected UTF-8");
  }
  Json settings;
  Reader reader(&settings);
  if (!Json::sax_parse(json, &reader)) return reader.status;
  ASSIGN_OR_RETURN(TokenizerPipeline pipeline, ReadPipeline(settings));
  if (reader.ids.empty()) return Invalid("model: \"vocab\" must map tokens to ids");
  if (!settings["model"]["merges"].is_array()) return Invalid("model: \"merges\" must be a list");
  return TokenizerFile{std::move(pipeline), BpeVocabulary(std::move(reader.tokens), reader.ids),
                       std::move(reader.merges)};
}

}  // namespace bitsift::text
