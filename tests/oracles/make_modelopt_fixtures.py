"""Writes the ModelOpt fixtures, calibrated and exported by that library."""

import copy
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from modelopt.torch.export.quant_utils import (
    from_quantized_weight,
    pack_int4_in_uint8,
    to_quantized_weight,
)
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from quantized_fixture import (
    FEW_EXPERTS,
    LLAMA,
    TWO_KINDS,
    VOCABULARY,
    Fixture,
    Settings,
    Tensors,
    seeded_family,
    seeded_model,
)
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


def pack(algorithm: str, weight: Any) -> Tensors:
    if algorithm == "FP8":
        scale = weight.abs().amax().float() / torch.finfo(torch.float8_e4m3fn).max
        tensors = {"weight": to_quantized_weight(weight, scale, "fp8"), "weight_scale": scale}
    else:
        # An odd factor keeps products off bfloat16's ties, where their order would show.
        factor = NVFP4QTensor.get_weights_scaling_factor_2(weight) * 1.0123
        codes, scales, _ = NVFP4QTensor.quantize(weight, 16, weights_scaling_factor_2=factor)
        tensors = {
            "weight": codes._quantized_data,
            "weight_scale": scales,
            "weight_scale_2": factor,
        }
    return tensors | {"input_scale": torch.tensor(0.25)}


def pack_stack(fixture: Fixture, module: str, stack: Any) -> None:
    """ModelOpt exports a stack as one module for each matrix of each expert."""
    parent, name = module.rsplit(".", 1)
    names = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
    del fixture.stored[module]
    decoded = []
    for expert, matrices in enumerate(stack):
        for part, matrix in zip(names, matrices.chunk(len(names)), strict=True):
            own, tensors = f"{parent}.{expert}.{part}", pack("NVFP4", matrix)
            fixture.stored |= {f"{own}.{key}": tensor for key, tensor in tensors.items()}
            fixture.decoded[own] = decode("NVFP4", tensors)
            decoded.append(fixture.decoded[own])
    fixture.stacks[module] = torch.cat(decoded).view(stack.shape)


def write_family(name: str, family: str, nvfp4: str, fp8: str = "$^", **changes: Any) -> None:
    """With the library's packers alone. The patterns choose each algorithm's modules."""
    fixture = Fixture(name, seeded_family(name, family, **changes))
    layers = {}
    for module, weight in fixture.matching(f"{nvfp4}|{fp8}").items():
        algorithm = "FP8" if re.search(fp8, module) else "NVFP4"
        layers[module] = {"quant_algo": algorithm}
        if weight.dim() == 3:
            pack_stack(fixture, module, weight)
        else:
            tensors = pack(algorithm, weight)
            fixture.replace(module, tensors, decode(algorithm, tensors))
    settings: Settings = {"quant_algo": "NVFP4", "group_size": 16}
    if fixture.matching(fp8):
        settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    side = {"producer": {"name": "modelopt"}, "quantization": settings}
    config = convert_hf_quant_config_format(side)
    fixture.write(["nvidia-modelopt"], config, {"hf_quant_config.json": side}, rounded=True)


def write_families() -> None:
    untied = {"intermediate_size": 32, "tie_word_embeddings": False}
    attention = r"attn\.(._proj|in_proj_qkv|in_proj_z|out_proj)"
    write_family("qwen3_5_nvfp4", "qwen3_5", r"mlp\.|lm_head", attention, **TWO_KINDS, **untied)
    write_family(
        "nemotron_h_nvfp4",
        "nemotron_h",
        "(up|down)_proj",
        "(in|out|latent)_proj",
        **FEW_EXPERTS,
        num_hidden_layers=3,
        hybrid_override_pattern="ME*",
        moe_shared_expert_intermediate_size=32,
    )
    sizes: Settings = {"num_experts": 3, "intermediate_size": 16, "num_attention_heads": 2}
    write_family("gemma4_nvfp4", "gemma4", r"experts\.", **sizes)
    write_family("muse_glimmer_nvfp4", "muse_glimmer", "_proj$", intermediate_size=32, head_dim=16)
    write_family(
        "glm4_moe_lite_nvfp4",
        "glm4_moe_lite",
        "_proj(_with_mqa)?$",
        **FEW_EXPERTS,
        intermediate_size=16,
        moe_intermediate_size=16,
        v_head_dim=16,
    )


def main() -> None:
    with_kv_scales = copy.deepcopy(mtq.FP8_DEFAULT_CFG)
    with_kv_scales["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    write("modelopt_fp8", with_kv_scales, in_config=False)
    write("modelopt_int8_smooth", mtq.INT8_SMOOTHQUANT_CFG)
    int4 = copy.deepcopy(mtq.INT4_AWQ_CFG)
    int4["quant_cfg"][1]["cfg"]["block_sizes"][-1] = GROUP_SIZE
    write("modelopt_int4_awq", int4)
    write("modelopt_nvfp4", mtq.NVFP4_DEFAULT_CFG, rounded=True)
    write_families()


if __name__ == "__main__":
    main()
