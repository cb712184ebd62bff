// Finds the name that a user meant to type.
#pragma once

#include <set>
#include <string>
#include <string_view>

namespace bitsift::cli {

// Whether this many slips make one word of the other: a letter added, dropped or changed, or two
// that are swapped.
bool IsWithinSlips(std::string_view a, std::string_view b, int slips);

// ": did you mean NAME?", or nothing if none of `names` is close to `given`.
std::string DidYouMean(std::string_view given, const std::set<std::string>& names);

}  // namespace bitsift::cli
