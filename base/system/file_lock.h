#pragma once

#include <filesystem>

namespace bitsift {

// Whether anyone holds an exclusive flock() on the file. The kernel lifts a killed process's locks.
bool IsLocked(const std::filesystem::path& path);

}  // namespace bitsift
