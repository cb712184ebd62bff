// The checkpoints in tests/fixtures/quantized, each written by its format's own library.
#pragma once

#include <array>
#include <string>

namespace bitsift::model {

inline constexpr std::array kQuantizedFixtures = {"autogptq",
                                                  "awq",
                                                  "awq_experts",
                                                  "awq_gpt_neox",
                                                  "bnb_fp4",
                                                  "bnb_nf4_nested",
                                                  "ct_act_order",
                                                  "ct_fp8",
                                                  "ct_int4",
                                                  "ct_int8",
                                                  "ct_mxfp4",
                                                  "ct_nvfp4",
                                                  "ct_odd_widths",
                                                  "ct_padded_words",
                                                  "deepseek_v3_fp8",
                                                  "fp8_block",
                                                  "fp8_block_experts",
                                                  "fp8_channel",
                                                  "fp8_tensor",
                                                  "gemma4_int4",
                                                  "gemma4_nvfp4",
                                                  "glm4_moe_fp8",
                                                  "glm4_moe_lite_nvfp4",
                                                  "gpt_oss_mxfp4",
                                                  "gptq_16bit_words",
                                                  "gptq_2bit_v2",
                                                  "gptq_3bit",
                                                  "gptq_4bit",
                                                  "gptq_act_order",
                                                  "gptq_dynamic",
                                                  "gptq_experts",
                                                  "gptq_gpt2",
                                                  "granite_fp8",
                                                  "kimi_k25_int4",
                                                  "laguna_int4",
                                                  "minimax_m2_fp8",
                                                  "mistral3_fp8",
                                                  "mistral4_fp8",
                                                  "modelopt_fp8",
                                                  "modelopt_int4_awq",
                                                  "modelopt_int8_smooth",
                                                  "modelopt_nvfp4",
                                                  "muse_glimmer_nvfp4",
                                                  "nemotron_h_nvfp4",
                                                  "qwen3_5_gptq",
                                                  "qwen3_5_nvfp4",
                                                  "qwen3_next_fp8",
                                                  "qwen3_vl_moe_fp8"};

// The name by which ModelFixture and ExpectedOf know one.
inline std::string Quantized(const std::string& fixture) { return "../quantized/" + fixture; }

}  // namespace bitsift::model
