#include "server/records/record_tokens.h"

#include <string>

#include "base/status.h"
#include "base/utf8.h"

namespace bitsift::records {
namespace {

// Encodes the texts from `next` on, and moves `next` past them. They are joined first, so that they
// give the tokens that they would give in a plain file.
absl::StatusOr<std::vector<int32_t>> EncodeNextTexts(std::span<const Record> records,
                                                     const text::ModelText& model, size_t& next) {
  constexpr size_t kRunBytes = 4 << 20;
  std::string text;
  while (next < records.size() && !records[next].is_chat() && text.size() < kRunBytes) {
    text += records[next++].text;
    text += next < records.size() ? kRecordSeparator : "\n";
  }
  return model.tokenizer().Encode(text, {.add_special_tokens = false});
}

}  // namespace

absl::StatusOr<std::vector<int32_t>> ChatRecordEncoder::Encode(const Record& record) {
  if (!model_.chat_status().ok()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s is a chat, but the model has no usable chat template: give texts instead",
        record.place.ToString()));
  }
  const bool awaits_reply = record.chat.messages.back().role != "assistant";
  absl::StatusOr<std::vector<int32_t>> tokens = model_.EncodeChat(record.chat, awaits_reply);
  if (tokens.ok()) return tokens;
  ++refused_;
  first_refusal_.Update(WithContext(tokens.status(), record.place.ToString()));
  return std::vector<int32_t>();
}

absl::Status ChatRecordEncoder::Finish(bool has_tokens, std::vector<std::string>& notes) const {
  if (refused_ == 0 || !has_tokens) return first_refusal_;
  notes.push_back(
      absl::StrFormat("left out %d chat%s that the template refuses; the first is at %s", refused_,
                      refused_ == 1 ? "" : "s", Printable(std::string(first_refusal_.message()))));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int32_t>> EncodeRecords(std::span<const Record> records,
                                                   const text::ModelText& model, int64_t enough,
                                                   std::vector<std::string>& notes) {
  ChatRecordEncoder chats(model);
  std::vector<int32_t> tokens;
  for (size_t next = 0; next < records.size() && std::ssize(tokens) < enough;) {
    ASSIGN_OR_RETURN(const std::vector<int32_t> more, records[next].is_chat()
                                                          ? chats.Encode(records[next++])
                                                          : EncodeNextTexts(records, model, next));
    tokens.insert(tokens.end(), more.begin(), more.end());
  }
  RETURN_IF_ERROR(chats.Finish(!tokens.empty(), notes));
  return tokens;
}

}  // namespace bitsift::records
