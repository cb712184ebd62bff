"""Writes tests/fixtures/gguf: tiny seeded models, converted and quantized by llama.cpp.

Beside each is what others make of it: a checksum of each tensor as the `gguf` package decodes it,
the scores that `transformers` gives with those weights, and the original tokenizer's ids.

Usage: make_gguf_fixtures.py LLAMA_CPP_SOURCE LLAMA_QUANTIZE [NAME...]
Needs torch, transformers, sentencepiece and gguf.
"""

import importlib
import io
import json
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import sentencepiece
import text_styles
import torch
import transformers
from make_text_fixtures import CHATML, PROSE
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

FOLDER = Path(__file__).resolve().parents[1] / "fixtures" / "gguf"
SCORED_TOKENS = 100
PADDING = 9  # rows of the embedding that no token uses, as in Qwen's models
CORPUS = [PROSE, *text_styles.AWKWARD]

# From a text to its ids.
Encoder = Callable[[str], list[int]]


@dataclass
class Model:
    family: str
    tokenizer: str  # a `tokenizer.ggml.pre`, or one of SENTENCEPIECE
    recipe: str
    settings: dict[str, Any]
    types: dict[str, str] = field(default_factory=dict)  # exceptions to the recipe, by tensor
    shard_tensors: int = 0
    flags: tuple[str, ...] = ()  # for the converter


SENTENCEPIECE: dict[str, dict[str, Any]] = {
    "llama": {},
    "gemma": {"add_dummy_prefix": False, "user_defined_symbols": ["\u2581\u2581", "<think>"]},
}
DECODER: dict[str, Any] = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
}
SMALL = DECODER | {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "head_dim": 16,
}
MIXTURE = DECODER | {"intermediate_size": 32, "num_experts_per_tok": 2}
GEMMA = DECODER | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 24}
# Every type. The K types need rows of 256.
TYPES = {
    f"blk.{layer}.{module}.weight": kind
    for module, kinds in {
        "attn_q": ("q4_k", "q5_0"),
        "attn_k": ("f16", "q8_0"),
        "attn_v": ("bf16", "q5_1"),
        "attn_output": ("q4_1", "mxfp4"),
        "ffn_gate": ("q2_k", "iq4_xs"),
        "ffn_up": ("q3_k", "iq4_nl"),
        "ffn_down": ("q5_k", "q4_0"),
    }.items()
    for layer, kind in enumerate(kinds)
}


def rope(kind: str, theta: float, **settings: Any) -> dict[str, Any]:
    return {"rope_type": kind, "rope_theta": theta, **settings}


ORIGINAL = {"original_max_position_embeddings": 64}


def yarn_model(**settings: Any) -> Model:
    scaling = rope("yarn", 900.0, factor=4.0, **ORIGINAL, **settings)
    return Model("qwen3", "qwen2", "Q8_0", SMALL | {"rope_parameters": scaling})


