// From documents to the tokens that a model reads.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/records/records.h"
#include "server/text/model_text.h"

namespace bitsift {

// What stands between the texts of two records.
inline constexpr std::string_view kRecordSeparator = "\n\n";

// As the model's template writes the chat. One that ends with a reply opens no further turn.
// Errors give the record's place.
absl::StatusOr<std::vector<int32_t>> EncodeChatRecord(const Record& record, const ModelText& model);

// The records in order, with no beginning-of-text token but those that a chat template writes. It
// may stop once there are `enough` tokens. Errors name the file.
absl::StatusOr<std::vector<int32_t>> EncodeRecords(const RecordFile& file, const ModelText& model,
                                                   int64_t enough);

}  // namespace bitsift
