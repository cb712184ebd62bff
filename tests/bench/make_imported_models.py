"""Writes a shape in other programs' formats, with seeded codes, to time them.

GPTQ and AWQ take a Llama shape, and GGUF any in gguf_shapes.py.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf_shapes import ARCHITECTURES, Config, Tensor, describe
from numpy.typing import NDArray
from safetensors.numpy import save_file

GROUP = 128
RANDOM = np.random.default_rng(0)
FORMATS = ("gptq", "awq", "q4_k", "q4_0", "q8_0")
# Where a block of each GGUF type has its f16 factors, and values that keep activations moderate.
FACTORS = {
    "Q4_0": {0: 2**-8},
    "Q8_0": {0: 2**-12},
    "Q4_K": {0: 2**-14, 1: 2**-11},
    "Q6_K": {-1: 2**-14},
}


def modules(config: Config) -> Iterator[tuple[str, int, int]]:
    """Each module's name, outputs and inputs. A norm has no outputs."""
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    keys = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    yield "model.norm", 0, hidden
    for layer in range(config["num_hidden_layers"]):
        for name, outputs, inputs in (
            ("input_layernorm", 0, hidden),
            ("self_attn.q_proj", hidden, hidden),
            ("self_attn.k_proj", keys, hidden),
            ("self_attn.v_proj", keys, hidden),
            ("self_attn.o_proj", hidden, hidden),
            ("post_attention_layernorm", 0, hidden),
            ("mlp.gate_proj", mlp, hidden),
            ("mlp.up_proj", mlp, hidden),
            ("mlp.down_proj", hidden, mlp),
        ):
            yield f"model.layers.{layer}.{name}", outputs, inputs


def words(*shape: int) -> NDArray[np.int32]:
    return RANDOM.integers(-(2**31), 2**31, shape, dtype=np.int32)


def write_safetensors(config: Config, method: str, folder: Path) -> None:
    """Both have zero points, and GPTQ an activation order too."""
    table = RANDOM.standard_normal((config["vocab_size"], config["hidden_size"]), np.float32)
    tensors: dict[str, NDArray[Any]] = {"model.embed_tokens.weight": (table / 50).astype("f2")}
    for name, outputs, inputs in modules(config):
        if outputs == 0:
            tensors[f"{name}.weight"] = np.ones(inputs, "f2")
            continue
        tensors[f"{name}.qzeros"] = words(inputs // GROUP, outputs // 8)
        tensors[f"{name}.scales"] = np.full((inputs // GROUP, outputs), 0.002, "f2")
        if method == "awq":
            tensors[f"{name}.qweight"] = words(inputs, outputs // 8)
            continue
        tensors[f"{name}.qweight"] = words(inputs // 8, outputs)
        order = np.random.default_rng(inputs).permutation(inputs)
        tensors[f"{name}.g_idx"] = (order // GROUP).astype(np.int32)
    settings = {"quant_method": method, "bits": 4, "group_size": GROUP}
    if method == "gptq":
        settings |= {"desc_act": True, "sym": False, "checkpoint_format": "gptq_v2"}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    save_file(tensors, folder / "model.safetensors")


def add_tensor(writer: gguf.GGUFWriter, tensor: Tensor, type_name: str) -> None:
    if tensor.kind == "float":
        values = RANDOM.standard_normal(tensor.shape, np.float32) / 50
        writer.add_tensor(
            tensor.name, values if tensor.value is None else values * 0 + tensor.value
        )
        return
    kind = gguf.GGMLQuantizationType[type_name]
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    *rows, inputs = tensor.shape
    blocks = RANDOM.integers(0, 256, (*rows, inputs // columns, size), dtype=np.uint8)
    if type_name == "MXFP4":
        blocks[..., 0] = 127 - 7  # the scale's exponent
    for place, factor in FACTORS.get(type_name, {}).items():
        signs = RANDOM.integers(0, 2, blocks.shape[:-1], dtype=np.uint16) << 15
        blocks.view("u2")[..., place] = np.float16(factor).view("u2") | signs
    writer.add_tensor(tensor.name, blocks.reshape(*rows, -1), raw_dtype=kind)


def write_gguf(config: Config, layers: str, path: Path) -> None:
    """The head has the type that llama-quantize gives it, and gpt-oss's experts keep MXFP4."""
    head = "Q6_K" if layers != "Q8_0" and config["hidden_size"] % 256 == 0 else "Q8_0"
    writer = gguf.GGUFWriter(path, ARCHITECTURES[config["model_type"]].name)
    for tensor in describe(config, writer):
        add_tensor(writer, tensor, {"head": head, "expert": "MXFP4"}.get(tensor.kind, layers))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("output", type=Path)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS[:3])
    flags = parser.parse_args()
    config = json.loads((flags.shape / "config.json").read_bytes()) | {"tie_word_embeddings": True}
    flags.output.mkdir(parents=True, exist_ok=True)
    for name in flags.formats:
        if name.upper() in FACTORS:
            write_gguf(config, name.upper(), flags.output / f"{name}.gguf")
        else:
            write_safetensors(config, name, flags.output / name)


if __name__ == "__main__":
    main()
