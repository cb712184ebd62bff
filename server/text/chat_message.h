#pragma once

#include <string>

namespace bitsift {

struct ChatMessage {
  std::string role;
  std::string content;
};

}  // namespace bitsift
