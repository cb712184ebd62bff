#include "server/text/jinja/values/json_reader.h"

#include <nlohmann/json.hpp>

#include "absl/container/flat_hash_map.h"
#include "base/json.h"
#include "base/status.h"

namespace bitsift::text::jinja {
namespace {

// Below kMaxDepth of limits.h, to leave room for the chat around the JSON.
constexpr size_t kMaxJsonDepth = 64;

// Builds values straight from the parser's events. nlohmann's ordered_json takes time quadratic in
// the number of keys.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  explicit Builder(size_t* values_left) : values_left_(values_left) {}

  bool null() override { return Add(Value::None()); }
  bool boolean(bool value) override { return Add(Value::Bool(value)); }
  bool number_integer(int64_t value) override { return Add(Value::Int(value)); }
  bool string(std::string& value) override { return Add(Marked(value)); }
  bool binary(binary_t& /*value*/) override { return false; }

  bool number_unsigned(uint64_t value) override {
    if (std::in_range<int64_t>(value)) return number_integer(static_cast<int64_t>(value));
    return number_float(static_cast<double>(value), std::to_string(value));
  }

  bool number_float(double value, const std::string& text) override {
    const bool whole = text.find_first_of(".eE") == std::string::npos;
    return Add(whole ? Value::LongInt(value, text) : Value::Float(value));
  }

  // A key that comes again keeps its first place and takes its last value.
  bool key(std::string& value) override {
    Container& object = open_.back();
    const auto [entry, is_new] = object.places.try_emplace(value, object.keys.size());
    object.next = entry->second;
    if (is_new) object.keys.push_back(Marked(value));
    return Count();
  }

  bool start_object(size_t /*size*/) override { return Open(); }
  bool start_array(size_t /*size*/) override { return Open(); }

  bool end_object() override {
    return Close(Value::Dict(std::move(open_.back().keys), std::move(open_.back().values)));
  }

  bool end_array() override { return Close(Value::List(std::move(open_.back().values))); }

  bool parse_error(size_t /*offset*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    // The library's message quotes the input, and may cut a character in two.
    const std::string message = error.what();
    std::string cause = message.substr(message.find("] ") + 2, 300);
    std::ranges::replace_if(cause, [](char byte) { return (byte & 0x80) != 0; }, '?');
    result = Invalid("not valid JSON: %s", cause);
    return false;
  }

  absl::StatusOr<Value> result;

 private:
  struct Container {
    std::vector<Value> keys;
    std::vector<Value> values;
    absl::flat_hash_map<std::string, size_t> places;  // Each key's index.
    size_t next = 0;                                  // The index of the next value.
  };

  static Value Marked(std::string_view text) {
    return Value::String(MarkedText(text, /*marked=*/true));
  }

  bool Count() {
    if (*values_left_ == 0) {
      result = absl::ResourceExhaustedError("too many values");
      return false;
    }
    --*values_left_;
    return true;
  }

  bool Add(Value value) {
    if (open_.empty()) {
      result = std::move(value);
    } else {
      Container& parent = open_.back();
      if (parent.next == parent.values.size()) parent.values.emplace_back();
      parent.values[parent.next++] = std::move(value);
    }
    return Count();
  }

  bool Open() {
    if (open_.size() == kMaxJsonDepth) {
      result = Invalid("JSON nested more than %d deep", kMaxJsonDepth);
      return false;
    }
    open_.emplace_back();
    return true;
  }

  bool Close(Value value) {
    open_.pop_back();
    return Add(std::move(value));
  }

  size_t* values_left_;
  std::vector<Container> open_;  // The unclosed containers, outermost first.
};

}  // namespace

absl::StatusOr<Value> ReadJsonObject(std::string_view text, size_t& values_left) {
  // The parser would take a NUL byte for the end of the text.
  if (text.find('\0') != std::string_view::npos)
    return Invalid("not valid JSON: it has a NUL byte");
  Builder builder(&values_left);
  if (Json::sax_parse(text, &builder) && !builder.result->is(Value::Type::kDict)) {
    return Invalid("expected a JSON object, got %s", builder.result->Describe());
  }
  return builder.result;
}

}  // namespace bitsift::text::jinja
