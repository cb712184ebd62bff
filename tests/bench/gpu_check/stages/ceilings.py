"""What this GPU can do at best: the constants of any model of a kernel's time."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_check.cases import Operations
from gpu_check.running import run_gpu_bench
from gpu_check.visit import Case, Visit

# Blocks on a multiprocessor, and a thread's loads: from 4 to 256 KiB in flight.
IN_FLIGHT = [(1, 1), (1, 2), (1, 4), (3, 2), (1, 8), (3, 4), (1, 16), (2, 8), (4, 8), (8, 8)]


def cases(visit: Visit) -> Iterator[Case]:
    make = Operations(visit.gpu(), visit.pick(0.05, 0), patience=8).case
    dram, l2 = visit.pick((2 << 30, visit.device["l2_bytes"] // 3), (2 << 20, 1 << 20))
    for memory, size, passes in (("dram", dram, 1), ("l2", l2, visit.pick(64, 2))):
        for blocks, loads in visit.pick(IN_FLIGHT, IN_FLIGHT[:2] if memory == "dram" else [(1, 1)]):
            spec = {"bytes": size, "passes": passes, "blocks_per_multiprocessor": blocks}
            yield make(f"{memory}_read/{blocks}x{loads}", "read", loads=loads, **spec)
    count = visit.pick(1 << 14, 16)
    yield make("l2_latency", "latency", bytes=1 << 20, count=count)
    yield make("dram_latency", "latency", bytes=visit.pick(1 << 29, 1 << 20), count=count)
    yield make("launch", "launch", dependent=False)
    yield make("dependent_launch", "launch", dependent=True)
    yield make("fence", "synchronization", atomic=False, count=count)
    yield make("atomic", "synchronization", atomic=True, count=count)
    side = visit.pick(8192, 64)
    square = {"rows": [side], "columns": side, "tokens": side, "format": "bf16"}
    yield make("bf16_gemm", "cublas", product=square)


def run(visit: Visit) -> None:
    run_gpu_bench(visit, cases(visit))
