"""The shapes of the models, and gpu_bench's cases of single operations at those shapes."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from gpu_check import bundle
from gpu_check.results import Fields
from gpu_check.visit import Case, Visit

FOLDERS = {"llama": "llama3-8b", "qwen": "qwen3-30b-a3b"}
FORMAT = "int4g128"
ZERO_POINT_FORMAT = "int4g128_zero"
GREEDY: Fields = {}
TOP_P = {"temperature": 0.6, "top_p": 0.9}
# So many sequences, each with this many tokens from that position: (count, position, length).
Runs = list[tuple[int, int, int]]

# Six deviations of the rounding of both operands, as in the tests, by the type of the activations.
MOST_PRODUCT_ERROR = {"f16": 6 * 2**-11, "int8": 6 * 3 / 127 / 6**0.5, "fp8": 6 / 8 / 6**0.5}


@dataclass(frozen=True)
class Layer:
    name: str
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    inner: int  # of the MLP, or of one expert
    vocabulary: int
    experts: int = 0
    choices: int = 0

    def products(self) -> dict[str, Fields]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        reads, writes = {"columns": self.hidden, "normed": True}, {"accumulate": True}
        attention: dict[str, Fields] = {
            "qkv": {"rows": [queries, keys, keys], **reads},
            "out": {"rows": [self.hidden], "columns": queries, **writes},
        }
        mlp: dict[str, Fields] = {
            "up": {"rows": [self.inner, self.inner], "gated": True, **reads},
            "down": {"rows": [self.hidden], "columns": self.inner, **writes},
        }
        return attention if self.experts else attention | mlp


LLAMA = Layer("llama", 4096, 32, 8, 128, 14336, 128256)
QWEN = Layer("qwen", 2048, 32, 4, 128, 768, 151936, experts=128, choices=8)
SMALL_LLAMA = Layer("llama", 256, 2, 1, 128, 1024, 2000)
SMALL_QWEN = Layer("qwen", 128, 2, 1, 128, 64, 2000, experts=8, choices=2)


def layers(visit: Visit) -> tuple[Layer, Layer]:
    """A dense one and a mixture."""
    return visit.pick((LLAMA, QWEN), (SMALL_LLAMA, SMALL_QWEN))


def model_folder(visit: Visit, name: str) -> Path:
    small = {"llama": "llama", "qwen": "qwen3_moe"}[name]
    return visit.pick(bundle.SHAPES / FOLDERS[name], bundle.FIXTURES / "models" / small)


def shallow_folder(visit: Visit, name: str) -> str:
    """The model's first eight layers, for when loading all would tell nothing more."""
    config = json.loads((model_folder(visit, name) / "config.json").read_text())
    config["num_hidden_layers"] = min(config["num_hidden_layers"], 8)
    folder = visit.scratch / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def model(visit: Visit, name: str, **changes: object) -> Fields:
    return {
        "folder": str(model_folder(visit, name)),
        "format": FORMAT,
        "context": visit.pick(33024, 256),
        "max_batch": visit.pick(128, 20),
        "step_tokens": visit.pick(2048, 128),
        **changes,
    }


def patience(loaded: Fields) -> float:
    """Case.seconds. Any case may be the one that loads its model."""
    return 110 if loaded["folder"].endswith(FOLDERS["qwen"]) else 40


def name_of(runs: Runs) -> str:
    return "+".join(f"{count}x{length}@{position}" for count, position, length in runs)


@dataclass(frozen=True)
class Operations:
    """Makes cases that are timed for `seconds`, or that run once if that is 0."""

    gpu: Fields
    seconds: float
    patience: float = 20  # Case.seconds

    def case(self, name: str, kind: str, **spec: object) -> Case:
        return Case(
            name, {"kind": kind, "gpu": self.gpu, "seconds": self.seconds, **spec}, self.patience
        )

    def product(
        self,
        layer: Layer,
        matrix: str,
        tokens: int,
        form: str = FORMAT,
        most_tokens: int = 0,
        checked: bool = False,
        **options: object,
    ) -> Case:
        """Neighbouring cases that differ only in `tokens` and `options` share their data."""
        variant = [f"{key}={value}" for key, value in options.items()]
        gpu: Fields = {**self.gpu, **options}
        spec: Fields = {
            "product": layer.products()[matrix] | {"format": form, "tokens": most_tokens or tokens},
            "tokens": tokens,
            # Opening cuBLASLt takes longer than timing a fused kernel.
            "gpu": gpu | {"cublas": gpu.get("kernel", "cublas") == "cublas"},
        }
        if checked:
            spec["most_error"] = MOST_PRODUCT_ERROR[gpu.get("activations", "f16")]
        name = "/".join([f"{layer.name}_{matrix}", form, str(tokens), *variant])
        return self.case(name, "product", **spec)

    def cublas(self, layer: Layer, matrix: str, tokens: int) -> Case:
        product = layer.products()[matrix] | {"format": "bf16", "tokens": tokens}
        return self.case(f"{layer.name}_{matrix}/cublaslt/{tokens}", "cublas", product=product)

    def attention(self, layer: Layer, runs: Runs) -> Case:
        shape = {"heads": layer.heads, "kv_heads": layer.kv_heads, "head_size": layer.head_size}
        return self.case(f"{layer.name}_attention/{name_of(runs)}", "attention", runs=runs, **shape)

    def experts(self, layer: Layer, tokens: int) -> Case:
        return self.case(
            f"{layer.name}_experts/{tokens}",
            "experts",
            format=FORMAT,
            tokens=tokens,
            experts=layer.experts,
            choices=layer.choices,
            width=layer.hidden,
            size=layer.inner,
        )

    def sample(self, layer: Layer, rows: int, sampling: Fields) -> Case:
        name = f"{layer.name}_sample/{'top_p' if sampling else 'greedy'}/{rows}"
        return self.case(name, "sample", rows=rows, vocabulary=layer.vocabulary, sampling=sampling)
