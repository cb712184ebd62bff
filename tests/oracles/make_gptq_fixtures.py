"""Writes the GPTQ and AWQ fixtures, each packed and decoded by its library's own layer.

Needs gptqmodel, auto-gptq and autoawq, none of them with a compiled extension.
"""

import importlib.metadata
import importlib.util
import runpy
from pathlib import Path
from typing import Any

import torch
from awq.models._config import AwqConfig
from awq.modules.act import ScaledActivation
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm
from gptqmodel import QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import (
    convert_gptq_v1_to_v2_format_module,
    convert_gptq_v2_to_v1_format_module,
)
from model_settings import MODELS, QWEN_VISION, wrapped
from quantized_fixture import (
    LLAMA,
    MIXTURE,
    TWO_KINDS,
    Fixture,
    Settings,
    Tensors,
    seeded_family,
    seeded_model,
)

PACKED = ("qweight", "qzeros", "scales", "g_idx")


def fit(weight: Any, bits: int, groups: Any, symmetric: bool, least_zero: int = 0) -> Any:
    """Gives a layer rounded to its grid, and scales and zero points [outputs, groups]."""
    top = 2**bits - 1
    parts = [weight[:, groups == group].float() for group in range(int(groups.max()) + 1)]
    low = torch.stack([part.amin(1) for part in parts], 1).clamp(max=0)
    high = torch.stack([part.amax(1) for part in parts], 1).clamp(min=0)
    span = 2 * torch.maximum(-low, high) if symmetric else high - low
    scales = (span / top).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    zeros = zeros.clamp(least_zero, top)
    scale, zero = scales[:, groups.long()], zeros[:, groups.long()]
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.data = (((weight / scale).round() + zero).clamp(0, top) - zero) * scale
    return layer, scales, zeros


def groups_of(inputs: int, group_size: int, shuffled: bool) -> Any:
    order = torch.randperm(inputs) if shuffled else torch.arange(inputs)
    return (order // (inputs if group_size == -1 else group_size)).int()


def write_gptqmodel(name: str, model: Settings, **settings: Any) -> None:
    fixture = Fixture(name, seeded_model(name, model, torch.float16))
    pack_with_gptqmodel(fixture, fixture.layer_matrices(), **settings)


def write_qwen3_5(name: str) -> None:
    """As in Qwen's own releases, only the routed experts are quantized."""
    text = MODELS["qwen3_5_moe_text"][1]
    family = wrapped(text, model_type="qwen3_5_moe", vision_config=QWEN_VISION)
    sizes = {"num_experts": 3, "moe_intermediate_size": 32, "hidden_size": 32}
    fixture = Fixture(name, seeded_family(name, family, **TWO_KINDS, **sizes))
    left: Settings = {f"-:.*{part}.*": {} for part in ("attn", "shared_expert", "mtp", "visual")}
    settings = {"bits": 4, "group_size": 16, "sym": True, "desc_act": False, "format": "gptq"}
    pack_with_gptqmodel(fixture, fixture.matching("_proj"), dynamic=left, **settings)


def pack_with_gptqmodel(fixture: Fixture, matrices: Tensors, **settings: Any) -> None:
    config = QuantizeConfig(offload_to_disk=False, **settings)
    if config.lm_head:
        matrices["lm_head"] = fixture.plain["lm_head.weight"]
    for module, weight in matrices.items():
        if config.dynamic_get(module) is False:
            continue
        own = {
            key: config.dynamic_get(module, key, getattr(config, key))
            for key in ("bits", "group_size", "sym", "desc_act")
        }
        outputs, inputs = weight.shape
        layer = TorchLinear(
            in_features=inputs, out_features=outputs, pack_dtype=config.pack_dtype, **own
        )
        groups = groups_of(inputs, own["group_size"], own["desc_act"])
        layer.pack_original(*fit(weight, own["bits"], groups, own["sym"]), groups)
        if config.format == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, config)
        tensors = {key: getattr(layer, key).clone() for key in PACKED}
        if config.format == "gptq":
            convert_gptq_v1_to_v2_format_module(layer, own["bits"], config.pack_dtype)
        layer.scales = layer.scales.float()
        fixture.replace(module, tensors, layer.dequantize_weight().T)
    written = config.to_dict()
    written["meta"] = {"quantizer": [f"gptqmodel:{importlib.metadata.version('gptqmodel')}"]}
    fixture.write(["gptqmodel"], written, {"quantize_config.json": written})


