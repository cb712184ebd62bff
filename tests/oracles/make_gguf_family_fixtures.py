"""Writes the fixtures in tests/fixtures/gguf that are made from the models of model_settings.py.

llama.cpp's converter writes each, with no tokenizer, and llama-quantize rounds some. Beside each
are the scores that `transformers` gives with the same weights.

Usage: make_gguf_family_fixtures.py LLAMA_CPP_SOURCE LLAMA_QUANTIZE [NAME...]
Needs torch and transformers.
"""

import copy
import importlib
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import make_model_fixtures as models
import torch
import transformers
from model_settings import FULL, MISTRAL_YARN, MODELS, SLIDING
from safetensors.torch import load_file, save_file

FOLDER = Path(__file__).resolve().parents[1] / "fixtures" / "gguf"
VOCABULARY = 67
SCORED_TOKENS = 140


@dataclass
class Fixture:
    base: str  # in MODELS
    settings: dict[str, Any] = field(default_factory=dict)  # of the text model
    recipe: str = ""  # for llama-quantize; with none the file is F16, which is exact
    flags: tuple[str, ...] = ()  # for the converter

    # The converter expects a checkpoint as its makers published it, and not as `transformers`
    # saves it. None removes a setting.
    published: dict[str, Any] = field(default_factory=dict)
    draft_tensors: tuple[str, ...] = ()
    transposed_experts: bool = False

    # What an earlier converter did: other values of keys, or None for no such key, and the GGUF
    # names of modules that it left as they were.
    old_keys: dict[str, Any] = field(default_factory=dict)
    old_modules: dict[str, str] = field(default_factory=dict)


# Rows of whole blocks.
WIDE = {"hidden_size": 64, "intermediate_size": 32}
QWEN_DRAFT = ("mtp.norm.weight", "mtp.layers.0.input_layernorm.weight")
GLM_DRAFT = ("model.layers.2.enorm.weight", "model.layers.2.input_layernorm.weight")
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
SIGMOID = {"scoring_func": "sigmoid"}
DENSE_GRANITE = {"intermediate_size": 24, "mamba_proj_bias": False, "num_experts_per_tok": 0}
MAMBA_FIRST = {"layer_types": ["mamba", "attention"]}


