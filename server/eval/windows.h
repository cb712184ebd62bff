// Cutting a text's tokens into windows, each of which a model reads from an empty context.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace bitsift::eval {

using TokenWindows = std::vector<std::vector<int32_t>>;

struct WindowOptions {
  // What the tokenizer puts before every prompt. Some models talk nonsense without it.
  std::span<const int32_t> prefix;
  int64_t width = 0;
  int64_t most_tokens = INT64_MAX;  // in all the windows, with their prefixes
};

// Each window starts with the prefix, once, and only the last may be short.
TokenWindows CutWindows(std::span<const int32_t> tokens, const WindowOptions& options);

int64_t CountTokens(const TokenWindows& windows);

// End to end, as Evaluate takes them.
std::vector<int32_t> JoinWindows(const TokenWindows& windows);

}  // namespace bitsift::eval
