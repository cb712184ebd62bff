// What the members of one JSON record mean.
#pragma once

#include <set>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "server/records/records.h"

namespace bitsift::records {

// The record has no place, and may be empty. A shape that is not known is INVALID_ARGUMENT.
// `ignored` gets the names of members that have text and are no part of the record, up to a few.
absl::StatusOr<Record> ReadRecord(const OrderedJson& value, RecordUse use,
                                  std::set<std::string>& ignored);

// The records in an object such as {"data": [...]}, or null if `value` is no such object.
const OrderedJson* FindWrappedList(const OrderedJson& value);

// Whether `value` is a turn of a chat, so that a list which starts with it is one record.
bool IsChatTurn(const OrderedJson& value);

// Whether `role` is system, user, assistant or tool, to which ReadRecord maps the roles in data
// sets.
bool IsUsualRole(std::string_view role);

}  // namespace bitsift::records
