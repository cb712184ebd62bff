"""Running cases so that one that crashes or hangs costs only its own line."""

from __future__ import annotations

import json
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Union

from gpu_check import bundle
from gpu_check.process import OutOfTime, Process
from gpu_check.results import Fields, shorten
from gpu_check.visit import NOT_STARTED, Case, Visit

Command = Sequence[Union[str, Path]]
# The result that a line of output gives for a case, if it gives one.
Parser = Callable[[Case, str], Optional[Fields]]


def cores() -> int:
    return len(os.sched_getaffinity(0))


@dataclass
class Outcome:
    lines: list[str]
    failure: Fields  # empty if all went well

    def json(self) -> Fields:
        """The first object that starts a line, with the failure if there is one."""
        for i, line in enumerate(self.lines):
            if line.startswith("{"):
                found, _ = json.JSONDecoder().raw_decode("\n".join(self.lines[i:]))
                return {**found, **self.failure}
        return self.failure or {"error": "it printed no result", "output": shorten(self.lines)}


def ended_early(process: Process, lines: list[str]) -> Fields:
    last = f": {lines[-1][:200]}" if lines else ""
    return {"error": f"exit status {process.status()}{last}", "output": shorten(lines)}


def out_of_time(visit: Visit, lines: list[str]) -> Fields:
    if visit.has_time():
        return {"error": "it hung, or was too slow for its own limit", "output": shorten(lines)}
    return {"unfinished": "it was still running at the end", "output": shorten(lines)}


def finish(visit: Visit, case: Case, process: Process) -> Outcome:
    lines: list[str] = []
    try:
        for line in process.lines(visit.deadline(case)):
            lines.append(line)
    except OutOfTime:
        return Outcome(lines, out_of_time(visit, lines))
    return Outcome(lines, ended_early(process, lines) if process.status() else {})


def run_command(
    visit: Visit, case: Case, command: Command, environment: Mapping[str, str] | None = None
) -> Outcome:
    with Process(command, environment or visit.environment) as process:
        return finish(visit, case, process)


def await_result(visit: Visit, case: Case, process: Process, parse: Parser) -> tuple[Fields, bool]:
    """The next result, and whether it was the process that gave it."""
    lines: list[str] = []
    try:
        for line in process.lines(visit.deadline(case)):
            if (result := parse(case, line)) is not None:
                return result | ({"output": shorten(lines)} if lines else {}), True
            lines.append(line)
    except OutOfTime:
        return out_of_time(visit, lines), False
    return ended_early(process, lines), False


def parse_json_line(_: Case, line: str) -> Fields | None:
    return json.loads(line) if line.startswith('{"') and line.endswith("}") else None


def run_batch(
    visit: Visit,
    cases: Iterable[Case],
    command: Callable[[Sequence[Case]], Command],
    parse: Parser = parse_json_line,
    environment: Mapping[str, str] | None = None,
    failures_last: bool = False,
) -> None:
    """One process answers the cases in order. If it dies or hangs, the case that it was on fails,
    and a new process takes the rest. With `failures_last`, any failure gets a new process."""
    pending = deque(visit.chosen(cases))
    while pending and visit.has_time():
        with Process(command(pending), environment or visit.environment) as process:
            usable = True
            while pending and usable:
                case, start = pending.popleft(), time.monotonic()
                result, answered = await_result(visit, case, process, parse)
                visit.record(case, result | {"wall_seconds": round(time.monotonic() - start, 3)})
                usable = answered and not (failures_last and "error" in result)
            if usable and "error" in (failure := finish(visit, case, process).failure):
                visit.record(Case(f"exit after {case.name}"), failure)
    for case in pending:
        visit.record(Case(case.name), NOT_STARTED)


def write_specs(visit: Visit, cases: Iterable[Case]) -> Path:
    with tempfile.NamedTemporaryFile("w", dir=visit.scratch, delete=False) as file:
        file.writelines(json.dumps(case.spec) + "\n" for case in cases)
    return Path(file.name)


def gpu_bench(visit: Visit, cases: Iterable[Case]) -> Command:
    return [bundle.GPU_BENCH, write_specs(visit, cases)]


def run_gpu_bench(visit: Visit, cases: Iterable[Case]) -> None:
    run_batch(visit, cases, lambda pending: gpu_bench(visit, pending))


def why_unusable(visit: Visit, name: str, flags: Command) -> Fields:
    """Empty if a tool of the toolkit can watch an empty kernel. In some virtual machines it cannot,
    which says nothing about our own."""
    tool = bundle.find_tool(name)
    if tool is None:
        return {"skipped": f"{name} is not installed"}
    empty = Case("", {"kind": "launch", "dependent": False, "seconds": 0})
    failure = run_command(visit, empty, [tool, *flags, *gpu_bench(visit, [empty])]).failure
    if "error" in failure:
        return {"skipped": f"{name} fails on an empty kernel", "output": failure["output"]}
    return failure
