#include "server/records/records.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/records/json_layout.h"
#include "server/records/shapes.h"

namespace bitsift::records {
namespace {

// `json` is one value of any type, which starts at `place`. Errors give the line in the file.
absl::StatusOr<OrderedJson> ParseJsonAt(absl::string_view json, RecordPlace place) {
  absl::StatusOr<OrderedJson> wrapped = ParseOrderedJsonObject(absl::StrCat("{\"\":", json, "}"));
  if (wrapped.ok()) return std::move(wrapped->front());
  // The library says "parse error at line 2, column 5: syntax error while parsing value - CAUSE".
  const auto after = [message = wrapped.status().message()](absl::string_view words) {
    const size_t at = message.find(words);
    return at == message.npos ? "" : message.substr(at + words.size());
  };
  const absl::string_view position = after("parse error at line ");
  int64_t line = 0;
  if (!absl::SimpleAtoi(position.substr(0, position.find(',')), &line)) {
    return WithContext(wrapped.status(), place.ToString());
  }
  const int64_t lines = 1 + std::ranges::count(absl::StripTrailingAsciiWhitespace(json), '\n');
  line = place.line - 1 + std::min(line, lines);
  return Invalid("%s: not valid JSON%s: %s", place.ToString(),
                 line > place.line ? absl::StrCat(" at line ", line) : "", after(" - "));
}

// Parses a record at a time, also inside a list, so that each record has a line number and memory
// stays small.
class JsonRecordReader {
 public:
  JsonRecordReader(absl::string_view text, RecordUse use) : rest_(text), use_(use) {}

  absl::StatusOr<RecordFile> Read() && {
    SkipSpace();
    RETURN_IF_ERROR(rest_[0] == '[' && !IsAtChat() ? ReadList() : ReadSeries());
    if (file_.records.empty()) return Invalid("expected text, but no JSON record has any");
    if (empty_records_ > 0) {
      file_.notes.push_back(absl::StrFormat("left out %d empty record%s; the first is at %s",
                                            empty_records_, empty_records_ == 1 ? "" : "s",
                                            first_empty_.ToString()));
    }
    if (!ignored_.empty()) {
      file_.notes.push_back(
          absl::StrCat("the text in \"", absl::StrJoin(ignored_, "\", \""),
                       "\" is not read: to use it, join each record's parts in \"text\""));
    }
    return std::move(file_);
  }

 private:
  absl::string_view Take(size_t length) {
    const absl::string_view taken = rest_.substr(0, length);
    line_ += std::ranges::count(taken, '\n');
    rest_.remove_prefix(length);
    return taken;
  }

  // Returns whether anything is left.
  bool SkipSpace() {
    Take(rest_.size() - absl::StripLeadingAsciiWhitespace(rest_).size());
    return !rest_.empty();
  }

  bool TakeIf(char mark) { return SkipSpace() && rest_[0] == mark && !Take(1).empty(); }

  absl::Status Unexpected(const char* expected) const {
    return Invalid("line %d: expected %s, got `%.40s`", line_, expected,
                   rest_.substr(0, rest_.find('\n')));
  }

  absl::StatusOr<OrderedJson> TakeValue(RecordPlace place) {
    const size_t length = JsonValueLength(rest_);
    if (length == 0) return Unexpected("a JSON object or string");
    return ParseJsonAt(Take(length), place);
  }

  bool IsAtChat() const {
    const absl::string_view items = absl::StripLeadingAsciiWhitespace(rest_.substr(1));
    const absl::StatusOr<OrderedJson> first =
        ParseJsonAt(items.substr(0, JsonValueLength(items)), {});
    return first.ok() && IsChatTurn(*first);
  }

  // Values with white space between them, as in JSON Lines.
  absl::Status ReadSeries() {
    for (bool is_first = true; SkipSpace(); is_first = false) {
      RecordPlace place = {.line = line_};
      ASSIGN_OR_RETURN(const OrderedJson value, TakeValue(place));
      const OrderedJson* list = is_first && !SkipSpace() ? FindWrappedList(value) : nullptr;
      if (list == nullptr) {
        RETURN_IF_ERROR(Add(value, place));
        continue;
      }
      for (const OrderedJson& item : *list) {
        ++place.item;
        RETURN_IF_ERROR(Add(item, place));
      }
    }
    return absl::OkStatus();
  }

  // Reads a list of records, which must be the whole file. A list on each of many lines could as
  // well be a question and its answer.
  absl::Status ReadList() {
    const int64_t first_line = line_;
    Take(1);
    for (int64_t item = 1; !TakeIf(']'); ++item) {
      if (item > 1 && !TakeIf(',') && SkipSpace()) return Unexpected("a comma or ] in a JSON list");
      if (!SkipSpace()) return Invalid("line %d: this JSON list has no end", first_line);
      const RecordPlace place = {line_, item};
      ASSIGN_OR_RETURN(const OrderedJson value, TakeValue(place));
      RETURN_IF_ERROR(Add(value, place));
    }
    return SkipSpace() ? Unexpected("nothing after a JSON list of records") : absl::OkStatus();
  }

