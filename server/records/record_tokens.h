// From documents to the tokens that a model reads.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/records/records.h"
#include "server/text/model_text.h"

namespace bitsift::records {

// What stands between the texts of two records.
inline constexpr std::string_view kRecordSeparator = "\n\n";

// Encodes chats as a model's template writes them. Public data sets have some that a template
// refuses, such as those that start with the assistant, and such chats are left out.
class ChatRecordEncoder {
 public:
  explicit ChatRecordEncoder(const text::ModelText& model) : model_(model) {}

  // A chat that ends with a reply opens no further turn, and one that is left out has no tokens.
  absl::StatusOr<std::vector<int32_t>> Encode(const Record& record);

  // Adds a note on the chats that were left out. If no record gave a token, fails with the cause.
  absl::Status Finish(bool has_tokens, std::vector<std::string>& notes) const;

 private:
  const text::ModelText& model_;
  int64_t refused_ = 0;
  absl::Status first_refusal_;
};

// The records in order, with no BOS tokens but those that a chat template writes. Encoding may stop
// once there are `enough` tokens.
absl::StatusOr<std::vector<int32_t>> EncodeRecords(std::span<const Record> records,
                                                   const text::ModelText& model, int64_t enough,
                                                   std::vector<std::string>& notes);

}  // namespace bitsift::records
