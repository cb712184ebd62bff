"""Compares the folder's results with the speed targets for an H100. Every run ends with this."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from gpu_check.cases import FORMAT, LLAMA
from gpu_check.results import Fields
from gpu_check.visit import Case, Visit

# By tokens: how many times as fast as cuBLASLt in bf16 a layer's products should be.
PRODUCT_TARGETS = {1: 3.0, 8: 3.0, 16: 3.0, 17: 1.0, 64: 1.0, 65: 1.0, 128: 1.0}
PRODUCT_TARGETS |= {129: 0.75, 256: 0.75, 512: 0.75, 1024: 0.75, 4096: 0.9}
BYTE_TARGETS = {256: 1.2, 1024: 1.2, 4096: 1.2}


def figures(lines: dict[str, Fields]) -> Iterator[tuple[str, float, Callable[[], float]]]:
    """Each target's name and value, and its figure, which raises KeyError if a line is missing."""

    def field(name: str, key: str) -> float:
        return float(lines[name][key])

    def layer_time(stage: str, case: str) -> float:
        return sum(field(f"{stage}/llama_{matrix}/{case}", "us") for matrix in LLAMA.products())

    def speedup(ours: str, stage: str, theirs: str) -> float:
        return layer_time(stage, theirs) / layer_time("kernels", f"{FORMAT}/{ours}")

    for streams, target in ((1, 450), (64, 10_000)):
        name = f"models/llama/requests/{streams}x128"
        yield f"decode_tokens_per_s/{streams}", target, partial(field, name, "decode_tokens_per_s")
    batches = [(str(tokens), tokens, least) for tokens, least in PRODUCT_TARGETS.items()]
    for kind in ("int8", "fp8"):
        batches += [(f"{n}/activations={kind}", n, least) for n, least in BYTE_TARGETS.items()]
    for ours, tokens, least in batches:
        yield (
            f"over_cublaslt/{ours}",
            least,
            partial(speedup, ours, "kernels", f"cublaslt/{tokens}"),
        )
    for tokens in (1, 8, 16):
        theirs = f"int4pack_mm/{tokens}"
        yield f"over_int4pack_mm/{tokens}", 1, partial(speedup, str(tokens), "peers", theirs)
    yield "dequantize_gb_per_s", 2600, partial(field, "kernels/dequantize", "gb_per_s")


def better_choices(lines: list[Fields]) -> Iterator[tuple[str, Fields]]:
    """The products of the sweep for which another choice beat the back end's by over 5%."""
    products = defaultdict(list)
    for line in lines:
        if line["stage"] == "sweep" and line["status"] == "passed":
            products["/".join(line["case"].split("/")[:3])].append(line)
    for name, variants in products.items():
        best = min(variants, key=lambda line: line["us"])
        gain = variants[0]["us"] / best["us"]
        if variants[0]["case"] == name and gain > 1.05:
            yield f"better_choice/{name}", {"best": best["case"][len(name) + 1 :], "value": gain}


def run(visit: Visit) -> None:
    """A missed target is no failure."""
    visit.stage = "targets"
    for name, result in list(better_choices(visit.results.added)):
        visit.record(Case(name), result)
    lines = visit.results.latest()
    alike = {k: line for k, line in lines.items() if ("simulated" in line) == visit.simulated}
    for name, target, figure in figures(alike):
        with contextlib.suppress(KeyError):
            value = figure()
            visit.record(Case(name), {"value": value, "target": target, "met": value >= target})
