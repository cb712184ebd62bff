#include "base/json.h"

#include <limits>
#include <nlohmann/json.hpp>
#include <type_traits>

#include "base/files.h"
#include "base/status.h"

namespace bitsift {
namespace {

// Copying and printing a value recurse, so depth is bounded where the text comes in.
constexpr int kMaxDepth = 128;

// Checked after parsing, since nlohmann's parser callback takes quadratic time on long arrays.
bool NestsTooDeeply(const Json& value, int depth) {
  if (!value.is_structured()) return false;
  if (depth == kMaxDepth) return true;
  return std::any_of(value.begin(), value.end(),
                     [depth](const Json& child) { return NestsTooDeeply(child, depth + 1); });
}

absl::Status CheckNoNul(std::string_view text) {
  if (text.find('\0') == std::string_view::npos) return absl::OkStatus();
  return Invalid("not valid JSON: it has NUL bytes, as UTF-16 does; expected UTF-8");
}

absl::Status SyntaxError(const std::string& message) {
  return Invalid("not valid JSON: %.300s", message.substr(message.find("] ") + 2));
}

// Builds an OrderedJson from SAX events. nlohmann's own builder deep-copies an ordered object's
// values each time that the object grows.
class OrderedBuilder final : public OrderedJson::json_sax_t {
 public:
  absl::StatusOr<OrderedJson> Parse(std::string_view text) && {
    if (!OrderedJson::sax_parse(text, this)) return error_;
    return std::move(open_[0].values[0]);
  }

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override { return Add(value); }
  bool number_unsigned(uint64_t value) override { return Add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return Add(value); }
  bool string(std::string& value) override { return Add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }  // JSON has none
  bool start_object(size_t size) override { return start_array(size); }

  bool start_array(size_t /*size*/) override {
    open_.emplace_back();
    return open_.size() <= kMaxDepth + 1 ||
           Fail(Invalid("JSON nested more than %d deep", kMaxDepth));
  }

  bool key(std::string& name) override {
    open_.back().keys.push_back(std::move(name));
    return open_.back().keys.size() <= kMaxOrderedMembers ||
           Fail(Invalid("a JSON object must have at most %d members", kMaxOrderedMembers));
  }

  bool end_array() override { return Add(Close().values); }

  bool end_object() override {
    auto [keys, values] = Close();
    OrderedJson::object_t object;
    object.reserve(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) object[keys[i]] = std::move(values[i]);
    return Add(std::move(object));
  }

  bool parse_error(size_t /*at*/, const std::string& /*token*/,
                   const OrderedJson::exception& error) override {
    return Fail(SyntaxError(error.what()));
  }

 private:
  struct Members {
    std::vector<std::string> keys;
    OrderedJson::array_t values;
  };

  bool Add(OrderedJson value) {
    open_.back().values.push_back(std::move(value));
    return true;
  }

  Members Close() {
    Members members = std::move(open_.back());
    open_.pop_back();
    return members;
  }

  bool Fail(absl::Status error) {
    error_ = std::move(error);
    return false;
  }

  std::vector<Members> open_{1};  // the unclosed containers; the first receives the document
  absl::Status error_;
};

template <typename T>
std::pair<bool, const char*> HasType(const Json& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return {value.is_boolean(), "true or false"};
  } else if constexpr (std::is_same_v<T, int64_t>) {
    const bool too_large = value.is_number_unsigned() &&
                           value.get<uint64_t>() > uint64_t{std::numeric_limits<int64_t>::max()};
    return {value.is_number_integer() && !too_large, "a 64-bit integer"};
  } else if constexpr (std::is_same_v<T, double>) {
    return {value.is_number(), "a number"};
  } else {
    return {value.is_string(), "a string"};
  }
}

// Python writes an infinity as a bare word, which is no JSON, and Mamba's config.json files have
// one.
std::string WrapInfinities(std::string_view text) {
  constexpr std::string_view kWord = "Infinity";
  std::string wrapped;
  bool in_string = false;
  while (!text.empty()) {
    const bool is_word = !in_string && text.starts_with(kWord);
    const size_t length = is_word ? kWord.size() : in_string && text[0] == '\\' ? 2 : 1;
    in_string = in_string != (text[0] == '"');
    wrapped += is_word ? R"({"__float__": "Infinity"})" : text.substr(0, length);
    text.remove_prefix(std::min(length, text.size()));
  }
  return wrapped;
}

}  // namespace

absl::StatusOr<Json> ParseJsonObject(std::string_view text) {
  RETURN_IF_ERROR(CheckNoNul(text));
  Json document;
  try {
    document = Json::parse(text);
  } catch (const Json::exception& error) {
    return SyntaxError(error.what());
  }
  if (!document.is_object()) return Invalid("expected a JSON object, got %s", document.type_name());
  if (NestsTooDeeply(document, 0)) return Invalid("JSON nested more than %d deep", kMaxDepth);
  return document;
}

absl::StatusOr<OrderedJson> ParseOrderedJsonObject(std::string_view text) {
  RETURN_IF_ERROR(CheckNoNul(text));
  ASSIGN_OR_RETURN(OrderedJson document, OrderedBuilder().Parse(text));
  if (!document.is_object()) return Invalid("expected a JSON object, got %s", document.type_name());
  return document;
}

absl::StatusOr<Json> ParseJsonFile(std::string_view text) {
  absl::StatusOr<Json> document = ParseJsonObject(text);
  if (document.ok() || text.find("Infinity") == std::string_view::npos) return document;
  return ParseJsonObject(WrapInfinities(text));
}

absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  absl::StatusOr<Json> document = ParseJsonFile(text);
  RETURN_IF_ERROR(WithContext(document.status(), path.string()));
  return document;
}

const Json* FindMember(const Json& object, std::string_view key) {
  const auto member = object.find(key);
  return member == object.end() || member->is_null() ? nullptr : &*member;
}

template <typename T>
absl::StatusOr<T> GetMember(const Json& object, std::string_view key, std::optional<T> fallback) {
  const Json* member = FindMember(object, key);
  if (member == nullptr) {
    if (fallback) return *std::move(fallback);
    return Invalid("\"%s\" is missing", std::string(key));
  }
  if (const auto [matches, expected] = HasType<T>(*member); !matches) {
    return Invalid("\"%s\" must be %s, got %.60s", std::string(key), expected, member->dump());
  }
  return member->get<T>();
}

template absl::StatusOr<bool> GetMember(const Json&, std::string_view, std::optional<bool>);
template absl::StatusOr<int64_t> GetMember(const Json&, std::string_view, std::optional<int64_t>);
template absl::StatusOr<double> GetMember(const Json&, std::string_view, std::optional<double>);
template absl::StatusOr<std::string> GetMember(const Json&, std::string_view,
                                               std::optional<std::string>);

}  // namespace bitsift