def nemotron(pattern: str, **published: Any) -> Fixture:
    settings = {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    published |= settings | {"layers_block_type": None}
    return Fixture("nemotron_h", settings | {"head_dim": 24}, published=published)


FIXTURES = {
    "qwen35": Fixture("qwen3_5", WIDE, "Q4_0", ("--fuse-qkv",), draft_tensors=QWEN_DRAFT),
    "qwen35moe": Fixture(
        "qwen3_5_moe_text",
        WIDE | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
        "Q4_1",
        published={"layer_types": None, "full_attention_interval": 2, "intermediate_size": None},
        draft_tensors=QWEN_DRAFT,
    ),
    "qwen3next": Fixture("qwen3_next", {"mlp_only_layers": []}, draft_tensors=QWEN_DRAFT),
    "qwen3next_old": Fixture(
        "qwen3_next",
        {"mlp_only_layers": [], "num_hidden_layers": 2, "layer_types": ["linear_attention", FULL]},
        draft_tensors=QWEN_DRAFT,
        old_modules={"in_proj_qkvz": "ssm_in"},
    ),
    "lfm2": Fixture("lfm2", {"conv_bias": False}),
    "lfm2moe": Fixture("lfm2_moe", {"routed_scaling_factor": 1.0}),
    "lfm3": Fixture("lfm3"),
    "gemma4": Fixture(
        "gemma4_text",
        WIDE | {"num_attention_heads": 2, "hidden_size_per_layer_input": 32},
        "Q4_0",
        ("--fuse-qkv",),
    ),
    "gemma4_moe": Fixture("gemma4", WIDE | {"moe_intermediate_size": 32}, "Q5_0"),
    "mistral3": Fixture("mistral3", {"rope_parameters": MISTRAL_YARN | {"mscale_all_dim": 0.6}}),
    "mistral3_small": Fixture(
        "mistral3",
        {
            "model_type": "mistral",
            "sliding_window": None,
            "rope_parameters": {"rope_type": "default", "rope_theta": 600.0},
        },
    ),
    "smollm3": Fixture("smollm3"),
    "olmo2": Fixture("olmo3"),
    "granite": Fixture("granite"),
    "granite4": Fixture(
        "granite_mamba",
        DENSE_GRANITE | {"layer_types": [FULL, FULL]},
        published={"layer_types": ["attention", "attention"]},
    ),
    "muse_glimmer": Fixture("muse_glimmer", {"post_norm_eps": 1e-8}),
    "qwen2vl": Fixture("qwen2_5_vl"),
    "qwen3vl": Fixture("qwen3_vl"),
    "qwen3vlmoe": Fixture(
        "qwen3_vl_moe", published={"shared_expert_intermediate_size": None}, transposed_experts=True
    ),
    "gpt_oss": Fixture(
        "gpt_oss",
        WIDE | {"num_attention_heads": 4},
        "MXFP4_MOE",
        old_keys={"rope.scaling.yarn_truncate": None},
    ),
    "glm4moe": Fixture(
        "glm4_moe", published={"num_nextn_predict_layers": 1}, draft_tensors=GLM_DRAFT
    ),
    "minimax_m2": Fixture("minimax_m2", published=SIGMOID),
    "laguna": Fixture(
        "laguna",
        {
            "moe_router_logit_softcapping": 0.0,
            "rope_parameters": {
                FULL: YARN | {"rope_theta": 900.0, "partial_rotary_factor": 0.5},
                SLIDING: {"rope_type": "default", "rope_theta": 70.0, "partial_rotary_factor": 1.0},
            },
        },
    ),
    "laguna_full": Fixture(
        "laguna",
        {"moe_router_logit_softcapping": 0.0, "layer_types": [FULL, FULL], "gating": "per-element"},
        published={"sliding_window": 0},
    ),
    "deepseek2": Fixture(
        "deepseek_v3",
        WIDE
        | {"moe_intermediate_size": 32, "q_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
        | {"rope_parameters": YARN | {"rope_theta": 600.0, "mscale": 0.7, "mscale_all_dim": 0.7}},
        "Q4_0",
        published=SIGMOID,
    ),
    "deepseek2_old": Fixture(
        "deepseek_v3",
        {"q_lora_rank": None, "norm_topk_prob": False}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 600.0}},
        published=SIGMOID,
        old_keys={
            "attention.head_count_kv": 3,
            "attention.key_length": 24,
            "attention.value_length": 24,
            "attention.key_length_mla": None,
            "attention.value_length_mla": None,
        },
        old_modules={"kv_b_proj": "attn_kv_b"},
    ),
    # Like the first files of GLM-4.7-Flash, it lacks the key that says sigmoid.
    "glm_flash": Fixture(
        "glm4_moe_lite",
        {"q_lora_rank": 40, "rope_interleave": True},
        published={"first_k_dense_replace": 1, "num_nextn_predict_layers": 1},
        draft_tensors=GLM_DRAFT,
    ),
    "mistral4": Fixture(
        "mistral4", {"rope_parameters": MISTRAL_YARN | {"llama_4_scaling_beta": 0.1}}
    ),
    "nemotron_h": nemotron("M*-", num_experts_per_tok=None, n_routed_experts=None),
    "nemotron_h_moe": nemotron("ME*"),
    "granitehybrid": Fixture("granitemoehybrid", published=MAMBA_FIRST),
    "granitehybrid_dense": Fixture(
        "granite_mamba", DENSE_GRANITE | {"position_embedding_type": "nope"}, published=MAMBA_FIRST
    ),
}


def write_original(folder: Path, fixture: Fixture) -> None:
    settings = copy.deepcopy({"model_type": fixture.base} | MODELS[fixture.base][1])
    text = settings.get("text_config", settings)
    text |= {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}
    text |= copy.deepcopy(fixture.settings)
    if "vocab_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = VOCABULARY
    config = transformers.AutoConfig.for_model(**settings)
    model = models.auto_class(config).from_config(config)
    models.randomize(model, config.model_type)
    for parameter in model.parameters():
        if fixture.recipe and parameter.dim() > 1 and parameter.std() < 1:
            parameter.data *= 0.7  # as its rows are longer
    model.half().float().save_pretrained(folder)


