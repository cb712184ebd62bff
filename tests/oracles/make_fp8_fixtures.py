"""Writes the fixtures whose quant_method is "fp8", with the conversions of `transformers`."""

from types import SimpleNamespace
from typing import Any

import torch
from quantized_fixture import (
    FEW_EXPERTS,
    LLAMA,
    MIXTURE,
    TWO_KINDS,
    Fixture,
    Settings,
    seeded_family,
    seeded_model,
)
from transformers import FbgemmFp8Config, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize


def convert(weight: Any, block: tuple[int, int], scale_format: str = "float") -> Any:
    """Codes, scales and decoded weights. The library takes only whole blocks: zeros fill them."""
    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_format)
    quantizer = SimpleNamespace(quantization_config=config)
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
    codes, scales = Fp8Quantize(quantizer).convert({"m.weight": padded}).values()
    decoded = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return codes[:rows, :columns], scales, decoded[:rows, :columns]


def write_blocks(name: str, model: Settings, size: int, scale_format: str) -> None:
    fixture = Fixture(name, seeded_model(name, model, torch.bfloat16))
    for module, weight in fixture.layer_matrices().items():
        codes, scales, decoded = convert(weight, (size, size), scale_format)
        fixture.replace(module, {"weight": codes, "weight_scale_inv": scales}, decoded)
    config = FineGrainedFP8Config(weight_block_size=(size, size), scale_fmt=scale_format)
    fixture.write([], config.to_dict() | {"fmt": "e4m3"})


def write_by_tensor(name: str) -> None:
    """In AutoFP8's layout, with its static scales of activations and of the KV cache."""
    fixture = Fixture(name, seeded_model(name, LLAMA, torch.bfloat16))
    for module, weight in fixture.layer_matrices().items():
        codes, scales, decoded = convert(weight, tuple(weight.shape))
        tensors = {"weight": codes, "weight_scale": scales[0, 0], "input_scale": torch.tensor(0.25)}
        fixture.replace(module, tensors, decoded)
    for scale in ("k_scale", "v_scale"):
        fixture.stored[f"model.layers.0.self_attn.{scale}"] = torch.tensor(0.5)
    settings = {"activation_scheme": "static", "ignored_layers": ["lm_head"]}
    fixture.write([], {"quant_method": "fp8", "kv_cache_scheme": "static"} | settings)


def write_by_channel(name: str) -> None:
    """In FBGEMM's layout. Its own quantizer needs a GPU."""
    fixture = Fixture(name, seeded_model(name, LLAMA, torch.bfloat16))
    for module, weight in fixture.layer_matrices().items():
        codes, scales, decoded = convert(weight, (1, weight.shape[1]))
        fixture.replace(module, {"weight": codes, "weight_scale": scales}, decoded)
    fixture.write([], FbgemmFp8Config(modules_to_not_convert=["lm_head"]).to_dict())


def convert_stack(stack: Any, block: tuple[int, int]) -> Any:
    experts = (convert(matrix, block) for matrix in stack)
    return [torch.stack(parts) for parts in zip(*experts, strict=True)]


def write_family_blocks(name: str, family: str, settings: Settings, **changes: Any) -> None:
    """Few sizes are a multiple of a block. Stacks have a row for each input, as Qwen3-VL's do."""
    fixture = Fixture(name, seeded_family(name, family, **changes))
    block, scale_format = (32, 32), settings.get("scale_fmt", "float")
    for module, weight in fixture.matching(r"_proj(_qkvz|_with_mqa)?$|\.w\d$").items():
        if weight.dim() == 2:
            codes, scales, decoded = convert(weight, block, scale_format)
            # DeepSeek stores even powers of two as floats.
            fixture.replace(module, {"weight": codes, "weight_scale_inv": scales.float()}, decoded)
            continue
        turned = weight.shape != fixture.model.get_parameter(module).shape
        codes, scales, decoded = convert_stack(weight if turned else weight.mT, block)
        fixture.replace_stack(module, {"": codes, "_scale_inv": scales}, decoded.mT, turned)
    usual = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
    fixture.write([], usual | {"weight_block_size": block} | settings)


def write_mistral(name: str, family: str, **changes: Any) -> None:
    """A static scale of the weights, and one of the inputs, for each matrix of each expert."""
    fixture = Fixture(name, seeded_family(name, family, **changes))
    for module, weight in fixture.matching(r"_proj(_with_mqa)?$").items():
        codes, scales, _ = convert_stack(weight.view(-1, *weight.shape[-2:]), weight.shape[-2:])
        scales = scales.bfloat16()
        decoded = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        inputs = torch.full((len(codes),), 0.25).bfloat16()
        if weight.dim() == 3:
            tensors = {"": codes, "_scale_inv": scales, "_activation_scale": inputs}
            fixture.replace_stack(module, tensors, decoded, turned=False)
        else:
            scalars = {"weight_scale_inv": scales[0, 0, 0], "activation_scale": inputs[0]}
            fixture.replace(module, {"weight": codes[0]} | scalars, decoded[0])
    left = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    config = FineGrainedFP8Config("static", weight_block_size=None, modules_to_not_convert=left)
    fixture.write([], config.to_dict())


def write_families() -> None:
    powers_of_two = {"scale_fmt": "ue8m0"}
    groups = FEW_EXPERTS | {"n_group": 2, "topk_group": 1}
    write_family_blocks("deepseek_v3_fp8", "deepseek_v3", powers_of_two, **groups)
    left = {"modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"]}
    minimax = {"fmt": "float8_e4m3fn"} | left
    write_family_blocks(
        "minimax_m2_fp8", "minimax_m2", minimax, num_hidden_layers=1, num_local_experts=3
    )
    write_family_blocks("qwen3_next_fp8", "qwen3_next", {}, **TWO_KINDS, num_experts=3)
    stacks = {"num_hidden_layers": 1, "num_experts": 3, "moe_intermediate_size": 40}
    write_family_blocks("qwen3_vl_moe_fp8", "qwen3_vl_moe", {}, **stacks)
    write_mistral("mistral3_fp8", "mistral3", num_hidden_layers=1)
    write_mistral("mistral4_fp8", "mistral4", num_hidden_layers=1, **FEW_EXPERTS)


if __name__ == "__main__":
    write_blocks("fp8_block", LLAMA | {"hidden_size": 144}, 128, "float")
    write_blocks("fp8_block_experts", MIXTURE, 32, "ue8m0")
    write_by_tensor("fp8_tensor")
    write_by_channel("fp8_channel")
    write_families()
