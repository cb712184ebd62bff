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
                                                  "fp8_block",
                                                  "fp8_block_experts",
                                                  "fp8_channel",
                                                  "fp8_tensor",
                                                  "gptq_16bit_words",
                                                  "gptq_2bit_v2",
                                                  "gptq_3bit",
                                                  "gptq_4bit",
                                                  "gptq_act_order",
                                                  "gptq_dynamic",
                                                  "gptq_experts",
                                                  "gptq_gpt2",
                                                  "modelopt_fp8",
                                                  "modelopt_int4_awq",
                                                  "modelopt_int8_smooth",
                                                  "modelopt_nvfp4"};

// The name by which ModelFixture and ExpectedOf know one.
inline std::string Quantized(const std::string& fixture) { return "../quantized/" + fixture; }

}  // namespace bitsift::model
