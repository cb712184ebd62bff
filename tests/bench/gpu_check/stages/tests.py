"""The tests that carry the label gpu, in shards, with a line for each test."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpu_check import bundle
from gpu_check.results import Fields
from gpu_check.running import Command, cores, run_batch, run_command
from gpu_check.visit import Case, Visit, in_parallel

MOST_SHARDS = 16
VERDICTS: dict[str, Fields] = {
    "OK": {},
    "FAILED": {"error": "an expectation was not met"},
    "SKIPPED": {"skipped": "it does not apply to this device"},
}


def parse_listing(lines: list[str]) -> Iterator[str]:
    suite = ""
    for line in lines:
        if match := re.match(r"(\S+\.)(  #|$)", line):
            suite = match[1]
        elif match := re.match(r"  (\S+)", line):
            yield suite + match[1]


def parse_verdict(case: Case, line: str) -> Fields | None:
    match = re.search(rf"\[ +(OK|FAILED|SKIPPED) +\] {re.escape(case.name)}[ ,]", line)
    return VERDICTS[match[1]] if match else None


def run_program(visit: Visit, program: Path) -> None:
    listing = Case(program.name)
    listed = run_command(visit, listing, [program, "--gtest_list_tests"])
    if listed.failure:
        return visit.record(listing, listed.failure)
    # Scenarios are parts of other tests. The other disabled ones are slow under a simulator.
    left_out = "DISABLED_" if visit.simulated else "Scenario.DISABLED_"
    names = [name for name in parse_listing(listed.lines) if left_out not in name]
    cases = visit.chosen(Case(name, seconds=40) for name in names)

    def command(pending: Sequence[Case]) -> Command:
        chosen = ":".join(case.name for case in pending)
        return [program, "--gtest_also_run_disabled_tests", f"--gtest_filter={chosen}"]

    # A fault on the GPU would fail every later test of its process.
    shards = min(cores(), MOST_SHARDS)
    in_parallel(
        lambda i: run_batch(visit, cases[i::shards], command, parse_verdict, failures_last=True),
        range(shards),
        shards,
    )


def run(visit: Visit) -> None:
    for program in sorted(bundle.TESTS.iterdir()):
        run_program(visit, program)
