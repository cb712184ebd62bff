#include "server/records/record_tokens.h"

#include <string>

#include "base/status.h"

namespace bitsift {
namespace {

// Encodes the records from `next` that go together, and moves `next` past them. Texts are joined
// first, so that they give the tokens that they would give in a plain file.
absl::StatusOr<std::vector<int32_t>> EncodeNextRun(const std::vector<Record>& records,
                                                   const ModelText& model, size_t& next) {
  constexpr size_t kRunBytes = 4 << 20;
  if (records[next].is_chat()) return EncodeChatRecord(records[next++], model);
  std::string text;
  while (next < records.size() && !records[next].is_chat() && text.size() < kRunBytes) {
    text += records[next++].text;
    text += next < records.size() ? kRecordSeparator : "\n";
  }
  return model.tokenizer().Encode(text, {.add_special_tokens = false});
}

}  // namespace

absl::StatusOr<std::vector<int32_t>> EncodeChatRecord(const Record& record,
                                                      const ModelText& model) {
  if (!model.chat_status().ok()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s is a chat, but the model has no usable chat template: give texts instead",
        record.place.ToString()));
  }
  const bool awaits_reply = record.chat.messages.back().role != "assistant";
  absl::StatusOr<std::vector<int32_t>> tokens = model.EncodeChat(record.chat, awaits_reply);
  RETURN_IF_ERROR(WithContext(tokens.status(), record.place.ToString()));
  return tokens;
}

absl::StatusOr<std::vector<int32_t>> EncodeRecords(const RecordFile& file, const ModelText& model,
                                                   int64_t enough) {
  std::vector<int32_t> tokens;
  for (size_t next = 0; next < file.records.size() && std::ssize(tokens) < enough;) {
    const absl::StatusOr<std::vector<int32_t>> more = EncodeNextRun(file.records, model, next);
    RETURN_IF_ERROR(WithContext(more.status(), file.name));
    tokens.insert(tokens.end(), more->begin(), more->end());
  }
  return tokens;
}

}  // namespace bitsift
