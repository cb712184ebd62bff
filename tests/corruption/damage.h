// Seeded damage to a model's file, aimed at the places that a parser trusts.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace bitsift {

// Changes `contents`, in a way that suits a file of this name, and says how.
std::string Damage(std::string_view name, std::string& contents, uint64_t seed);

}  // namespace bitsift
