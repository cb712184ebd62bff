#include "base/files.h"

#include <array>
#include <cerrno>
#include <fstream>

namespace bitsift {

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string contents;
  std::array<char, 1 << 16> chunk;
  while (file.read(chunk.data(), chunk.size()) || file.gcount() > 0) {
    contents.append(chunk.data(), file.gcount());
  }
  if (!file.eof()) return absl::ErrnoToStatus(errno, "cannot read " + path.string());
  return contents;
}

}  // namespace bitsift
