"""Compares the folder's results with the speed targets for an H100. Every run ends with this."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from gpu_check.cases import FORMAT, LLAMA, name_of
from gpu_check.results import Fields
from gpu_check.visit import Case, Visit

# By tokens: how many times as fast as cuBLASLt in bf16 a layer's products should be.
PRODUCT_TARGETS = {1: 3.0, 8: 3.0, 16: 3.0, 17: 1.0, 64: 1.0, 65: 1.0, 128: 1.0}
PRODUCT_TARGETS |= {129: 0.75, 256: 0.75, 512: 0.75, 1024: 0.75, 4096: 0.9}
BYTE_TARGETS = {256: 1.2, 1024: 1.2, 4096: 1.3}
# By model and streams, in tokens a second.
DECODE_TARGETS = {("llama", 1): 580, ("llama", 64): 18_000, ("qwen", 1): 700}
DECODE_TARGETS |= {("llama_zero_points", 1): 540, ("llama_q4_k", 1): 540}
PREFILL_TOKENS, PREFILL_SECONDS = 4096, 0.1


def figures(lines: dict[str, Fields]) -> Iterator[tuple[str, float, Callable[[], float]]]:
    """Each target's name and value, and its figure, which raises KeyError if a line is missing."""

    def field(name: str, key: str) -> float:
        return float(lines[name][key])

    def layer_time(stage: str, case: str) -> float:
        return sum(field(f"{stage}/llama_{matrix}/{case}", "us") for matrix in LLAMA.products())

    def speedup(ours: str, stage: str, theirs: str) -> float:
        return layer_time(stage, theirs) / layer_time("kernels", f"{FORMAT}/{ours}")

    def over_sdpa(runs: str) -> float:
        theirs = [field(f"peers/llama_attention/{one}/{runs}", "us") for one in ("flash", "cudnn")]
        return min(theirs) / field(f"kernels/llama_attention/{runs}", "us")

    for (model, streams), target in DECODE_TARGETS.items():
        figure = partial(field, f"models/{model}/requests/{streams}x128", "decode_tokens_per_s")
        yield f"decode_tokens_per_s/{model}/{streams}", target, figure
    figure = partial(field, f"models/llama/requests/1x{PREFILL_TOKENS}", "prefill_tokens_per_s")
    yield "prefill_tokens_per_s/llama", PREFILL_TOKENS / PREFILL_SECONDS, figure
    yield "over_sdpa/prefill", 0.8, partial(over_sdpa, name_of([(1, 0, PREFILL_TOKENS)]))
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
    """The products of the sweep for which another choice beat the built-in one by over 5%."""
    for line in lines:
        if line["stage"] == "sweep" and line["status"] == "passed" and "candidates" in line:
            best = min(line["candidates"], key=lambda one: one["us"])
            gain = line["candidates"][0]["us"] / best["us"]
            if gain > 1.05:
                yield f"better_choice/{line['case']}", {"best": best["name"], "value": gain}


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
