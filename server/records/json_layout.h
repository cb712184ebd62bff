// Finding JSON in a file, and where its values end. Nothing here checks a value's syntax.
#pragma once

#include <cstddef>

#include "absl/strings/string_view.h"
#include "server/records/records.h"

namespace bitsift::records {

// The length of the value that `text` starts with: as far as its brackets or quotes close, or, if
// they never do, as far as the value could go. 0 if `text` starts with no string, list or object.
size_t JsonValueLength(absl::string_view text);

// Whether `text` starts as an object does, or a list of them. True of a Python dict too, so that
// one is refused as bad JSON, and false of prose such as "{name} is" or "[INST]".
bool StartsAsJsonObject(absl::string_view text);

// Whether a file was meant to be JSON, even if it is damaged, and not prose.
bool LooksLikeJson(absl::string_view text, RecordUse use);

}  // namespace bitsift::records
