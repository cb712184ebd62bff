// The reader of records. An input is a file, which is read for each use.

#include "server/records/records.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_split.h"
#include "base/json.h"
#include "base/utf8.h"
#include "tests/fuzz/target.h"

namespace bitsift::fuzz {
namespace {

// All of the records but their places.
Json ContentsOf(const records::RecordFile& file) {
  Json records = Json::array();
  for (const records::Record& record : file.records) {
    Json turns = Json::array();
    for (const text::ChatMessage& turn : record.chat.messages)
      turns.push_back({turn.role, turn.content});
    records.push_back({record.text, turns, record.chat.Bytes(), record.max_tokens.value_or(0)});
  }
  return records;
}

bool SameRecords(const absl::StatusOr<records::RecordFile>& a,
                 const absl::StatusOr<records::RecordFile>& b) {
  return a.ok() == b.ok() && (!a.ok() || ContentsOf(*a) == ContentsOf(*b));
}

// Where the library finds one JSON value, its layout changes nothing, and it is not plain text.
void CheckAgainstLibrary(const std::string& text, records::RecordUse use) {
  if (!ParseOrderedJsonObject("{\"\":" + text + "}").ok() || !OrderedJson::accept(text)) return;
  const OrderedJson value = OrderedJson::parse(text);
  const absl::StatusOr<records::RecordFile> file = records::ParseRecords("f.json", text, use);
  REQUIRE(SameRecords(file, records::ParseRecords("f.json", value.dump(2, ' ', true), use)));
  if (file.ok()) REQUIRE(SameRecords(file, records::ParseRecords("f", text, use)));
}

// Any texts come back as they were from each layout.
void CheckRoundTrip(const std::string& text, records::RecordUse use) {
  records::RecordFile expected;
  Json list = Json::array();
  std::string lines;
  for (const absl::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    expected.records.push_back({.text = std::string(line) + "\n"});
    list.push_back({{"text", expected.records.back().text}});
    lines += list.back().dump() + "\n";
  }
  if (list.empty()) return;
  for (const std::string& json : {lines, list.dump(), list.dump(1), Json{{"data", list}}.dump()}) {
    REQUIRE(SameRecords(records::ParseRecords("f", json, use), expected));
  }
}

bool CheckRecords(const std::string& bytes, records::RecordUse use) {
  const absl::StatusOr<records::RecordFile> file = records::ParseRecords("f", bytes, use);
  const absl::StatusOr<std::string> text = DecodeText("f", bytes);
  REQUIRE(SameRecords(file, records::ParseRecords("f", AsOnWindows(bytes) + "\r\n\r\n", use)));
  if (text.ok()) {
    CheckAgainstLibrary(*text, use);
    CheckRoundTrip(*text, use);
  }
  if (!Accepted(file)) {
    const std::string message(file.status().message());
    REQUIRE(absl::IsInvalidArgument(file.status()) && message.size() < 1000);
    REQUIRE(!FindInvalidUtf8(message) && Printable(message) == message);
    return false;
  }
  REQUIRE(!file->records.empty());
  int64_t line = 0;
  for (const records::Record& record : file->records) {
    REQUIRE(record.is_chat() || !record.text.empty());
    REQUIRE(!FindInvalidUtf8(record.text) && record.max_tokens.value_or(1) > 0);
    REQUIRE(use == records::RecordUse::kPrompts || !record.is_chat() || record.text.empty());
    REQUIRE(record.place.line >= line);
    line = record.place.line;
  }
  REQUIRE(line <= 1 + std::ranges::count(*text, '\n'));
  return true;
}

bool TryRecords(std::string_view input) {
  const bool has_documents = CheckRecords(std::string(input), records::RecordUse::kDocuments);
  return CheckRecords(std::string(input), records::RecordUse::kPrompts) && has_documents;
}

std::vector<std::string> RecordsExamples() {
  return {"Caf\u00e9?\n\n [1] {a} \"b\"\n",
          "\"a\\u00e9\"\n\"b\\n]\"\n",
          R"({"prompt": "a", "completion": " b", "max_tokens": 16.0}
             {"text": "c", "id": [1, {}]}
             {"instruction": "d", "input": "e", "output": "f", "history": [["g", "h"]]})",
          R"([{"system": "s", "conversations": [{"from": "human", "value": "a"},
              {"from": "gpt", "value": "b"}]}, "c", [{"role": "user", "content": "d"}]])",
          R"({"data": [{"turns": ["a", "b"]}, {"body": {"question": "c", "answer": 1}}]})",
          R"({"tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
              "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]},
              {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}]})"};
}

}  // namespace

const Target kRecords = {"records", TryRecords, RecordsExamples, R"(
    text prompt messages conversations conversation instruction question problem query input inputs
    turns chosen content body params data prompts texts completion output response answer context
    history system system_prompt tools role from value human gpt user assistant max_tokens
    max_completion_tokens [ ] { } , : " ' \ // # ```)"};

}  // namespace bitsift::fuzz
