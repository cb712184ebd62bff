#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace bitsift {

// A progress callback. `task` names the work for a person, and ends when `done` reaches `total`; a
// total of 0 is unknown. May be empty.
using Progress = std::function<void(std::string_view task, int64_t done, int64_t total)>;

}  // namespace bitsift
