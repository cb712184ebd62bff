#pragma once

#include <unistd.h>

#include <array>
#include <string>

namespace bitsift::api {

inline std::string ReadToEnd(int descriptor) {
  std::string text;
  std::array<char, 4096> chunk{};
  for (ssize_t size = 0; (size = read(descriptor, chunk.data(), chunk.size())) > 0;) {
    text.append(chunk.data(), size);
  }
  return text;
}

}  // namespace bitsift::api
