#include "server/records/shapes.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/json_fields.h"
#include "base/status.h"
#include "server/text/chat/chat_json.h"

namespace bitsift::records {
namespace {

// What a member holds. A text or a request may also be a list of turns, and is then a chat.
enum class Shape {
  kChat,
  kText,
  kRequest,    // with a context and a reply beside it, perhaps
  kQuestions,  // MT-Bench's, of which only the first stands alone
  kEnvelope,   // a line of a batch file, around the body of a request
};

struct LeadingMember {
  std::string_view name;
  Shape shape;
};

// The first of these members that a record has, and that is not empty, decides the record's shape.
constexpr auto kLeadingMembers = std::to_array<LeadingMember>({
    {"messages", Shape::kChat},
    {"conversations", Shape::kChat},
    {"conversation", Shape::kChat},
    {"text", Shape::kText},
    {"prompt", Shape::kRequest},
    {"instruction", Shape::kRequest},
    {"question", Shape::kRequest},
    {"problem", Shape::kRequest},
    {"query", Shape::kRequest},
    {"input", Shape::kRequest},
    {"inputs", Shape::kRequest},
    {"turns", Shape::kQuestions},
    {"chosen", Shape::kText},
    {"content", Shape::kText},
    {"body", Shape::kEnvelope},
    {"params", Shape::kEnvelope},
});

constexpr auto kReplyMembers = std::to_array<std::string_view>(
    {"completion", "output", "response", "solution", "answer", "chosen", "targets"});

// What data sets call the roles that chat templates know.
constexpr auto kRoleNames = std::to_array<std::pair<std::string_view, const char*>>({
    {"system", "system"},
    {"user", "user"},
    {"human", "user"},
    {"assistant", "assistant"},
    {"gpt", "assistant"},
    {"chatgpt", "assistant"},
    {"bing", "assistant"},
    {"bard", "assistant"},
    {"model", "assistant"},
    {"tool", "tool"},
});

// A record's members, and which of them have been read.
class Members : public JsonFields {
 public:
  Members(const OrderedJson& object, absl::Status& status) : JsonFields(object, status) {}

  std::string_view Use(std::string_view name) const { return *used_.insert(name).first; }
  std::string Text(std::string_view name) const { return Required(Use(name)); }
  bool WasUsed(std::string_view name) const { return used_.contains(name); }

