// The cases of attention.

#include "tests/kernels/cases.h"

namespace bitsift {

std::vector<AttentionCase> AttentionCases() {
  const std::vector<AttentionCase> shapes = {
      {"first_token", {2, 1, 16}, {{0, 1}}},
      {"prefill", {9, 3, 64}, {{0, 37}}},
      {"page_edges", {4, 2, 32}, {{15, 1}, {16, 1}, {17, 1}, {31, 2}, {16, 16}}},
      {"mixed_batch", {7, 1, 24}, {{40, 1}, {0, 19}, {5, 1}, {70, 21}}},
      {"no_rope", {3, 3, 80}, {{3, 20}, {9, 1}}, false},
      {"head_norms", {4, 1, 128}, {{20, 5}, {33, 1}}, true, true},
      {"norms_span_heads", {6, 2, 24}, {{7, 3}, {0, 1}}, true, true, true},
      {"long_context", {2, 1, 8}, {{1100, 1}, {3, 1}}},
      {"long_chunk", {2, 2, 16}, {{250, 70}}},
      {"widest_head", {2, 1, 256}, {{18, 3}}},
      {"large_group", {20, 1, 16}, {{35, 1}, {2, 3}}},
      {"partial_rope", {4, 2, 80}, {{3, 20}, {9, 1}}, true, true, false, 60},
      {"one_pair_turns", {2, 1, 16}, {{17, 2}}, true, false, false, 14},
      {.name = "capped", .shape = {4, 2, 32}, .runs = {{0, 21}, {90, 1}}, .score_cap = 3},
      {.name = "window_of_one", .shape = {2, 1, 16}, .runs = {{0, 19}, {32, 1}}, .window = 1},
      {.name = "window_edges",
       .shape = {4, 2, 32},
       .runs = {{30, 1}, {31, 1}, {32, 1}, {46, 3}, {0, 70}},
       .window = 32},
      {.name = "window_across_chunks", .shape = {2, 2, 16}, .runs = {{250, 40}}, .window = 5},
      {.name = "capped_window_in_parts",
       .shape = {2, 1, 8},
       .runs = {{700, 9}, {3, 1}},
       .score_cap = 50,
       .window = 301},
      // The first sequence's page table starts before its allocation, in a prompt and in decoding.
      {.name = "freed_pages", .shape = {4, 2, 32}, .runs = {{303, 20}, {100, 3}}, .window = 48},
      {.name = "freed_pages_decode",
       .shape = {2, 1, 8},
       .runs = {{335, 1}, {40, 1}},
       .window = 288},
      {.name = "smoothed", .shape = {6, 2, 40}, .runs = {{3, 20}, {9, 1}}, .smoothed = true},
      {.name = "smoothed_decode",
       .shape = {6, 2, 40},
       .runs = {{20, 1}, {9, 1}},
       .unrotated = 8,
       .smoothed = true},
      {.name = "two_ropes", .shape = {4, 2, 32}, .runs = {{3, 9}, {9, 1}}, .short_rope = true},
      {.name = "two_ropes_decode",
       .shape = {4, 2, 32},
       .runs = {{3, 1}, {9, 1}},
       .short_rope = true},
  };
  std::vector<AttentionCase> cases;
  for (const auto& [type, suffix] : {std::pair{KvType::kF16, "_f16"},
                                     {KvType::kF32, "_f32"},
                                     {KvType::kInt8, "_int8"},
                                     {KvType::kFp8, "_fp8"}}) {
    for (AttentionCase added : shapes) {
      added.shape.kv_type = type;
      added.name += suffix;
      cases.push_back(added);
    }
  }
  return cases;
}

std::vector<AttentionCase> ModelSizedAttentionCases() {
  // A long context beside a prompt chunk, alone and in the middle of 63 other decode rows.
  const std::vector<RunCase> mixed = {{0, 32}, {32767, 1}};
  std::vector<RunCase> crowded(63, {255, 1});
  crowded.insert(crowded.begin() + 40, mixed.begin(), mixed.end());
  const auto unfilled = [](const char* name, AttentionShape shape, std::vector<RunCase> runs) {
    return AttentionCase{
        .name = name, .shape = shape, .runs = std::move(runs), .empty_cache = true};
  };
  return {
      {"smollm2_135m_prefill_512", {9, 3, 64}, {{0, 512}}},
      {"smollm2_135m_decode_4096", {9, 3, 64}, {{4095, 1}}},
      {"llama3_8b_prefill_512", {32, 8, 128}, {{0, 512}}},
      {"llama3_8b_decode_8192", {32, 8, 128}, {{8191, 1}}},
      {"llama3_8b_decode_64x256", {32, 8, 128}, std::vector<RunCase>(64, {255, 1})},
      // Filling these caches would take far longer than timing them.
      unfilled("llama3_8b_decode_4608", {32, 8, 128}, {{4607, 1}}),
      unfilled("llama3_8b_mixed_32768", {32, 8, 128}, mixed),
      unfilled("llama3_8b_crowded_32768", {32, 8, 128}, crowded),
      unfilled("qwen3_30b_mixed_32768", {32, 4, 128}, mixed),
      unfilled("qwen3_30b_crowded_32768", {32, 4, 128}, crowded),
      unfilled("one_kv_head_short_run_32768", {4, 1, 128}, {{0, 32}, {32760, 8}}),
      unfilled("one_kv_head_large_group_32768", {24, 1, 128}, {{0, 9}, {32767, 1}}),
      unfilled("one_kv_head_long_run_32768", {4, 1, 128}, {{0, 128}, {32736, 32}}),
      unfilled("one_kv_head_f32_8192", {1, 1, 128, KvType::kF32}, {{0, 32}, {8191, 1}}),
      {.name = "qwen3_5_35b_prefill_2048",
       .shape = {16, 2, 256},
       .runs = {{1536, 512}},
       .empty_cache = true},
      {.name = "qwen3_5_35b_decode_8192",
       .shape = {16, 2, 256},
       .runs = {{8191, 1}},
       .empty_cache = true},
      {.name = "gemma4_31b_prefill_2048",
       .shape = {32, 4, 512},
       .runs = {{1536, 512}},
       .empty_cache = true},
      {.name = "gemma4_31b_decode_8192",
       .shape = {32, 4, 512},
       .runs = {{8191, 1}},
       .empty_cache = true},
      {.name = "gpt_oss_decode_8192",
       .shape = {64, 8, 64},
       .runs = {{8191, 1}},
       .empty_cache = true,
       .sinks = true},
  };
}

}  // namespace bitsift
