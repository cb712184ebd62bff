"""Writes the ModelOpt fixtures, calibrated and exported by that library."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import from_quantized_weight, pack_int4_in_uint8
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from quantized_fixture import LLAMA, VOCABULARY, Fixture, Settings, Tensors, seeded_model
from safetensors.torch import load_file

GROUP_SIZE = 32


def decode(algorithm: str, tensors: Tensors) -> Any:
    codes, scales = tensors["weight"], tensors["weight_scale"]
    if "NVFP4" in algorithm:
        return NVFP4QTensor((codes.shape[0], 2 * codes.shape[1]), torch.float32, codes).dequantize(
            scale=scales, double_scale=tensors["weight_scale_2"], block_sizes={-1: 16}
        )
    if algorithm == "FP8":
        return from_quantized_weight(codes, scales, "fp8", torch.float32)
    if algorithm != "W4A16_AWQ":
        return from_quantized_weight(codes, scales, "int8_sq", torch.float32)
    # The library has no decoder for these, so its packer checks this one.
    nibbles = torch.stack([codes << 4, codes & 0xF0], 1).flatten(0, 1).view(torch.int8) >> 4
    decoded = nibbles * scales.repeat_interleave(GROUP_SIZE, 1)
    assert torch.equal(pack_int4_in_uint8(decoded, scales, GROUP_SIZE), codes)
    return decoded


def write(name: str, recipe: Settings, in_config: bool = True, rounded: bool = False) -> None:
    """Older exports have their settings only in hf_quant_config.json."""
    model = seeded_model(name, LLAMA, torch.float32)
    model.config.architectures = [type(model).__name__]
    fixture = Fixture(name, model)
    text = torch.randint(VOCABULARY, (4, 32))
    mtq.quantize(model, recipe, lambda calibrated: calibrated(text))
    with tempfile.TemporaryDirectory() as folder:
        export_hf_checkpoint(model, torch.float32, export_dir=folder)
        stored = {k: t.clone() for k, t in load_file(Path(folder) / "model.safetensors").items()}
        settings = json.loads((Path(folder) / "hf_quant_config.json").read_text())
        config = json.loads((Path(folder) / "config.json").read_text())["quantization_config"]
    # Export folds some input scales into the norms.
    fixture.plain |= {key: t for key, t in stored.items() if key.endswith("norm.weight")}
    for module in fixture.layer_matrices():
        prefix = f"{module}."
        tensors = {k.removeprefix(prefix): t for k, t in stored.items() if k.startswith(prefix)}
        decoded = decode(settings["quantization"]["quant_algo"], tensors)
        fixture.decoded[module] = decoded * tensors.get("pre_quant_scale", 1)
    fixture.stored = stored
    side_files = {"hf_quant_config.json": settings}
    fixture.write(["nvidia-modelopt"], config if in_config else None, side_files, rounded)


def main() -> None:
    with_kv_scales = copy.deepcopy(mtq.FP8_DEFAULT_CFG)
    with_kv_scales["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    write("modelopt_fp8", with_kv_scales, in_config=False)
    write("modelopt_int8_smooth", mtq.INT8_SMOOTHQUANT_CFG)
    int4 = copy.deepcopy(mtq.INT4_AWQ_CFG)
    int4["quant_cfg"][1]["cfg"]["block_sizes"][-1] = GROUP_SIZE
    write("modelopt_int4_awq", int4)
    write("modelopt_nvfp4", mtq.NVFP4_DEFAULT_CFG, rounded=True)


if __name__ == "__main__":
    main()