MODELS = {
    "llama": Model(
        "llama",
        "llama-bpe",
        "Q4_K_M",
        DECODER
        | {
            "hidden_size": 256,
            "intermediate_size": 256,
            "head_dim": 32,
            "attention_bias": True,
            "rope_parameters": rope(
                "llama3", 500.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL
            ),
        },
        types=TYPES,
    ),
    "mistral": Model(
        "mistral",
        "llama",
        "Q5_0",
        DECODER | {"sliding_window": None, "tie_word_embeddings": False},
    ),
    "mixtral": Model("mixtral", "llama", "Q4_1", MIXTURE | {"num_local_experts": 3}),
    "qwen2": Model("qwen2", "qwen2", "Q4_0", DECODER, shard_tensors=10),
    "qwen3": Model(
        "qwen3",
        "qwen2",
        "Q4_0",
        DECODER | {"head_dim": 24, "rope_parameters": rope("yarn", 900.0, factor=4.0, **ORIGINAL)},
    ),
    "qwen3moe": Model(
        "qwen3_moe",
        "qwen2",
        "Q4_K_M",
        MIXTURE
        | {
            "hidden_size": 256,
            "head_dim": 16,
            "num_experts": 3,
            "moe_intermediate_size": 64,
            "norm_topk_prob": True,
        },
    ),
    "olmoe": Model("olmoe", "olmo", "Q5_1", MIXTURE | {"num_experts": 5, "pad_token_id": None}),
    "granitemoe": Model(
        "granitemoe",
        "gpt-2",
        "Q4_0",
        MIXTURE
        | {
            "num_local_experts": 3,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.6,
            "logits_scaling": 1.5,
        },
    ),
    "gemma2": Model(
        "gemma2",
        "gemma",
        "Q4_0",
        GEMMA | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 6.0},
    ),
    "gemma3": Model(
        "gemma3_text",
        "gemma",
        "Q4_0",
        GEMMA
        | {
            "num_hidden_layers": 7,
            "intermediate_size": 32,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "rope_parameters": {
                "full_attention": rope("linear", 5000.0, factor=4.0),
                "sliding_attention": rope("default", 300.0),
            },
        },
    ),
    "phi3": Model(
        "phi3",
        "llama",
        "IQ4_NL",
        DECODER
        | ORIGINAL
        | {
            "pad_token_id": None,
            "sliding_window": 40,
            "rope_parameters": rope(
                "longrope",
                700.0,
                partial_rotary_factor=0.75,
                short_factor=[1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
                long_factor=[1.0, 1.5, 2.0, 3.0, 4.0, 6.0],
            ),
        },
    ),
    "gptneox": Model(
        "gpt_neox",
        "olmo",
        "Q4_0",
        {key: value for key, value in DECODER.items() if key != "num_key_value_heads"}
        | {"tie_word_embeddings": False},
    ),
    "gpt2": Model(
        "gpt2",
        "smollm",
        "Q8_0",
        {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 128, "n_ctx": 128},
    ),
    "fused_qkv": Model(
        "llama", "llama", "Q4_0", SMALL | {"attention_bias": True}, flags=("--fuse-qkv",)
    ),
    "fused_experts": Model(
        "qwen3_moe",
        "qwen2",
        "Q4_0",
        SMALL
        | {
            "num_experts": 3,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
        flags=("--fuse-qkv", "--fuse-gate-up-exps"),
    ),
    "fused_stacks": Model(
        "granitemoe",
        "gpt-2",
        "F16",
        SMALL
        | {
            "num_local_experts": 3,
            "num_experts_per_tok": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
        },
        flags=("--fuse-qkv", "--fuse-gate-up-exps"),
    ),
    # The converter writes one key for both settings. The first is DeepSeek-R1-0528-Qwen3-8B's.
    "yarn_multiplier": yarn_model(attn_factor=0.8782488562869419),
    "yarn_magnitude": yarn_model(attention_factor=1.3),
}


def write_sentencepiece(folder: Path, style: str) -> tuple[int, Encoder]:
    proto = io.BytesIO()
    options = {"vocab_size": 350} | SENTENCEPIECE[style]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter((PROSE + " caf\u00e9").splitlines()),
        model_writer=proto,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    symbols = SENTENCEPIECE[style].get("user_defined_symbols", [])
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "added_tokens_decoder": {processor.piece_to_id(s): {"content": s} for s in symbols},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return processor.vocab_size(), lambda text: processor.encode(text, add_bos=True)


def write_byte_level(folder: Path, style: str) -> tuple[int, Encoder]:
    config = {"eos_token": "<|im_end|>", "chat_template": CHATML}
    if style == "llama-bpe":
        tokenizer = text_styles.llama3(CORPUS, 330)
        config = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
    elif style == "qwen2":
        tokenizer = text_styles.qwen2(CORPUS, 330)
    else:
        tokenizer = text_styles.train_byte_level(CORPUS, 330, None, text_styles.CHATML_TOKENS)
    if style == "olmo":
        tokenizer.normalizer = text_styles.qwen2(CORPUS, 256).normalizer
        tokenizer.add_tokens(["   ", "     "])
    if style == "smollm":
        digits = pre_tokenizers.Digits(individual_digits=True)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, tokenizer.pre_tokenizer])
    tokenizer.save(str(folder / "tokenizer.json"))
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    padding = PADDING if style == "qwen2" else 0
    return tokenizer.get_vocab_size() + padding, lambda text: tokenizer.encode(text).ids


def write_tokenizer(folder: Path, style: str) -> tuple[int, Encoder]:
    return (write_sentencepiece if style in SENTENCEPIECE else write_byte_level)(folder, style)


def write_original(folder: Path, model: Model, vocabulary: int) -> None:
    bos, eos = (1, 2) if model.tokenizer in SENTENCEPIECE else (None, None)
    config = transformers.AutoConfig.for_model(
        model.family, vocab_size=vocabulary, bos_token_id=bos, eos_token_id=eos, **model.settings
    )
    network = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in network.named_parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=1.2 / config.hidden_size**0.5)
        else:
            is_scale = name.endswith("weight") and "gemma" not in model.family
            torch.nn.init.normal_(parameter, mean=1.0 if is_scale else 0.0, std=0.2)
    network.save_pretrained(folder)


def convert(folder: Path, model: Model, path: Path, shard_tensors: int = 0) -> None:
    converter = importlib.import_module("convert_hf_to_gguf")
    options = ["--outtype", "f32", "--model-name", "tiny", "--split-max-tensors", shard_tensors]
    options += model.flags
    if "--fuse-gate-up-exps" in model.flags:  # It fuses them only for newer architectures.
        for tensors in converter.gguf.MODEL_TENSORS.values():
            tensors.append(converter.gguf.MODEL_TENSOR.FFN_GATE_UP_EXP)
    # It knows GPT-NeoX's share of turning elements only by a key that `transformers` has renamed.
    settings = converter.ModelBase.load_hparams(folder, False) | {"rotary_pct": 0.25}
    # It names a tokenizer's rules by a hash of its ids, so it cannot know ours.
    with (
        mock.patch("conversion.base.ModelBase.load_hparams", return_value=settings),
        mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value=model.tokenizer),
        mock.patch("sys.argv", ["", str(folder), "--outfile", str(path), *map(str, options)]),
    ):
        converter.main()


