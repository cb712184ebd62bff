// What a template can call. A name that is not here is UNIMPLEMENTED, once a rendering reaches it.
#pragma once

#include <optional>

#include "server/text/jinja/call.h"
#include "server/text/jinja/value.h"

namespace bitsift::jinja {

Value ApplyFilter(const Call& call);
bool ApplyTest(const Call& call);
Value CallMethod(const Call& call);

// A mapping's method as a value, which can be tested but not called.
std::optional<Value> FindMethod(const Value& object, const Value& name);

// `namespace` is among the names, but is the renderer's to make, since it owns the members.
inline constexpr std::array kFunctionNames = {"namespace", "raise_exception", "range",
                                              "strftime_now"};
Value CallFunction(const Call& call);

}  // namespace bitsift::jinja
