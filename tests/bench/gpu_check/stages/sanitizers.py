"""Each class of kernel once, at a small size, under three of compute-sanitizer's tools."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_check import bundle
from gpu_check.cases import SMALL_LLAMA, SMALL_QWEN, TOP_P, ZERO_POINT_FORMAT, Operations
from gpu_check.results import Fields, shorten
from gpu_check.running import cores, gpu_bench, run_command, why_unusable
from gpu_check.visit import Case, Visit

TOOLS = ("memcheck", "racecheck", "synccheck")
# The back end checks CUDA's return codes itself, and some calls inside libraries fail by design.
FLAGS = ["--error-exitcode", "1", "--print-limit", "10", "--report-api-errors", "no"]
# Each sanitizer talks to its program on one of ten local ports.
MOST_LANES = 8


def short_list(visit: Visit, tool: str) -> Iterator[Case]:
    once = Operations(visit.gpu(), 0)
    for tokens in (1, 8, 16, 64, 128):
        yield once.product(SMALL_LLAMA, "down" if tokens > 1 else "up", tokens)
    yield once.product(SMALL_LLAMA, "qkv", 1, ZERO_POINT_FORMAT)
    yield once.product(SMALL_LLAMA, "down", 40, kernel="tiled", tile=64)
    yield once.product(SMALL_LLAMA, "up", 70, kernel="cublas")
    yield once.product(SMALL_LLAMA, "qkv", 200, "q4_k", kernel="hopper", tile=256)
    yield once.attention(SMALL_LLAMA, [(2, 300, 1)])
    yield once.attention(SMALL_LLAMA, [(1, 300, 1), (1, 0, 40)])
    yield once.experts(SMALL_QWEN, 40)
    # Routing, the head and sampling, in a graph.
    folder = str(bundle.FIXTURES / "models/qwen3_moe")
    model = {"folder": folder, "format": "int4", "context": 32, "max_batch": 2, "step_tokens": 32}
    # The self-check has batches in which some teams of warps have no work. Once others pass a named
    # barrier without them, racecheck reports even accesses on either side of a __syncthreads.
    model["self_check"] = tool != "racecheck"
    yield once.case("step", "step", model=model, runs=[(2, 5, 1)], sampling={}, times=1)
    yield once.sample(SMALL_LLAMA, 2, TOP_P)


def run(visit: Visit) -> None:
    cases = visit.chosen(
        Case(f"{tool}/{case.name}", case.spec | {"tool": tool}, seconds=45)
        for tool in TOOLS
        for case in short_list(visit, tool)
    )
    if not cases:
        return
    if unusable := why_unusable(visit, "compute-sanitizer", FLAGS):
        return visit.record(Case("all"), unusable)
    sanitizer = str(bundle.find_tool("compute-sanitizer"))

    def check(case: Case) -> Fields:
        command = [sanitizer, "--tool", case.spec["tool"], *FLAGS, *gpu_bench(visit, [case])]
        outcome = run_command(visit, case, command)
        # The output may still hold warnings.
        return outcome.failure or {"output": shorten(outcome.lines)}

    visit.run_each(cases, check, lanes=min(cores(), MOST_LANES))
