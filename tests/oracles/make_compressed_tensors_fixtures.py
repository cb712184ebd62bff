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
from model_settings import MODELS, wrapped
from quantized_fixture import (
    FEW_EXPERTS,
    LLAMA,
    VOCABULARY,
    Fixture,
    Settings,
    Tensors,
    seeded_family,
    seeded_model,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FP8: Settings = {"num_bits": 8, "type": "float"}
FP4: Settings = {"num_bits": 4, "type": "float"}
MX: Settings = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}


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


def compress(
    model: Any, groups: list[Settings], ignore: tuple[str, ...] = ()
) -> tuple[Settings, dict[str, Tensors], Tensors]:
    """The library's settings, and each module's stored tensors and decoded matrix."""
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
    decoded = {key: nvfp4.get(key, module.weight.float()) for key, module in modules.items()}
    for key, module in modules.items():
        assert torch.equal(decoded[key].to(module.weight.dtype), module.weight)
    return written, stored, decoded


def write(
    name: str,
    groups: list[Settings],
    ignore: tuple[str, ...] = ("lm_head",),
    model_settings: Settings = LLAMA,
    dtype: Any = torch.bfloat16,
) -> None:
    fixture = Fixture(name, seeded_model(name, model_settings, dtype))
    settings, stored, decoded = compress(fixture.model, groups, ignore)
    for module, tensors in stored.items():
        fixture.replace(module, tensors, decoded[module])
    is_nvfp4 = any("weight_global_scale" in tensors for tensors in stored.values())
    fixture.write(["compressed-tensors"], settings, rounded=is_nvfp4)


def as_layers(matrices: Tensors) -> Any:
    """A layer for each, under its name in the checkpoint. A stack's rows are taken end to end."""
    root = torch.nn.Module()
    for name, matrix in matrices.items():
        *parents, last = name.split(".")
        parent = root
        for part in parents:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        rows = matrix.flatten(0, -2).clone()
        is_table = last.startswith("embed")
        layer = (
            torch.nn.Embedding(*rows.shape) if is_table else torch.nn.Linear(*rows.T.shape, False)
        )
        layer.weight.data = rows
        parent.add_module(last, layer)
    return root.requires_grad_(False)


def write_family(
    name: str, family: str | Settings, pattern: str, groups: list[Settings], **changes: Any
) -> None:
    """Quantizes the modules whose names match `pattern`."""
    fixture = Fixture(name, seeded_family(name, family, **changes))
    matrices = fixture.matching(pattern)
    settings, stored, decoded = compress(as_layers(matrices), groups)
    for module, matrix in matrices.items():
        tensors = stored[module]
        if matrix.dim() == 3:
            tensors = {key: part.unflatten(0, matrix.shape[:2]) for key, part in tensors.items()}
        fixture.replace(module, tensors, decoded[module].view(matrix.shape))
    is_kimi = fixture.config["model_type"] == "kimi_k25"
    fixture.write(["compressed-tensors"], settings, in_text_config=is_kimi)


def write_gpt_oss(name: str) -> None:
    """OpenAI's packer needs a GPU. This library's has the same codes, as the decoder confirms."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_local_experts": 3}
    fixture = Fixture(name, seeded_family(name, "gpt_oss", **sizes))
    stacks = {key: stack.mT for key, stack in fixture.matching(r"experts\.\w+_proj$").items()}
    _, stored, decoded = compress(as_layers(stacks), [{"weights": FP4 | MX}])
    for module, stack in stacks.items():
        blocks = stored[module]["weight_packed"].view(*stack.shape[:2], -1, 16)
        scales = stored[module]["weight_scale"].view(blocks.shape[:3])
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
        assert torch.equal(values.flatten(0, 1), decoded[module])
        fixture.replace_stack(module, {"_blocks": blocks, "_scales": scales}, values, turned=True)
    left = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    fixture.write(["compressed-tensors"], {"quant_method": "mxfp4", "modules_to_not_convert": left})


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
    by_block = {"strategy": "block", "block_structure": [64, 32]}
    write(
        "ct_fp8",
        [
            {"weights": FP8, "input_activations": FP8},
            {"weights": FP8 | {"strategy": "channel"}, "targets": ["re:.*[ko]_proj"]},
            {"weights": FP8 | by_block, "targets": ["re:.*mlp"]},
        ],
    )
    nvfp4 = FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
    write("ct_nvfp4", [{"weights": nvfp4, "input_activations": nvfp4 | {"dynamic": "local"}}])
    write("ct_mxfp4", [{"weights": FP4 | MX}, {"weights": FP8 | MX, "targets": ["re:.*o_proj"]}])
    write_families()


def write_families() -> None:
    write_gpt_oss("gpt_oss_mxfp4")
    int4 = integers(4, group_size=16)
    write_family(
        "gemma4_int4",
        "gemma4_text",
        "_proj$|per_layer_(input_gate|(model_)?projection)$|tokens_per_layer",
        [int4, integers(8, "Embedding", strategy="channel")],
        intermediate_size=16,
        num_attention_heads=2,
        hidden_size_per_layer_input=16,
        vocab_size_per_layer_input=VOCABULARY,
    )
    experts = FEW_EXPERTS | {"moe_intermediate_size": 32}
    vision = {"hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1, "patch_size": 1}
    vision |= {"num_attention_heads": 1, "pos_emb_height": 2, "pos_emb_width": 2}
    kimi = wrapped(MODELS["deepseek_v3"][1], model_type="kimi_k25", vision_config=vision)
    one_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0} | experts
    ungrouped = one_layer | {"n_group": 1, "topk_group": 1}
    write_family("kimi_k25_int4", kimi, r"experts\.\d", [int4], **ungrouped)
    write_family("laguna_int4", "laguna", r"experts\.\d", [int4], num_experts=3)
    by_token = FP8 | {"strategy": "token", "dynamic": True}
    fp8 = [{"weights": FP8 | {"strategy": "channel"}, "input_activations": by_token}]
    write_family("glm4_moe_fp8", "glm4_moe", "_proj$", fp8, **one_layer, head_dim=16)
    write_family("granite_fp8", "granitemoehybrid", "_(proj|linear)$", fp8, num_local_experts=3)


def write_old() -> None:
    write("ct_padded_words", odd_widths())
    write("ct_act_order", [integers(4, symmetric=False, actorder="group")])


if __name__ == "__main__":
    release = tuple(map(int, importlib.metadata.version("compressed-tensors").split(".")[:2]))
    write_current() if release >= (0, 18) else write_old()
