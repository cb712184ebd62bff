"""The state that the stages of one run share."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from gpu_check.results import Fields, Results

T = TypeVar("T")


@dataclass(frozen=True)
class Case:
    """What makes one line of the results."""

    name: str
    spec: Fields = field(default_factory=dict)
    seconds: float = 30  # after which it counts as hung


@dataclass
class Visit:
    results: Results
    scratch: Path  # a temporary folder
    environment: dict[str, str]  # for our own programs
    only: re.Pattern[str] | None = None
    disabled: list[str] = field(default_factory=list)  # fast paths
    device: Fields = field(default_factory=dict)
    stage: str = ""
    stage_end: float = math.inf  # on the monotonic clock
    stopped_by: int = 0  # a signal

    @property
    def simulated(self) -> bool:
        return "ptxsim" in self.device.get("description", "")

    def pick(self, real: T, simulated: T) -> T:
        """A simulator gets small shapes."""
        return simulated if self.simulated else real

    def gpu(self, disable: Iterable[str] = (), **options: object) -> Fields:
        """Options for the CUDA back end, as gpu_bench takes them."""
        return {"disable": sorted({*self.disabled, *disable}), **options}

    def chosen(self, cases: Iterable[Case]) -> list[Case]:
        return [c for c in cases if not self.only or self.only.search(f"{self.stage}/{c.name}")]

    def end(self) -> float:
        return -math.inf if self.stopped_by else self.stage_end

    def has_time(self) -> bool:
        return time.monotonic() < self.end()

    def deadline(self, case: Case) -> Callable[[], float]:
        """For a case that starts now."""
        limit = time.monotonic() + case.seconds * self.pick(1, 10)
        return lambda: min(limit, self.end())

    def record(self, case: Case, result: Fields) -> None:
        """A result passed, unless it gives a reason under "error", "unfinished" or "skipped"."""
        figures = dict(result)
        line: Fields = {"stage": self.stage, "case": case.name, "status": "passed"}
        for key in ("skipped", "unfinished", "error"):
            if key in figures:
                line |= {"status": "failed" if key == "error" else key, "reason": figures.pop(key)}
        if self.simulated:
            line["simulated"] = True
        self.results.add(figures | line | ({"spec": case.spec} if case.spec else {}))

    def run_each(
        self, cases: Iterable[Case], run: Callable[[Case], Fields], lanes: int = 1
    ) -> None:
        """Records what `run` gives for each of the chosen cases, `lanes` at a time."""

        def run_one(case: Case) -> None:
            start = time.monotonic()
            try:
                result = run(case) if self.has_time() else NOT_STARTED
            except Exception as error:
                result = {"error": repr(error)}
            self.record(case, result | {"wall_seconds": round(time.monotonic() - start, 3)})

        in_parallel(run_one, self.chosen(cases), lanes)


NOT_STARTED = {"unfinished": "there was no time to start it"}


def in_parallel(work: Callable[[T], None], items: Iterable[T], lanes: int) -> None:
    with ThreadPoolExecutor(lanes) as pool:
        list(pool.map(work, items))
