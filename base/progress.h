#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace bitsift {

// Told how far long work has come. `task` names the work for a person, and ends when `done`
// reaches `total`; a total of 0 is unknown. An empty function means that nobody listens.
using Progress = std::function<void(std::string_view task, int64_t done, int64_t total)>;

}  // namespace bitsift
