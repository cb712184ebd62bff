// Python's string methods, on text whose marks stay with the bytes that they are on.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "server/text/jinja/values/limits.h"
#include "server/text/jinja/values/value.h"

namespace bitsift::jinja {

enum class Sides { kLeft, kRight, kBoth };
enum class Case { kLower, kUpper, kCapitalized, kTitle };

// What is left without white space, or else without `characters`, at the sides.
ByteRange Stripped(std::string_view text, Sides sides,
                   std::optional<std::string_view> characters = std::nullopt);

int64_t CountCharacters(std::string_view text);

Value Substring(const MarkedText& text, ByteRange range, Budget& budget);

// At `separator`, or else at runs of white space. A negative `most_cuts` is no limit.
std::vector<Value> Split(const MarkedText& text, std::optional<std::string_view> separator,
                         int64_t most_cuts, Budget& budget);

// What replaces marked text is marked. A negative `most` is no limit.
Value Replace(const MarkedText& text, std::string_view from, const MarkedText& to, int64_t most,
              Budget& budget);

Value ChangeCase(const MarkedText& text, Case wanted, Budget& budget);

}  // namespace bitsift::jinja