def publish(original: Path, folder: Path, fixture: Fixture) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((original / "config.json").read_text())
    text = config.get("text_config", config)
    for key, value in fixture.published.items():
        text[key] = value
        if value is None:
            del text[key]
    tensors = load_file(original / "model.safetensors")
    for name, tensor in tensors.items():
        if fixture.transposed_experts and ".experts." in name:
            tensors[name] = tensor.mT.contiguous()
    for name in fixture.draft_tensors:
        tensors[name] = torch.ones(text["hidden_size"])
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    # Gemma's converter cuts the embedding to the tokenizer's size.
    tokenizer = {"model": {"vocab": [""] * VOCABULARY}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return config


def adapt(converter: Any, fixture: Fixture) -> None:
    """Makes one model's converter write no tokenizer, and what an earlier version of it wrote."""
    modify_tensors, set_parameters = converter.modify_tensors, converter.set_gguf_parameters

    def modify_as_before(tensor: Any, name: str, layer: int) -> Any:
        if module := fixture.old_modules.get(name.split(".")[-2]):
            return [(f"blk.{layer}.{module}.weight", tensor)]
        return modify_tensors(tensor, name, layer)

    def set_as_before() -> None:
        set_parameters()
        writer = converter.gguf_writer
        for key, value in fixture.old_keys.items():
            del writer.kv_data[0][f"{writer.arch}.{key}"]
            if value is not None:
                writer.add_uint32(f"{writer.arch}.{key}", value)

    converter.set_vocab = converter._set_vocab_none
    converter.modify_tensors, converter.set_gguf_parameters = modify_as_before, set_as_before


def convert(original: Path, fixture: Fixture, kind: str, path: Path) -> None:
    folder = original.with_name("tiny")  # The converter writes this name into the file.
    config = publish(original, folder, fixture)
    program = importlib.import_module("convert_hf_to_gguf")
    write = program.ModelBase.write

    def adapt_and_write(converter: Any) -> None:
        adapt(converter, fixture)
        write(converter)

    options = ["--outfile", str(path), "--outtype", kind, "--model-name", "tiny", *fixture.flags]
    with (
        mock.patch.object(
            program.ModelBase, "load_hparams", side_effect=lambda *_, **__: copy.deepcopy(config)
        ),
        mock.patch.object(program.ModelBase, "write", adapt_and_write),
        mock.patch("sys.argv", ["", str(folder), *options]),
    ):
        program.main()


def restore_rounded(original: Path, fixture: Fixture, path: Path) -> None:
    """Puts the rounded matrices of a file into the original checkpoint.

    The converter shows their places, when it is given weights that are their own indices.
    """
    gguf = importlib.import_module("gguf")
    file = original / "model.safetensors"
    tensors = load_file(file)
    values = torch.cat([tensor.flatten() for tensor in tensors.values()])

    def save(flat: Any) -> None:
        parts = flat.split([tensor.numel() for tensor in tensors.values()])
        pairs = zip(tensors.items(), parts, strict=True)
        shaped = {name: part.reshape(old.shape).clone() for (name, old), part in pairs}
        save_file(shaped, file, metadata={"format": "pt"})

    save(torch.arange(len(values), dtype=torch.float32))
    marked = original.with_name("indices.gguf")
    convert(original, fixture, "f32", marked)
    indices = {tensor.name: tensor.data for tensor in gguf.GGUFReader(marked).tensors}
    for tensor in gguf.GGUFReader(path).tensors:
        if tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            rounded = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            values[torch.tensor(indices[tensor.name]).flatten().long()] = rounded.flatten()
    save(values)


def write_fixture(name: str, scratch: Path, quantizer: str) -> None:
    torch.manual_seed(sum(name.encode()))
    fixture, original, path = FIXTURES[name], scratch / "original", FOLDER / name / "model.gguf"
    shutil.rmtree(path.parent, ignore_errors=True)
    path.parent.mkdir()
    write_original(original, fixture)
    if fixture.recipe:
        convert(original, fixture, "f32", scratch / "f32.gguf")
        command = [quantizer, str(scratch / "f32.gguf"), str(path), fixture.recipe, "1"]
        subprocess.run(command, check=True, capture_output=True)
        restore_rounded(original, fixture, path)
    else:
        convert(original, fixture, "f16", path)
    tokens = torch.randint(VOCABULARY, (SCORED_TOKENS,))
    expected = {"tokens": tokens.tolist(), "logprobs": models.score(original, tokens)}
    path.with_name("expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def main() -> None:
    source, quantizer, *names = sys.argv[1:]
    sys.path.insert(0, source)
    for name in names or FIXTURES:
        with tempfile.TemporaryDirectory() as temporary:
            write_fixture(name, Path(temporary), quantizer)


if __name__ == "__main__":
    main()
