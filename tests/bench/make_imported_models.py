"""Writes a Llama shape in other programs' formats, with seeded codes, to time them."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

GROUP = 128
RANDOM = np.random.default_rng(0)
Config = dict[str, Any]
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


def write_gguf(config: Config, layers: str, path: Path) -> None:
    """The head has the type that llama-quantize gives it."""
    head = "Q6_K" if layers != "Q8_0" and config["hidden_size"] % 256 == 0 else "Q8_0"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    embedding = ("model.embed_tokens", config["vocab_size"], config["hidden_size"])
    for name, outputs, inputs in (embedding, *modules(config)):
        stored = f"{names.get_name(name)}.weight"
        if outputs == 0:
            writer.add_tensor(stored, np.ones(inputs, np.float32))
            continue
        kind = gguf.GGMLQuantizationType[head if name == embedding[0] else layers]
        columns, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = RANDOM.integers(0, 256, (outputs, inputs // columns, size), dtype=np.uint8)
        for place, factor in FACTORS[kind.name].items():
            blocks.view("f2")[..., place] = factor * RANDOM.choice((-1, 1), blocks.shape[:2])
        writer.add_tensor(stored, blocks.reshape(outputs, -1), raw_dtype=kind)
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
