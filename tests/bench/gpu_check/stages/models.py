"""The speed of whole models on random weights, and the timelines of their steps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gpu_check.cases import (
    GREEDY,
    TOP_P,
    ZERO_POINT_FORMAT,
    Runs,
    model,
    name_of,
    patience,
    shallow_folder,
)
from gpu_check.results import Fields
from gpu_check.running import run_gpu_bench
from gpu_check.visit import Case, Visit

STREAMS = (1, 8, 16, 17, 64, 128)


@dataclass(frozen=True)
class Loaded:
    """Makes the cases of one model, which stays loaded from each to the next."""

    name: str
    model: Fields
    gpu: Fields
    small: bool

    def case(self, name: str, kind: str, **spec: object) -> Case:
        common = {"kind": kind, "model": self.model, "gpu": self.gpu}
        return Case(f"{self.name}/{name}", common | spec, patience(self.model))

    def requests(self, streams: int, prompt: int, new: int = 128) -> Case:
        name = f"requests/{streams}x{prompt}"
        sizes = {"streams": streams, "prompt_tokens": prompt, "new_tokens": new}
        if self.small:
            sizes = {"streams": min(streams, 2), "prompt_tokens": 17, "new_tokens": 2}
        return self.case(name, "requests", repeat=2 if prompt <= 4096 else 1, **sizes)

    def step(self, runs: Runs, sampling: Fields = GREEDY, kind: str = "step") -> Case:
        name = f"{kind}/{name_of(runs)}" + ("/top_p" if sampling else "")
        times = 50 if all(length == 1 for _, _, length in runs) else 5
        if self.small:
            runs, times = [(min(n, 2), min(at, 20), min(length, 18)) for n, at, length in runs], 1
        return self.case(name, kind, runs=runs, sampling=sampling, times=times)


def load(
    visit: Visit, name: str, label: str = "", gpu: Fields | None = None, **changes: object
) -> Loaded:
    return Loaded(name + label, model(visit, name, **changes), gpu or visit.gpu(), visit.simulated)


def main_cases(loaded: Loaded) -> Iterator[Case]:
    for streams in STREAMS:
        yield loaded.requests(streams, 128)
    for prompt in (512, 4096, 32768):
        yield loaded.requests(1, prompt, new=16)
    # These are what the variants are compared with.
    yield from variant_cases(loaded)
    yield loaded.step([(1, 128, 1)], TOP_P)
    yield loaded.step([(64, 128, 1)], TOP_P)
    for streams in (8, 16, 17):
        yield loaded.step([(streams, 8191, 1)])
    for context in (128, 8191, 32767):
        yield loaded.step([(1, context, 1), (62, 128, 1), (1, 0, 256)])


def variant_cases(loaded: Loaded) -> Iterator[Case]:
    for runs in ([(1, 128, 1)], [(64, 128, 1)], [(1, 8191, 1)], [(1, 0, 2048)]):
        yield loaded.step(runs)


def cases(visit: Visit) -> Iterator[Case]:
    # The targets are for a tuned GPU, as users have it. The variants have the built-in kernels.
    tuned = visit.gpu(tune_seconds=visit.pick(20, 0))
    yield from main_cases(load(visit, "llama", gpu=tuned))
    yield from main_cases(load(visit, "qwen", gpu=tuned))
    for label, form in (("_zero_points", ZERO_POINT_FORMAT), ("_q4_k", "q4_k")):
        yield load(visit, "llama", label, tuned, format=form).requests(1, 128)
    for variant in (
        load(visit, "llama", "_untuned"),
        load(visit, "llama", "_full_head", full_head=True),
        load(visit, "llama", "_without_dependent_launch", visit.gpu(["dependent_launch"])),
        load(visit, "llama", "_without_graphs", visit.gpu(["graphs"])),
        load(visit, "llama", "_deterministic", visit.gpu(deterministic=True)),
    ):
        yield from variant_cases(variant)
    # Last, as it fills 64 GiB of cache. Twice the streams would fit no H100.
    large = load(visit, "llama").step([(64, 8191, 1)])
    if visit.simulated or visit.device["memory_bytes"] > 78 << 30:
        yield large


def run(visit: Visit) -> None:
    run_gpu_bench(visit, cases(visit))


def run_timeline(visit: Visit) -> None:
    steps: list[Runs] = [[(1, 128, 1)], [(8, 128, 1)], [(64, 128, 1)], [(1, 0, 2048)]]
    qwen = load(visit, "qwen", "_8_layers", folder=shallow_folder(visit, "qwen"))
    models = [load(visit, "llama"), qwen]
    run_gpu_bench(visit, [one.step(runs, kind="timeline") for one in models for runs in steps])
