// The types that several operations have among their fields.
#pragma once

#include <cstdint>

namespace bitsift {

// Tokens in a page of the KV cache.
inline constexpr int kPageTokens = 16;

// A decode token and a few drafts. A GPU has kernels and graphs for runs up to this long.
inline constexpr int kLongestShortRun = 8;

// The tokens of one step. Each sequence gives a run of tokens at consecutive positions: a chunk of
// its prompt, or the one token that it sampled last. Position p of sequence s lives in slot
// p % kPageTokens of page pages[page_starts[s] + p / kPageTokens]. Sequences may share the full
// pages before their runs.
//
// An operation reads no entry of `pages` before that of the first position which it uses. So the
// page table of a sliding window may start at the page of the first position that the run's first
// token sees, with page_starts[s] lowered to match, even below zero.
struct Batch {
  int tokens = 0;
  int sequences = 0;
  int longest_run = 0;                       // of one sequence, or a bound up to kLongestShortRun
  int longest_context = 0;                   // greater than every position
  const int32_t* positions = nullptr;        // [tokens]
  const int32_t* token_sequences = nullptr;  // [tokens]
  const int32_t* run_starts = nullptr;       // [sequences + 1], indexes of tokens
  const int32_t* page_starts = nullptr;      // [sequences]: where position 0 would be in `pages`
  const int32_t* pages = nullptr;

  bool operator==(const Batch&) const = default;
};

enum class NormKind { kNone, kRms, kLayer };

struct Norm {
  NormKind kind = NormKind::kNone;
  float epsilon = 0;
  const float* weight = nullptr;  // [width]
  const float* bias = nullptr;    // [width], optional

  bool operator==(const Norm&) const = default;
};

enum class Activation {
  kNone,
  kSilu,
  kGeluTanh,  // approximates kGelu
  kGelu,      // x times the normal distribution's integral up to x
  kReluSquared,
  // Only in a gated unit. With g = min(gate, kSwigluLimit), and u = up clamped to that limit on
  // both sides, the unit gives g * sigmoid(kSwigluAlpha * g) * (u + 1).
  kClampedSwiglu,
};

inline constexpr float kSwigluAlpha = 1.702F;
inline constexpr float kSwigluLimit = 7;

}  // namespace bitsift
