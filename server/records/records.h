// Files of prompts, documents and chats, in the shapes that docs/users/records.md lists.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/text/chat/chat.h"

namespace bitsift::records {

enum class RecordUse {
  kDocuments,  // for a model to read: replies are kept, and plain text is one record
  kPrompts,    // for a model to answer: replies are left out, and each plain line is a record
};

struct RecordPlace {
  // Such as "line 3" or "line 1, item 20".
  std::string ToString() const;

  int64_t line = 0;  // from 1; 0 if the record is a whole file of plain text
  int64_t item = 0;  // from 1; 0 if the record is in no list
};

// A text or a chat. A prompt may have both: the text is then for a model that takes no chat.
struct Record {
  bool is_chat() const { return !chat.messages.empty(); }

  std::string text;
  text::Chat chat;
  std::optional<int32_t> max_tokens;  // only of a prompt, and at least 1
  RecordPlace place;
  std::vector<std::string> later_questions;  // only of a prompt: each is asked after a reply
};

struct RecordFile {
  std::string name;                // what messages call the file
  std::vector<Record> records;     // at least one, and none is empty
  std::vector<std::string> notes;  // for the user: on what was left out, or may be a mistake
};

// The extension of `name` may say that the file is JSON; otherwise its contents decide. Errors are
// INVALID_ARGUMENT, with the name, the line and the cause.
absl::StatusOr<RecordFile> ParseRecords(const std::string& name, std::string_view bytes,
                                        RecordUse use);

absl::StatusOr<RecordFile> ReadRecords(const std::filesystem::path& path, RecordUse use);

}  // namespace bitsift::records