def decode(paths: list[Path]) -> dict[str, Any]:
    gguf = importlib.import_module("gguf")
    return {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).flatten()
        for path in paths
        for tensor in gguf.GGUFReader(path).tensors
        if not tensor.name.startswith("rope_")
    }


def restore_weights(folder: Path, model: Model, decoded: dict[str, Any]) -> dict[str, Any]:
    """Puts decoded values into the original checkpoint, in the places that they came from.

    The converter itself shows those: it is given a checkpoint whose weights are their own indices,
    doubled so that a 1 that it adds can be told apart.
    """
    file = folder / "model.safetensors"
    originals = load_file(file)
    sizes = [tensor.numel() for tensor in originals.values()]

    def save(values: Any) -> dict[str, Any]:
        parts = zip(originals.items(), values.split(sizes), strict=True)
        tensors = {name: part.reshape(old.shape).clone() for (name, old), part in parts}
        save_file(tensors, file, metadata={"format": "pt"})
        return tensors

    save(2 * torch.arange(sum(sizes), dtype=torch.float32))
    convert(folder, model, folder / "indices.gguf")
    restored = torch.full((sum(sizes),), torch.nan)
    for name, marks in decode([folder / "indices.gguf"]).items():
        restored[marks.long() // 2] = decoded[name] - marks % 2
    assert not restored.isnan().any()
    return save(restored)


def checksum(name: str, tensor: Any) -> int:
    """The sum of each value's bits times an odd number for its place, an output to a row."""
    upright = tensor.T if name.startswith("transformer.h.") and tensor.dim() == 2 else tensor
    bits = (upright.flatten() + 0.0).view(torch.int32).long() & 0xFFFFFFFF
    return int((bits * (2 * torch.arange(len(bits)) + 1)).sum()) % 2**64


def score(folder: Path, vocabulary: int) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(folder)
    scaling = getattr(config, "rope_parameters", {})
    if "attn_factor" in scaling:  # `transformers` lacks this multiplier of YaRN's own code.
        usual = 1 + 0.1 * math.log(scaling["factor"])
        scaling["attention_factor"] = usual * scaling.pop("attn_factor")
    network = transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.float32, attn_implementation="eager"
    )
    tokens = torch.randint(vocabulary - PADDING, (SCORED_TOKENS,))
    with torch.no_grad():
        logprobs = network(tokens[None]).logits[0, :-1].log_softmax(-1)
    scores = logprobs.gather(1, tokens[1:, None])[:, 0]
    return {"tokens": tokens.tolist(), "logprobs": [round(x, 6) for x in scores.tolist()]}


def expect(folder: Path, model: Model, vocabulary: int, decoded: dict[str, Any]) -> dict[str, Any]:
    weights = restore_weights(folder, model, decoded)
    checksums = {key: checksum(key, tensor) for key, tensor in weights.items()}
    return score(folder, vocabulary) | {"checksums": checksums}


def encodings(style: str, encode: Encoder) -> list[tuple[str, list[int]]]:
    texts = [PROSE, *text_styles.AWKWARD]
    if style in SENTENCEPIECE:  # Its library does not look for control tokens in a text.
        texts = [text for text in texts if "<s>" not in text and "\u2581" not in text]
    return [(text, encode(text)) for text in texts]


def write_fixture(name: str, model: Model, scratch: Path, quantizer: str) -> None:
    torch.manual_seed(sum(name.encode()))
    vocabulary, encode = write_tokenizer(scratch, model.tokenizer)
    write_original(scratch, model, vocabulary)
    convert(scratch, model, scratch / "f32.gguf", model.shard_tensors)

    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    options = ["--keep-split"] if model.shard_tensors else []
    for tensor, kind in model.types.items():
        options += ["--tensor-type", f"{tensor}={kind}"]
    paths = [min(scratch.glob("f32*.gguf")), folder / "model.gguf"]
    subprocess.run(
        [quantizer, *options, *paths, model.recipe, "1"], check=True, capture_output=True
    )

    expected = expect(scratch, model, vocabulary, decode(sorted(folder.glob("*.gguf"))))
    if next(key for key, other in MODELS.items() if other.tokenizer == model.tokenizer) == name:
        expected["encodings"] = encodings(model.tokenizer, encode)
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def main() -> None:
    source, quantizer, *names = sys.argv[1:]
    sys.path.insert(0, source)
    for name in names or MODELS:
        with tempfile.TemporaryDirectory() as temporary:
            # The converter writes the folder's name into the file.
            scratch = Path(temporary) / "tiny"
            scratch.mkdir()
            write_fixture(name, MODELS[name], scratch, quantizer)


if __name__ == "__main__":
    main()
