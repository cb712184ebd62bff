"""Runs a benchmark under ptxsim, and gives the counts of its kernels."""

import json
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MULTIPROCESSORS, CLOCK, BYTES_A_SECOND, FLOPS = 132, 1.755e9, 3.0e12, 8.0e14


@dataclass
class Figure:
    name: str
    value: float
    limit: float
    is_floor: bool = False

    def holds(self) -> bool:
        return self.value >= self.limit if self.is_floor else self.value <= self.limit

    def __str__(self) -> str:
        return f"{self.name} {self.value:.3f}" + ("" if self.holds() else f" (LIMIT {self.limit})")


# The names of cases, each with its figures.
Report = Iterator[tuple[str, list[Figure]]]


def profile(program: str, case: str, *options: str) -> dict[str, Counter[str]]:
    """Of a case of kernel_bench."""
    command = [program, "--device=cuda", "--once", f"--benchmark_filter={case}", *options]
    return profile_command(command)


def profile_command(command: list[str], **variables: str) -> dict[str, Counter[str]]:
    """Each kernel's counts, summed over its launches, and its bounds in microseconds."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "profile"
        settings = {"PTXSIM_PROFILE": str(file), "PTXSIM_ARCH": "90", "PTXSIM_RACES": "0"}
        subprocess.run(
            command,
            env=os.environ | settings | variables,
            check=True,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        launched = [json.loads(line) for line in file.read_text().splitlines()]
    kernels: dict[str, Counter[str]] = {}
    for kernel in launched:
        name = kernel.pop("kernel")
        busy = min(MULTIPROCESSORS, kernel["blocks"] / kernel["launches"])
        moved = kernel["distinct_bytes_read"] + kernel["distinct_bytes_written"]
        wavefronts = kernel["shared_wavefronts"] + kernel["async_shared_bytes"] / 128
        kernels.setdefault(name, Counter()).update(
            kernel
            | {
                "moved": moved,
                "memory": 1e6 * moved / BYTES_A_SECOND,
                "issue": 1e6 * kernel["warp_instructions"] / (4 * busy * CLOCK),
                "shared": 1e6 * wavefronts / (busy * CLOCK),
                "tensor": 1e6 * kernel["matrix_flops"] / (FLOPS * busy / MULTIPROCESSORS),
            }
        )
    return kernels


def total_of(kernels: dict[str, Counter[str]], names: str) -> Counter[str]:
    """Adds up the kernels whose names match a pattern, of which there must be some."""
    matching = [counts for name, counts in kernels.items() if re.search(names, name)]
    if not matching:
        raise LookupError(f"no kernel matches {names}, among {list(kernels)}")
    return sum(matching, Counter())


def count(program: str, case: str, names: str) -> Counter[str]:
    return total_of(profile(program, case), names)
