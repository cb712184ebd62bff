"""The stages, and the two runs that they make up."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gpu_check.stages import (
    ceilings,
    correctness,
    cpu,
    kernels,
    models,
    peers,
    profile,
    sanitizers,
    serving,
    sweep,
    tests,
)
from gpu_check.visit import Visit


@dataclass(frozen=True)
class Stage:
    run: Callable[[Visit], None]
    seconds: int
    needs_gpu: bool = True


# Each run has 530 seconds, which leaves 10 of nine minutes to stop in.
FIRST = {
    "ceilings": Stage(ceilings.run, 20),
    "tests": Stage(tests.run, 70),
    "correctness": Stage(correctness.run, 110),
    "models": Stage(models.run, 215),
    "timeline": Stage(models.run_timeline, 25),
    "serving": Stage(serving.run, 25),
    "sanitizers": Stage(sanitizers.run, 65),
}
SECOND = {
    "kernels": Stage(kernels.run, 75),
    "sweep": Stage(sweep.run, 145),
    "profile": Stage(profile.run, 160),
    "peers": Stage(peers.run, 45),
    "cpu": Stage(cpu.run, 105, needs_gpu=False),
}
STAGES = FIRST | SECOND | {"counts": Stage(profile.run_counts, 120)}
RUNS = {"first": list(FIRST), "second": list(SECOND)}
