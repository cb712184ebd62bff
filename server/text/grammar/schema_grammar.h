// The JSON texts that a schema accepts, with an object's keys in the schema's order.
#pragma once

#include <string_view>

#include "server/text/grammar/json_text.h"

namespace bitsift::text::grammar {

struct SchemaOptions {
  // For a function's arguments: the value is an object, and any object that lists its properties
  // gets no others unless the schema says so.
  bool arguments = false;
};

// `schema` is the text of a JSON object. An error in the schema fails the builder.
NodeId MatchSchema(JsonText& json, std::string_view schema, const SchemaOptions& options,
                   NodeId next);

}  // namespace bitsift::text::grammar
