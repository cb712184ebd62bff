"""Writes the fixtures in tests/fixtures/gguf whose types llama-quantize cannot make unaided.

"low_bits" has seeded random blocks of each codebook and ternary type, which try every field.
"scaled" is the converter's output for a ModelOpt checkpoint of NVFP4 and FP8.

Usage: make_gguf_type_fixtures.py LLAMA_CPP_SOURCE
Needs torch, transformers and sentencepiece.
"""

import dataclasses
import importlib
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import make_gguf_fixtures as fixtures
import numpy as np
import torch
from safetensors.torch import load_file, save_file

LOW_BIT_TYPES = {
    "token_embd": "IQ2_S",
    "blk.0.attn_q": "TQ1_0",
    "blk.0.attn_k": "TQ2_0",
    "blk.0.attn_v": "NVFP4",
    "blk.0.attn_output": "Q2_0",
    "blk.0.ffn_gate": "IQ2_XXS",
    "blk.0.ffn_up": "IQ2_XS",
    "blk.0.ffn_down": "IQ1_S",
    "blk.1.attn_q": "IQ3_S",
    "blk.1.attn_k": "IQ3_XXS",
    "blk.1.attn_v": "IQ2_XXS",
    "blk.1.attn_output": "Q1_0",
    "blk.1.ffn_gate": "IQ1_M",
    "blk.1.ffn_up": "IQ1_S",
    "blk.1.ffn_down": "Q1_0",
}
LOW_BITS = fixtures.Model(
    "llama",
    "llama",
    "",
    fixtures.DECODER | {"hidden_size": 256, "intermediate_size": 256, "head_dim": 32},
)
SCALED = fixtures.Model(
    "olmoe",
    "olmo",
    "",
    fixtures.MIXTURE
    | {"num_hidden_layers": 1, "intermediate_size": 64, "num_experts": 3, "pad_token_id": None},
)


def random_blocks(kind: Any, shape: tuple[int, ...]) -> Any:
    """Random bytes, of which those blocks are kept whose weights have a usual size."""
    gguf = importlib.import_module("gguf")
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = int(np.prod(shape)) // weights
    blocks = np.empty((0, size), np.uint8)
    while len(blocks) < count:
        drawn = torch.randint(256, (8192, size), dtype=torch.uint8).numpy()
        with np.errstate(all="ignore"):
            deviations = gguf.dequantize(drawn, kind).std(axis=1)
        blocks = np.concatenate([blocks, drawn[(deviations > 0.03) & (deviations < 0.12)]])
    return blocks[:count].reshape(*shape[:-1], -1)


def write_low_bits(scratch: Path, path: Path) -> None:
    fixtures.convert(scratch, LOW_BITS, scratch / "f32.gguf")
    gguf = importlib.import_module("gguf")
    reader = gguf.GGUFReader(scratch / "f32.gguf")
    writer = gguf.GGUFWriter(path, "llama")
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        if name := LOW_BIT_TYPES.get(tensor.name.removesuffix(".weight")):
            kind = gguf.GGMLQuantizationType[name]
            writer.add_tensor(tensor.name, random_blocks(kind, tensor.data.shape), raw_dtype=kind)
        else:
            writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def fp8_module(weight: Any) -> dict[str, Any]:
    scale = weight.abs().max() / 448
    return {"weight": (weight / scale).to(torch.float8_e4m3fn), "weight_scale": scale}


def nvfp4_module(weight: Any) -> dict[str, Any]:
    rows, columns = weight.shape
    return {
        "weight": torch.randint(256, (rows, columns // 2), dtype=torch.uint8),
        "weight_scale": (448 * torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn),
        "weight_scale_2": (1 + torch.rand(())) / 8000,
    }


def write_scaled(scratch: Path, path: Path) -> None:
    folder = shutil.copytree(scratch, scratch.parent / "modelopt")
    tensors = load_file(folder / "model.safetensors")
    layers = {}
    for module in [name.removesuffix(".weight") for name in tensors if "_proj" in name]:
        is_expert = "experts" in module
        parts = (nvfp4_module if is_expert else fp8_module)(tensors[f"{module}.weight"])
        parts["input_scale"] = torch.rand(())
        if module.endswith("k_proj"):
            parts["k_scale"] = torch.rand(())
        tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
        layers[module] = {"quant_algo": "NVFP4" if is_expert else "FP8"}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": layers,
    }
    (folder / "config.json").write_text(json.dumps(config))
    fixtures.convert(folder, dataclasses.replace(SCALED, flags=("--outtype", "auto")), path)


def write_fixture(name: str, model: fixtures.Model, write: Callable[[Path, Path], None]) -> None:
    torch.manual_seed(sum(name.encode()))
    path = fixtures.FOLDER / name / "model.gguf"
    path.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary) / "tiny"
        scratch.mkdir()
        vocabulary, _ = fixtures.write_tokenizer(scratch, model.tokenizer)
        fixtures.write_original(scratch, model, vocabulary)
        write(scratch, path)
        decoded = fixtures.decode([path])
        for key in [key for key in decoded if key.endswith(".scale")]:
            weight, scales = key.removesuffix("scale") + "weight", decoded[key][:, None]
            decoded[weight] = (decoded[weight].reshape(len(scales), -1) * scales).flatten()
        expected = fixtures.expect(scratch, model, vocabulary, decoded)
    path.with_name("expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def main() -> None:
    sys.path.insert(0, sys.argv[1])
    write_fixture("low_bits", LOW_BITS, write_low_bits)
    write_fixture("scaled", SCALED, write_scaled)


if __name__ == "__main__":
    main()