def write_autogptq(name: str, bits: int, group_size: int, shuffled: bool) -> None:
    """As in its early releases: a bias on every layer, and nothing in config.json."""
    # The package does not import beside today's transformers, but the layer's file stands alone.
    spec = importlib.util.find_spec("auto_gptq")
    assert spec is not None and spec.origin is not None
    source = Path(spec.origin).parent / "nn_modules" / "qlinear" / "qlinear_cuda.py"
    quant_linear = runpy.run_path(str(source))["QuantLinear"]
    fixture = Fixture(name, seeded_model(name, LLAMA, torch.float16))
    for module, weight in fixture.layer_matrices().items():
        outputs, inputs = weight.shape
        layer = quant_linear(bits, group_size, inputs, outputs, bias=True)
        groups = groups_of(inputs, group_size, shuffled)
        # This writer destroys a zero point of 0, and its neighbours.
        layer.pack(*fit(weight, bits, groups, symmetric=False, least_zero=1), groups)
        tensors = {key: getattr(layer, key) for key in (*PACKED, "bias")}
        tensors["scales"] = tensors["scales"].half()
        fixture.replace(module, tensors, layer(torch.eye(inputs)).T)
    settings = {"bits": bits, "group_size": group_size, "desc_act": shuffled, "sym": False}
    fixture.write(["auto-gptq"], None, {"quantize_config.json": settings})


def write_awq(name: str, model: Settings, skipped: str | None = None) -> None:
    fixture = Fixture(name, seeded_model(name, model, torch.float16))
    config = AwqConfig(q_group_size=32, modules_to_not_convert=[skipped] if skipped else None)
    for module, weight in fixture.layer_matrices().items():
        if skipped and skipped in module:
            continue
        linear, scales, zeros = fit(weight, 4, groups_of(weight.shape[1], 32, False), False)
        layer = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
        decoded = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32)
        if module.endswith("dense_4h_to_h"):
            activation = ScaledActivation(
                torch.nn.Identity(), (0.5 + torch.rand(len(decoded))).half()
            )
            fixture.stored[module.replace("dense_4h_to_h", "act.scales")] = activation.scales
            decoded *= activation(torch.ones(1, 1, len(decoded))).reshape(-1, 1)
        fixture.replace(module, layer.state_dict(), decoded.T)
    fixture.write(["autoawq"], config.to_transformers_dict())


def main() -> None:
    plain = {"group_size": 32, "sym": False, "desc_act": False, "format": "gptq"}
    write_gptqmodel("gptq_4bit", LLAMA, bits=4, **plain | {"sym": True})
    write_gptqmodel("gptq_3bit", LLAMA, bits=3, **plain)
    write_gptqmodel("gptq_2bit_v2", LLAMA, bits=2, **plain | {"format": "gptq_v2"})
    write_gptqmodel("gptq_act_order", LLAMA, bits=4, **plain | {"desc_act": True})
    write_gptqmodel("gptq_experts", MIXTURE, bits=4, **plain | {"group_size": 16})
    write_gptqmodel(
        "gptq_16bit_words", LLAMA, bits=4, pack_dtype=torch.int16, **plain | {"group_size": 64}
    )
    write_gptqmodel(
        "gptq_dynamic",
        LLAMA | {"tie_word_embeddings": False},
        bits=4,
        lm_head=True,
        dynamic={
            r"-:.*\.k_proj": {},
            r"+:.*\.v_proj": {"bits": 8, "group_size": -1},
            r".*\.up_proj": {"bits": 2, "group_size": 16},
            r".*\.down_proj": {"bits": 8, "group_size": 64, "desc_act": True},
        },
        **plain,
    )
    gpt2 = {"model_type": "gpt2", "n_embd": 64, "n_inner": 96, "n_layer": 1, "n_head": 2}
    write_gptqmodel("gptq_gpt2", gpt2, bits=8, **plain)
    write_qwen3_5("qwen3_5_gptq")
    write_autogptq("autogptq", bits=4, group_size=64, shuffled=True)
    write_awq("awq", LLAMA | {"model_type": "qwen2"}, skipped="o_proj")
    write_awq("awq_experts", MIXTURE)
    neox = {key: LLAMA[key] for key in LLAMA.keys() - {"head_dim", "num_key_value_heads"}}
    write_awq("awq_gpt_neox", neox | {"model_type": "gpt_neox", "tie_word_embeddings": False})


if __name__ == "__main__":
    main()
