"""Each of the tuner's candidates for a product, for each shape and batch: timed, and checked."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_check.cases import FORMAT, ZERO_POINT_FORMAT, Operations, layers
from gpu_check.running import run_gpu_bench
from gpu_check.visit import Case, Visit

TOKENS: tuple[int, ...] = tuple(2**power for power in range(13))
OTHER_FORMATS_TOKENS = (1, 16, 64, 512)


def cases(visit: Visit) -> Iterator[Case]:
    timed = Operations(visit.gpu(), visit.pick(0.01, 0))
    llama, qwen = layers(visit)
    plan = [(llama, FORMAT, TOKENS), (qwen, FORMAT, TOKENS)]
    plan += [(llama, form, OTHER_FORMATS_TOKENS) for form in (ZERO_POINT_FORMAT, "q4_k", "int8g32")]
    if visit.simulated:
        plan = [(llama, FORMAT, (1, 8, 65))]
    for layer, form, batches in plan:
        for matrix in layer.products():
            for tokens in batches:
                case = timed.product(layer, matrix, tokens, form, max(batches), checked=True)
                yield Case(case.name, case.spec | {"kind": "sweep"}, case.seconds)


def run(visit: Visit) -> None:
    run_gpu_bench(visit, cases(visit))
