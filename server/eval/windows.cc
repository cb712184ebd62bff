#include "server/eval/windows.h"

#include <algorithm>

namespace bitsift::eval {

TokenWindows CutWindows(std::span<const int32_t> tokens, const WindowOptions& options) {
  const std::span<const int32_t> prefix = options.prefix;
  TokenWindows windows;
  int64_t left = options.most_tokens;
  while (left > 0 && !tokens.empty()) {
    const int64_t length = std::min(options.width, left);
    std::vector<int32_t>& window = windows.emplace_back();
    // A rendered chat brings its own.
    const bool has_prefix = std::ranges::mismatch(prefix, tokens).in1 == prefix.end();
    if (!has_prefix && std::ssize(prefix) < length) window.assign(prefix.begin(), prefix.end());
    const size_t taken = std::min(length - window.size(), tokens.size());
    window.insert(window.end(), tokens.begin(), tokens.begin() + taken);
    tokens = tokens.subspan(taken);
    left -= std::ssize(window);
  }
  return windows;
}

int64_t CountTokens(const TokenWindows& windows) {
  int64_t tokens = 0;
  for (const std::vector<int32_t>& window : windows) tokens += std::ssize(window);
  return tokens;
}

std::vector<int32_t> JoinWindows(const TokenWindows& windows) {
  std::vector<int32_t> tokens;
  for (const std::vector<int32_t>& window : windows) {
    tokens.insert(tokens.end(), window.begin(), window.end());
  }
  return tokens;
}

}  // namespace bitsift::eval
