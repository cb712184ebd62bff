"""Writes the bitsandbytes fixtures, packed and decoded by that library."""

from typing import Any

import bitsandbytes.functional as bnb
import torch
from quantized_fixture import LLAMA, Fixture, seeded_model
from transformers import BitsAndBytesConfig


def write(name: str, kind: str, nested: bool, storage: Any, mlp_size: int) -> None:
    model = seeded_model(name, LLAMA | {"intermediate_size": mlp_size}, torch.bfloat16)
    fixture = Fixture(name, model)
    for module, weight in fixture.layer_matrices().items():
        codes, state = bnb.quantize_4bit(
            weight, quant_type=kind, compress_statistics=nested, quant_storage=storage
        )
        tensors = {f"weight.{key}": tensor for key, tensor in state.as_dict(packed=True).items()}
        # As one row, since the library's AVX-512 decoder misplaces blocks that cross rows.
        state.dtype, state.shape = torch.float32, torch.Size([1, weight.numel()])
        decoded = bnb.dequantize_4bit(codes, state).reshape(weight.shape)
        assert (decoded - weight).norm() < 0.15 * weight.norm()
        fixture.replace(module, tensors | {"weight": codes}, decoded)
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_quant_storage=storage,
    )
    fixture.write(["bitsandbytes"], config.to_dict())


if __name__ == "__main__":
    # Blocks of 64 cross the rows of the MLP's output, and the nested one has two blocks of scales.
    write("bnb_nf4_nested", "nf4", True, torch.uint8, mlp_size=288)
    write("bnb_fp4", "fp4", False, torch.bfloat16, mlp_size=144)
