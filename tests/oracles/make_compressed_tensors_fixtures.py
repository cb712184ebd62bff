"""Writes the compressed-tensors fixtures, compressed and decompressed by that library.

Run it twice: with a current release, and with one before 0.18, which pads its words and still has
activation order by groups.
"""

import importlib.metadata
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from quantized_fixture import LLAMA, Fixture, Settings, seeded_model


def blocks_of(module: Any) -> Any:
    """The weights that share each scale, along the last dimension."""
    args, weight = module.quantization_scheme.weights, module.weight
    if args.strategy == "tensor":
        return weight.reshape(1, -1)
    if args.strategy == "channel":
        return weight[:, None, :]
    if args.strategy == "block":
        rows, columns = args.block_structure
        padding = (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows)
        padded = torch.nn.functional.pad(weight, padding)
        return padded.unfold(0, rows, rows).unfold(1, columns, columns).flatten(2)
    if hasattr(module, "weight_g_idx"):
        module.weight_g_idx.data = (torch.randperm(weight.shape[1]) // args.group_size).int()
        weight = weight[:, module.weight_g_idx.argsort()]
    return weight.unflatten(1, (-1, args.group_size))


def calibrate(module: Any) -> None:
    """What llm-compressor's min-max observer does."""
    blocks = blocks_of(module)
    low, high = blocks.amin(-1), blocks.amax(-1)
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        global_scale = generate_gparam(low.min().float(), high.max().float() * 1.0123)
        module.weight_global_scale.data = global_scale
    scale, zero = calculate_qparams(low, high, module.quantization_scheme.weights, global_scale)
    module.weight_scale.data = scale.to(module.weight_scale.dtype)
    module.weight_zero_point.data = zero.to(module.weight_zero_point.dtype)
    for key, parameter in module.named_parameters():
        if key.startswith("input_") and key.endswith("_scale"):
            parameter.data.fill_(0.25)


def decode_nvfp4(module: Any) -> Any:
    """The steps of the library's decompressor, which itself rounds to bfloat16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    rows, pairs = module.weight_packed.shape
    return dequantize(
        unpack_fp4_from_uint8(module.weight_packed, rows, 2 * pairs, torch.float32),
        module.weight_scale.float(),
        args=module.quantization_scheme.weights,
        global_scale=module.weight_global_scale,
    )


def write(
    name: str,
    groups: list[Settings],
    ignore: tuple[str, ...] = ("lm_head",),
    model_settings: Settings = LLAMA,
    dtype: Any = torch.bfloat16,
) -> None:
    model = seeded_model(name, model_settings, dtype)
    fixture = Fixture(name, model)
    config = {f"group_{i}": {"targets": ["Linear"]} | group for i, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=config, ignore=list(ignore)))
    modules = {key: m for key, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for module in modules.values():
        calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        written = json.loads((Path(folder) / "config.json").read_text())["quantization_config"]
    stored = {key: {k: t.clone() for k, t in m.state_dict().items()} for key, m in modules.items()}

    nvfp4 = {k: decode_nvfp4(m) for k, m in modules.items() if "weight_global_scale" in stored[k]}
    # The decompressor works in the type of the scales.
    for module in modules.values():
        if module.weight_scale.is_floating_point():
            module.weight_scale.data = module.weight_scale.float()
    compressor.decompress_model(model)
    for key, module in modules.items():
        decoded = nvfp4.get(key, module.weight.float())
        assert torch.equal(decoded.to(module.weight.dtype), module.weight)
        fixture.replace(key, stored[key], decoded)
    fixture.write(["compressed-tensors"], written, rounded=bool(nvfp4))


def integers(bits: int, target: str = "Linear", **weights: Any) -> Settings:
    by_group = {"strategy": "group", "group_size": 32} if "strategy" not in weights else {}
    return {"targets": [target], "weights": {"num_bits": bits} | by_group | weights}


def odd_widths() -> list[Settings]:
    """The name beats the expressions, and they beat the class."""
    return [
        integers(3, symmetric=False),
        integers(5, "re:.*(up|down)_proj$", symmetric=False, group_size=16),
        integers(6, "re:.*[qk]_proj", strategy="channel", symmetric=False),
        integers(7, "model.layers.0.mlp.down_proj", symmetric=False),
        integers(8, "re:.*v_proj"),
        integers(2, "re:(?!.*mlp).*o_proj"),
    ]


def write_current() -> None:
    write(
        "ct_int4",
        [integers(4), integers(8, "Embedding", strategy="channel")],
        ignore=("re:.*k_proj",),
        model_settings=LLAMA | {"tie_word_embeddings": False},
    )
    write("ct_odd_widths", odd_widths())
    by_token = {"num_bits": 8, "strategy": "token", "dynamic": True}
    write(
        "ct_int8",
        [
            integers(8, strategy="channel") | {"input_activations": by_token},
            integers(8, "re:.*mlp", symmetric=False) | {"input_activations": {"num_bits": 8}},
        ],
        dtype=torch.float16,
    )
    fp8 = {"num_bits": 8, "type": "float"}
    by_block = {"strategy": "block", "block_structure": [64, 32]}
    write(
        "ct_fp8",
        [
            {"weights": fp8, "input_activations": fp8},
            {"weights": fp8 | {"strategy": "channel"}, "targets": ["re:.*[ko]_proj"]},
            {"weights": fp8 | by_block, "targets": ["re:.*mlp"]},
        ],
    )
    fp4 = {"num_bits": 4, "type": "float"}
    nvfp4 = fp4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
    write("ct_nvfp4", [{"weights": nvfp4, "input_activations": nvfp4 | {"dynamic": "local"}}])
    mx = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
    write("ct_mxfp4", [{"weights": fp4 | mx}, {"weights": fp8 | mx, "targets": ["re:.*o_proj"]}])


def write_old() -> None:
    write("ct_padded_words", odd_widths())
    write("ct_act_order", [integers(4, symmetric=False, actorder="group")])


if __name__ == "__main__":
    release = tuple(map(int, importlib.metadata.version("compressed-tensors").split(".")[:2]))
    write_current() if release >= (0, 18) else write_old()
