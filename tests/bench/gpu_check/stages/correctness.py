"""Whole models at full size, where kernels really overlap, with the fast paths on and off."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_check.cases import Runs, model, name_of, patience, shallow_folder
from gpu_check.results import Fields
from gpu_check.running import run_gpu_bench
from gpu_check.visit import Case, Visit, in_parallel

# A token's error is the norm of its logits' difference over their own norm: 1.4 if unrelated.
# Llama has 128 products in a row. Each adds a rounding of 2^-11, and six deviations are allowed.
MOST_F16_ERROR = 6 * 2**-11 * 128**0.5
# The CPU rounds activations to 8 bits, and in a mixture any rounding changes some experts.
MOST_COARSE_ERROR = 0.25

# One step for each kernel and tile, then a prompt, and a long context beside a chunk.
STEPS: list[Runs] = [
    *([(streams, 40, 1)] for streams in (1, 8, 16, 17, 64, 128)),
    [(1, 8191, 1)],
    [(4, 0, 512)],
    [(1, 8191, 1), (15, 200, 1), (1, 512, 256)],
]
CPU_STEPS: list[Runs] = [[(1, 100, 1)], [(8, 9, 1)], [(3, 10, 22)]]
SMALL_STEPS: list[Runs] = [[(1, 20, 1)], [(3, 5, 1)], [(1, 30, 1), (1, 0, 20)]]


def sized(visit: Visit, name: str, **changes: object) -> Fields:
    """Up to six models are on the GPU at once, so each has only the cache that STEPS need."""
    return model(
        visit, name, kv_cache_mb=visit.pick(1600, 4), context=visit.pick(8192, 256), **changes
    )


def agreement(
    visit: Visit,
    name: str,
    loaded: Fields,
    other: object,
    most_error: float,
    steps: list[Runs] = STEPS,
) -> Case:
    sides = {"model": loaded, "gpu": visit.gpu(), "other": other}
    spec = {"kind": "agreement", "most_error": most_error, "steps": visit.pick(steps, SMALL_STEPS)}
    return Case(name, spec | sides, patience(loaded))


def exact_cases(visit: Visit, name: str) -> Iterator[Case]:
    loaded = sized(visit, name)
    serial = visit.gpu(["dependent_launch", "graphs"])
    yield agreement(visit, f"{name}/same_bits_without_overlap", loaded, serial, 0)
    for streams, times in visit.pick([(1, 1000), (8, 1000), (64, 250)], [(2, 3)]):
        runs = [(streams, visit.pick(130, 20), 1)]
        spec = {
            "kind": "repeats",
            "model": loaded,
            "gpu": visit.gpu(),
            "runs": runs,
            "times": times,
        }
        yield Case(f"{name}/repeats/{name_of(runs)}", spec, patience(loaded))


def other_cases(visit: Visit) -> Iterator[Case]:
    llama = sized(visit, "llama")
    portable = visit.gpu(["graphs"], portable=True, cublas=False)
    yield agreement(visit, "llama/portable", llama, portable, MOST_F16_ERROR)
    for path in ("dependent_launch", "graphs"):
        yield agreement(visit, f"llama/same_bits_without_{path}", llama, visit.gpu([path]), 0)
    yield agreement(visit, "llama/cpu", llama, "cpu", MOST_COARSE_ERROR, CPU_STEPS)
    qwen = sized(visit, "qwen", folder=shallow_folder(visit, "qwen"))
    yield agreement(visit, "qwen_8_layers/portable", qwen, portable, MOST_COARSE_ERROR)
    yield agreement(visit, "qwen_8_layers/cpu", qwen, "cpu", MOST_COARSE_ERROR, CPU_STEPS)


def run(visit: Visit) -> None:
    # Loading keeps the host busy and leaves the GPU idle.
    lanes = [exact_cases(visit, "llama"), exact_cases(visit, "qwen"), other_cases(visit)]
    in_parallel(lambda cases: run_gpu_bench(visit, cases), lanes, len(lanes))
