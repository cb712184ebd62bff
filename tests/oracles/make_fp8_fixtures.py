"""Writes the fixtures whose quant_method is "fp8", with the conversions of `transformers`."""

from types import SimpleNamespace
from typing import Any

import torch
from quantized_fixture import LLAMA, MIXTURE, Fixture, Settings, seeded_model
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


if __name__ == "__main__":
    write_blocks("fp8_block", LLAMA | {"hidden_size": 144}, 128, "float")
    write_blocks("fp8_block_experts", MIXTURE, 32, "ue8m0")
    write_by_tensor("fp8_tensor")
    write_by_channel("fp8_channel")