 private:
  mutable std::set<std::string_view> used_;
};

// Whether the member is there, and is not null, "" or [].
bool Holds(const JsonFields& fields, std::string_view name) {
  const OrderedJson* value = fields.Find(name);
  if (value == nullptr) return false;
  return value->is_string() ? !value->get_ref<const std::string&>().empty()
                            : !value->is_array() || !value->empty();
}

bool HoldsString(const JsonFields& fields, std::string_view name) {
  return Holds(fields, name) && fields.Find(name)->is_string();
}

bool IsTurns(const OrderedJson* value) {
  return value != nullptr && value->is_array() && !value->empty() && IsChatTurn(value->front());
}

void AddParagraph(const std::string& paragraph, std::string& text) {
  if (!text.empty() && !paragraph.empty()) text += "\n\n";
  text += paragraph;
}

// In OpenAI's form or in ShareGPT's.
text::ChatMessage ReadTurn(const JsonFields& turn) {
  const bool is_share_gpt = turn.Find("role") == nullptr && turn.Find("from") != nullptr;
  text::ChatMessage message = is_share_gpt
                                  ? text::ChatMessage{.role = turn.Required("from"),
                                                      .content = turn.Required("value"),
                                                      .reasoning = text::ReadReasoning(turn)}
                                  : text::ReadMessage(turn);
  const std::string name = absl::AsciiStrToLower(absl::StripAsciiWhitespace(message.role));
  const auto* known =
      std::ranges::find(kRoleNames, name, [](const auto& row) { return row.first; });
  if (known != kRoleNames.end()) {
    message.role = known->second;
  } else if (is_share_gpt) {
    turn.FailType("from", "system, human, gpt or tool", message.role);
  }
  return message;
}

void AddTurns(const Members& fields, std::string_view name, text::Chat& chat) {
  for (const JsonFields& turn : fields.Objects(fields.Use(name)))
    chat.messages.push_back(ReadTurn(turn));
}

void AddSystemPrompt(const Members& fields, text::Chat& chat) {
  for (const std::string_view name : {"system", "system_prompt", "instructions"}) {
    if (!Holds(fields, name) || chat.messages[0].role == "system") continue;
    chat.messages.insert(chat.messages.begin(), {"system", fields.Text(name)});
  }
}

// The reply that stands beside the member `request`, if any. Preference data gives it as the last
// of a list of turns. A member of another type is a label, such as the number of the right answer.
text::ChatMessage ReadReply(const Members& fields, std::string_view request) {
  for (const std::string_view name : kReplyMembers) {
    if (name == request) continue;
    if (HoldsString(fields, name)) return {"assistant", fields.Text(name)};
    text::Chat turns;
    if (IsTurns(fields.Find(name))) AddTurns(fields, name, turns);
    if (turns.messages.empty()) continue;
    const text::ChatMessage& last = turns.messages.back();
    return {.role = "assistant", .content = last.content, .reasoning = last.reasoning};
  }
  return {};
}

Record ReadChatRecord(const Members& fields, std::string_view name, RecordUse use) {
  Record record;
  AddTurns(fields, name, record.chat);
  if (!record.is_chat()) return record;
  AddSystemPrompt(fields, record.chat);
  if (Holds(fields, fields.Use("tools"))) record.chat.tools = text::ReadTools(fields);
  std::vector<text::ChatMessage>& messages = record.chat.messages;
  if (use == RecordUse::kPrompts) {
    while (messages.size() > 1 && messages.back().role == "assistant") messages.pop_back();
    if (HoldsString(fields, "prompt")) record.text = fields.Text("prompt");
  } else if (text::ChatMessage reply = ReadReply(fields, name);
             !reply.content.empty() && messages.back().role != "assistant") {
    messages.push_back(std::move(reply));
  }
  return record;
}

// Alpaca's earlier questions and answers.
void AddHistory(const Members& fields, text::Chat& chat) {
  if (!Holds(fields, "history")) return;
  const OrderedJson& history = *fields.Find(fields.Use("history"));
  if (IsTurns(&history)) return AddTurns(fields, "history", chat);
  for (const OrderedJson& pair : history) {
    if (!pair.is_array() || pair.size() != 2 || !pair[0].is_string() || !pair[1].is_string()) {
      return fields.FailType("history", "a list of turns, or of pairs of strings", history);
    }
    chat.messages.push_back({"user", pair[0].get<std::string>()});
    chat.messages.push_back({"assistant", pair[1].get<std::string>()});
  }
}

Record ReadRequestRecord(const Members& fields, std::string_view name, RecordUse use) {
  text::Chat chat;
  std::string request = fields.Text(name);
  // A member named "prompt" includes the history and the context already.
  if (name != "prompt") {
    AddHistory(fields, chat);
    for (const std::string_view part : {"input", "context"}) {
      if (part != name && Holds(fields, part)) AddParagraph(fields.Text(part), request);
    }
  }
  chat.messages.push_back({"user", std::move(request)});
  AddSystemPrompt(fields, chat);

  Record record;
  for (const text::ChatMessage& message : chat.messages) AddParagraph(message.content, record.text);
  if (use == RecordUse::kPrompts) {
    if (chat.messages.size() > 1) record.chat = std::move(chat);
  } else if (HoldsString(fields, "completion")) {
    record.text += fields.Text("completion");  // A completion has no separator.
  } else {
    AddParagraph(ReadReply(fields, name).content, record.text);
  }
  return record;
}

Record ReadQuestionsRecord(const Members& fields, RecordUse use) {
  std::vector<std::string> turns = fields.Strings(fields.Use("turns"));
  if (use == RecordUse::kDocuments || turns.empty()) return {.text = absl::StrJoin(turns, "\n\n")};
  return {.text = turns[0], .later_questions = {turns.begin() + 1, turns.end()}};
}

std::optional<int32_t> ReadTokenLimit(const JsonFields& fields) {
  for (const std::string_view name : {"max_completion_tokens", "max_tokens"}) {
    const OrderedJson* limit = fields.Find(name);
    if (limit == nullptr) continue;
    // pandas writes 16.0 in a column that has gaps.
    const double value = limit->is_number() ? limit->get<double>() : 0;
    if (value >= 1 && value <= INT32_MAX && value == static_cast<int32_t>(value)) {
      return static_cast<int32_t>(value);
    }
    fields.FailType(name, absl::StrFormat("a whole number from 1 to %d", INT32_MAX), *limit);
  }
  return std::nullopt;
}

// Whether the member `name` yields to a later one in kLeadingMembers.
bool GivesWay(const JsonFields& fields, std::string_view name, RecordUse use) {
  // Beside a request, the text is its reply, or has the reply in it.
  if (name == "text") {
    return use == RecordUse::kPrompts && (Holds(fields, "prompt") || Holds(fields, "instruction"));
  }
  // Beside a text, a conversation may be only an id.
  return name.starts_with("conversation") && !fields.Find(name)->is_array() &&
         (Holds(fields, "text") || Holds(fields, "prompt"));
}

const LeadingMember* FindLeadingMember(const JsonFields& fields, RecordUse use) {
  for (const LeadingMember& member : kLeadingMembers) {
    if (Holds(fields, member.name) && !GivesWay(fields, member.name, use)) return &member;
  }
  return nullptr;
}

bool HasLeadingMember(const OrderedJson& object) {
  return std::ranges::any_of(kLeadingMembers, [&](const LeadingMember& member) {
    return object.contains(std::string(member.name));
  });
}

absl::Status UnknownShapeError(const OrderedJson& object) {
  std::vector<std::string> names;
  names.reserve(object.size());
  for (const auto& member : object.items()) names.push_back(ToJsonText(member.key()));
  return Invalid(
      "expected a JSON record with \"text\", \"prompt\", \"messages\", \"conversations\" or "
      "\"instruction\", got one with %.200s",
      names.empty() ? "no member" : absl::StrJoin(names, ", "));
}

// Whether `value` has text that a model may be meant to read. Ids, dates and addresses do not
// count, being single words of ASCII. A list of strings does, since it may hold a question's
// choices.
bool HasProse(const OrderedJson& value) {
  if (value.is_string()) {
    return std::ranges::any_of(value.get_ref<const std::string&>(),
                               [](char c) { return !absl::ascii_isgraph(c); });
  }
  return value.is_structured() &&
         std::any_of(value.begin(), value.end(), [&](const OrderedJson& item) {
           return (value.is_array() && item.is_string()) || HasProse(item);
         });
}

void NoteIgnoredText(const Members& fields, const Record& record, RecordUse use,
                     std::set<std::string>& ignored) {
  constexpr size_t kMaxNames = 8;
  const auto note = [&ignored](const std::string& name) {
    if (ignored.size() < kMaxNames) ignored.insert(name.substr(0, 40));
  };
  for (const auto& [name, value] : fields.object().get_ref<const OrderedJson::object_t&>()) {
    if (!fields.WasUsed(name)) {
      const bool is_reply =
          use == RecordUse::kPrompts && std::ranges::count(kReplyMembers, name) > 0;
      if (!is_reply && HasProse(value)) note(name);
    } else if (IsTurns(&value) && !record.is_chat()) {
      // Turns that became plain text have lost their reasoning.
      for (const OrderedJson& turn : value) {
        for (const char* thoughts : {"reasoning", "reasoning_content", "thinking"}) {
          if (turn.contains(thoughts) && HasProse(turn[thoughts])) note(thoughts);
        }
      }
    }
  }
}

absl::StatusOr<Record> ReadObjectRecord(const OrderedJson& object, RecordUse use,
                                        std::set<std::string>& ignored) {
  if (!HasLeadingMember(object)) return UnknownShapeError(object);
  absl::Status status;
  const Members fields(object, status);
  const LeadingMember* member = FindLeadingMember(fields, use);
  if (member == nullptr) {
    NoteIgnoredText(fields, Record(), use, ignored);
    return Record();
  }
  const auto [name, shape] = *member;
  if (name == "content" && Holds(fields, "role") && *fields.Find("role") != "user") {
    return Invalid("this is one turn of a chat: put a chat's turns in a JSON list");
  }
  Record record;
  if (shape == Shape::kEnvelope && fields.Find(name)->is_object()) {
    absl::StatusOr<Record> inner = ReadObjectRecord(*fields.Find(name), use, ignored);
    RETURN_IF_ERROR(WithContext(inner.status(), std::string(name)));
    return inner;
  }
  if (shape == Shape::kChat || IsTurns(fields.Find(name))) {
    record = ReadChatRecord(fields, name, use);
  } else if (shape == Shape::kRequest) {
    record = ReadRequestRecord(fields, name, use);
  } else if (shape == Shape::kQuestions) {
    record = ReadQuestionsRecord(fields, use);
  } else {
    record.text = fields.Text(name);
  }
  if (use == RecordUse::kPrompts) record.max_tokens = ReadTokenLimit(fields);
  RETURN_IF_ERROR(status);
  NoteIgnoredText(fields, record, use, ignored);
  return record;
}

}  // namespace

absl::StatusOr<Record> ReadRecord(const OrderedJson& value, RecordUse use,
                                  std::set<std::string>& ignored) {
  if (value.is_object()) return ReadObjectRecord(value, use, ignored);
  if (IsTurns(&value))
    return ReadObjectRecord(OrderedJson::object({{"messages", value}}), use, ignored);
  if (!value.is_string()) {
    return Invalid("expected a JSON object, a string or a chat's turns, got %.60s",
                   ToJsonText(value));
  }
  const auto& text = value.get_ref<const std::string&>();
  if (text.starts_with('{') && ParseJsonObject(text).ok()) {
    return Invalid(
        "this string holds a JSON object, as if the record were encoded twice: write the object "
        "itself, or {\"text\": ...} if the JSON is the text");
  }
  return Record{.text = text};
}

const OrderedJson* FindWrappedList(const OrderedJson& value) {
  if (HasLeadingMember(value)) return nullptr;
  for (const char* name : {"data", "prompts", "texts"}) {
    const auto list = value.find(name);
    if (list != value.end() && list->is_array() && !IsTurns(&*list)) return &*list;
  }
  return nullptr;
}

bool IsChatTurn(const OrderedJson& value) {
  return (value.contains("role") && value.contains("content")) ||
         (value.contains("from") && value.contains("value"));
}

bool IsUsualRole(std::string_view role) {
  return std::ranges::any_of(kRoleNames, [&](const auto& row) { return role == row.second; });
}

}  // namespace bitsift::records
