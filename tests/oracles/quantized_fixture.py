"""What the make_*_fixtures.py scripts share to write tests/fixtures/quantized.

A fixture is a tiny seeded checkpoint that a format's own library packed. Its expected.json holds a
checksum of each matrix as that library decodes it, and the scores that `transformers` gives in
float32 with the decoded matrices.
"""

import copy
import importlib.metadata
import json
import re
import shutil
import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from make_model_fixtures import auto_class, randomize
from model_settings import MODELS
from safetensors.torch import load_file, save_file

FOLDER = Path(__file__).resolve().parents[1] / "fixtures" / "quantized"
VOCABULARY = 96
SCORED_TOKENS = 48
VISION = "vision|visual|projector"

Tensors = dict[str, Any]
Settings = dict[str, Any]

# Rows have several groups of 32, and those of the MLP's output end in a short group of 64.
LLAMA: Settings = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "tie_word_embeddings": True,
}
MIXTURE: Settings = LLAMA | {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
# Two layers, one of each kind, of a Qwen3.5 or a Qwen3-Next.
TWO_KINDS: Settings = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
}
FEW_EXPERTS: Settings = {"n_routed_experts": 4, "num_experts_per_tok": 2}


def seeded_model(name: str, settings: Settings, dtype: Any) -> Any:
    """Rows differ in size, and the first has no negative weight, for a zero point of 0."""
    torch.manual_seed(zlib.crc32(name.encode()))
    config = transformers.AutoConfig.for_model(
        vocab_size=VOCABULARY,
        max_position_embeddings=256,
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=None,
        **settings,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for key, parameter in model.named_parameters():
        is_norm = parameter.dim() == 1 and key.endswith("weight")
        parameter.normal_(mean=1.0 if is_norm else 0.0, std=0.12)
        if parameter.dim() > 1:
            parameter *= 0.5 + torch.rand(*parameter.shape[:-1], 1)
            parameter[..., 0, :].abs_()
    model.config.dtype = dtype
    return model.to(dtype)


def seeded_family(name: str, family: str | Settings, **changes: Any) -> Any:
    """A model like one of tests/fixtures/models, with `changes` to its text model's settings."""
    torch.manual_seed(zlib.crc32(name.encode()))
    if isinstance(family, str):
        family = {"model_type": family} | MODELS[family][1]
    settings = copy.deepcopy(family)
    special = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}
    settings.get("text_config", settings).update(special | changes)
    if "tie_word_embeddings" in changes:
        settings["tie_word_embeddings"] = changes["tie_word_embeddings"]
    config = transformers.AutoConfig.for_model(**settings)
    model = auto_class(config).from_config(config).eval().requires_grad_(False)
    randomize(model, config.model_type)
    return model.to(torch.bfloat16)


def checksum(matrix: Any, dtype: Any) -> int:
    """CRC-32 of the values as float32, once rounded to `dtype`. Adding 0 takes the sign from -0."""
    return zlib.crc32((matrix.to(dtype).float() + 0.0).contiguous().numpy().tobytes())


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


@dataclass
class Fixture:
    """Starts as an unquantized checkpoint, whose matrices are then replaced one by one."""

    name: str
    model: Any
    config: Settings = field(init=False)
    plain: Tensors = field(init=False)
    stored: Tensors = field(init=False)
    decoded: Tensors = field(default_factory=dict)  # float32, by module
    stacks: Tensors = field(default_factory=dict)  # decoded, as `plain` has them

    def __post_init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.model.save_pretrained(folder)
            self.config = json.loads((Path(folder) / "config.json").read_text())
            tensors = load_file(Path(folder) / "model.safetensors")
            # `transformers` saves Kimi K2.5's layers under the name of its vision tower's.
            self.plain = {
                key.replace("language_model.model.blocks", "language_model.model.layers"): t.clone()
                for key, t in tensors.items()
            }
        self.stored = dict(self.plain)

    def turned(self, matrix: Any) -> Any:
        """GPT-2's own checkpoints have a column for each output."""
        return matrix.T.contiguous() if self.config["model_type"] == "gpt2" else matrix.contiguous()

    def layer_matrices(self) -> Tensors:
        """By module, without the routers, and with a row for each output."""
        return {
            key.removesuffix(".weight"): self.turned(tensor)
            for key, tensor in self.plain.items()
            if ".0." in key and tensor.dim() == 2 and not key.endswith(".gate.weight")
        }

    def matching(self, pattern: str) -> Tensors:
        """The matrices and stacks of the text model whose modules' names match, by module."""
        modules = {key.removesuffix(".weight"): tensor for key, tensor in self.plain.items()}
        return {
            module: tensor
            for module, tensor in modules.items()
            if tensor.dim() > 1 and re.search(pattern, module) and not re.search(VISION, module)
        }

    def replace_stack(self, module: str, tensors: Tensors, decoded: Any, turned: bool) -> None:
        """A bare stack, by its parts' suffixes. It is `turned` if `plain` has a row an input."""
        del self.stored[module]
        self.stored |= {module + suffix: tensor for suffix, tensor in tensors.items()}
        self.decoded[module] = decoded
        self.stacks[module] = decoded.mT.contiguous() if turned else decoded.contiguous()

    def replace(self, module: str, tensors: Tensors, decoded: Any) -> None:
        del self.stored[f"{module}.weight"]
        self.stored |= {f"{module}.{key}": tensor for key, tensor in tensors.items()}
        self.decoded[module] = decoded.detach()

    def scores(self) -> Settings:
        tensors = {key: tensor.float() for key, tensor in self.plain.items()}
        decoded = {f"{key}.weight": self.turned(matrix) for key, matrix in self.decoded.items()}
        tensors |= {key: decoded[key] for key in decoded.keys() & tensors.keys()} | self.stacks
        with tempfile.TemporaryDirectory() as folder:
            write_json(Path(folder) / "config.json", self.config)
            save_file(tensors, Path(folder) / "model.safetensors")
            model, report = auto_class(self.model.config).from_pretrained(
                folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
            )
            assert not report["missing_keys"], report
            tokens = torch.randint(VOCABULARY, (SCORED_TOKENS,))
            with torch.no_grad():
                logprobs = model(input_ids=tokens[None]).logits[0, :-1].log_softmax(-1)
        scores = logprobs.gather(1, tokens[1:, None])[:, 0]
        return {"tokens": tokens.tolist(), "logprobs": [round(x, 6) for x in scores.tolist()]}

    def write(
        self,
        packages: list[str],
        quantization: Settings | None,
        side_files: dict[str, Settings] | None = None,
        rounded: bool = False,
        in_text_config: bool = False,
    ) -> None:
        """`rounded` compares in bfloat16, for a product of three factors that float32 rounds."""
        folder = FOLDER / self.name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        extra = {"quantization_config": quantization} if quantization else {}
        if in_text_config:
            extra = {"text_config": self.config["text_config"] | extra}
        for file, value in ({"config.json": self.config | extra} | (side_files or {})).items():
            write_json(folder / file, value)
        stored = {key: tensor.detach().contiguous().clone() for key, tensor in self.stored.items()}
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
        dtype = torch.bfloat16 if rounded else torch.float32
        expected = self.scores() | {
            "compared_in": "bf16" if rounded else "f32",
            "checksums": {key: checksum(matrix, dtype) for key, matrix in self.decoded.items()},
            "versions": {
                package: importlib.metadata.version(package)
                for package in [*packages, "torch", "transformers"]
            },
        }
        (folder / "expected.json").write_text(json.dumps(expected) + "\n")