  absl::Status Add(const OrderedJson& value, RecordPlace place) {
    absl::StatusOr<Record> record = ReadRecord(value, use_, ignored_);
    if (!record.ok()) return WithContext(record.status(), place.ToString());
    record->place = place;
    if (record->is_chat() || !record->text.empty()) {
      file_.records.push_back(*std::move(record));
    } else if (empty_records_++ == 0) {
      first_empty_ = place;
    }
    return absl::OkStatus();
  }

  absl::string_view rest_;
  const RecordUse use_;
  int64_t line_ = 1;
  RecordFile file_;
  int64_t empty_records_ = 0;
  RecordPlace first_empty_;
  std::set<std::string> ignored_;
};

// Each line is a record of its own, so a line of JSON would be sent to the model as raw syntax, and
// is refused.
absl::StatusOr<RecordFile> ReadPlainPrompts(absl::string_view text) {
  RecordFile file;
  int64_t number = 0;
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line);
    if (StartsAsJsonObject(line)) {
      return Invalid("line %d is a JSON record among lines of plain text: expected one kind",
                     number);
    }
    if (!line.empty()) file.records.push_back({.text = std::string(line), .place = {number}});
  }
  return file;
}

// Reads a file that looks like JSON without a JSON extension. The user may not think of it as JSON,
// so errors and notes say so.
absl::StatusOr<RecordFile> ReadUnnamedJson(const std::string& extension, absl::string_view text,
                                           RecordUse use) {
  constexpr const char* kRemark =
      "it reads like JSON, and is taken as such; to use it as it is, put it in a record's \"text\"";
  absl::StatusOr<RecordFile> file = JsonRecordReader(text, use).Read();
  if (!file.ok()) return Invalid("%s (%s)", file.status().message(), kRemark);
  if (extension == ".txt") file->notes.emplace_back(kRemark);
  return file;
}

absl::StatusOr<RecordFile> ParseByKind(const std::string& extension, std::string text,
                                       RecordUse use) {
  // Blank lines at the end are the editor's doing, and would change a score.
  absl::StripTrailingAsciiWhitespace(&text);
  if (text.empty()) return Invalid("expected text, but the file is blank");
  const bool is_named_json =
      extension == ".json" || extension == ".jsonl" || extension == ".ndjson";
  if (is_named_json) return JsonRecordReader(text, use).Read();
  if (LooksLikeJson(text, use)) return ReadUnnamedJson(extension, text, use);
  if (extension == ".csv" || extension == ".tsv") {
    return Invalid(
        "a table's heading, quotes and other columns would be taken for text: save it as JSON "
        "Lines, or name it .txt if it has none");
  }
  if (use == RecordUse::kPrompts) return ReadPlainPrompts(text);
  RecordFile file;
  file.records.push_back({.text = std::move(text)});
  return file;
}

// An unusual role may be a mistake, but some templates have roles of their own, so it gets only a
// note.
void NoteUnusualRole(RecordFile& file) {
  for (const Record& record : file.records) {
    for (const text::ChatMessage& message : record.chat.messages) {
      if (IsUsualRole(message.role)) continue;
      file.notes.push_back(
          absl::StrFormat("%s has the role \"%.40s\", which is not system, user, assistant or tool",
                          record.place.ToString(), message.role));
      return;
    }
  }
}

// A message quotes the file, and may have cut a character.
std::string ForTerminal(absl::string_view message) {
  return Printable(WholeCharacters(std::string(message)));
}

}  // namespace

std::string RecordPlace::ToString() const {
  return item > 0 ? absl::StrCat("line ", line, ", item ", item) : absl::StrCat("line ", line);
}

absl::StatusOr<RecordFile> ParseRecords(const std::string& name, std::string_view bytes,
                                        RecordUse use) {
  ASSIGN_OR_RETURN(std::string text, DecodeText(name, bytes));
  const std::string extension = std::filesystem::path(name).extension();
  absl::StatusOr<RecordFile> file =
      ParseByKind(absl::AsciiStrToLower(extension), std::move(text), use);
  if (!file.ok()) return Invalid("%s: %s", name, ForTerminal(file.status().message()));
  file->name = name;
  NoteUnusualRole(*file);
  for (std::string& note : file->notes) note = absl::StrCat(name, ": ", ForTerminal(note));
  return file;
}

absl::StatusOr<RecordFile> ReadRecords(const std::filesystem::path& path, RecordUse use) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  return ParseRecords(path, bytes, use);
}

}  // namespace bitsift::records
