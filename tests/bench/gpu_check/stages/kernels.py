"""Each operation as the back end runs it, and cuBLASLt's products of the same shapes."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_check.cases import GREEDY, TOP_P, ZERO_POINT_FORMAT, Operations, Runs, layers
from gpu_check.running import run_gpu_bench
from gpu_check.visit import Case, Visit

TOKENS = (1, 8, 16, 17, 64, 65, 128, 129, 256, 512, 1024, 4096)
BYTE_TOKENS = (256, 1024, 4096)
OTHER_FORMATS = (ZERO_POINT_FORMAT, "q4_k", "nvfp4", "int4g32", "int8g32", "block_fp8")
ATTENTION: list[Runs] = [
    [(1, 127, 1)],
    [(1, 8191, 1)],
    [(64, 255, 1)],
    [(1, 0, 512)],
    [(1, 0, 4096)],
    [(1, 8191, 1), (62, 255, 1), (1, 0, 256)],
]
SMALL_ATTENTION: list[Runs] = [[(1, 40, 1)], [(1, 0, 20)]]
EXPERT_TOKENS = (1, 16, 64, 512, 2048)


def cases(visit: Visit) -> Iterator[Case]:
    timed = Operations(visit.gpu(), visit.pick(0.05, 0))
    llama, qwen = layers(visit)
    batches = visit.pick(TOKENS, (1, 17))
    has_fp8 = visit.device["architecture"] >= 89
    for matrix in llama.products():
        for tokens in batches:
            yield timed.product(llama, matrix, tokens, most_tokens=max(batches), checked=True)
        for kind in ["int8", "fp8"] if has_fp8 else ["int8"]:
            for tokens in visit.pick(BYTE_TOKENS, (17,)):
                yield timed.product(
                    llama, matrix, tokens, most_tokens=max(batches), checked=True, activations=kind
                )
        for tokens in batches:
            yield timed.cublas(llama, matrix, tokens)
    for runs in visit.pick(ATTENTION, SMALL_ATTENTION):
        yield timed.attention(llama, runs)
    for tokens in visit.pick(EXPERT_TOKENS, (1,)):
        yield timed.experts(qwen, tokens)
    for rows in visit.pick((1, 64), (1,)):
        yield from (timed.sample(llama, rows, sampling) for sampling in (GREEDY, TOP_P))
    yield timed.case("dequantize", "dequantize", side=llama.hidden)
    for form in OTHER_FORMATS:
        for matrix in llama.products():
            for tokens in visit.pick((1, 16, 128), (1,)):
                yield timed.product(llama, matrix, tokens, form, most_tokens=128, checked=True)


def run(visit: Visit) -> None:
    run_gpu_bench(visit, cases(visit))
