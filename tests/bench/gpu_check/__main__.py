"""The command line, and the schedule of the stages."""

from __future__ import annotations

import argparse
import re
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from gpu_check import bundle
from gpu_check.results import Results
from gpu_check.stages import RUNS, STAGES, device, targets
from gpu_check.visit import Case, Visit

FAST_PATHS = ("dependent_launch", "wgmma", "graphs")


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="gpu-check",
        description="Tests and measures bitsift on this machine's first GPU, with no network.",
        epilog=" ".join(f"The {run} run is {', '.join(names)}." for run, names in RUNS.items()),
    )
    parser.add_argument("folder", type=Path, help="where the results are appended")
    parser.add_argument(
        "stages", nargs="*", metavar="stage", help="first, second or a stage; both runs by default"
    )
    parser.add_argument("--only", type=pattern, metavar="REGEX", help="the STAGE/CASE to run")
    parser.add_argument("--seconds", type=float, help="to share among the stages")
    parser.add_argument(
        "--disable",
        action="append",
        default=[],
        choices=FAST_PATHS,
        help="measure without this fast path; the tests and the server keep it",
    )
    arguments = parser.parse_intermixed_args()
    names = [name for given in arguments.stages or RUNS for name in RUNS.get(given, [given])]
    if unknown := [name for name in names if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}: choose from {', '.join([*RUNS, *STAGES])}")
    if arguments.seconds is not None and not arguments.seconds > 0:
        parser.error("--seconds must be above 0")
    arguments.stages = list(dict.fromkeys(names))
    return arguments


def run_stages(visit: Visit, names: list[str], start: float, seconds: float | None) -> None:
    """Each stage ends by a fixed second, so a quick one leaves its time to the next."""
    planned = sum(STAGES[name].seconds for name in names)
    visit.stage_end = time.monotonic()
    left = (seconds or visit.pick(1, 10) * planned) - (visit.stage_end - start)
    for name in names:
        if visit.stopped_by:
            return
        visit.stage = name
        visit.stage_end += left * STAGES[name].seconds / planned
        try:
            STAGES[name].run(visit)
        except Exception as error:
            visit.record(Case("all"), {"error": repr(error), "output": traceback.format_exc()})


def main() -> int:
    start = time.monotonic()
    arguments = parse_arguments()
    try:
        results = Results(arguments.folder)
        bundle.unpack()
    except OSError as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        environment = bundle.program_environment()
        visit = Visit(results, Path(scratch), environment, arguments.only, arguments.disable)
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(stop, lambda number, _: setattr(visit, "stopped_by", number))
        device.run(visit)
        names = [name for name in arguments.stages if visit.device or not STAGES[name].needs_gpu]
        before = len(results.added)
        run_stages(visit, names, start, arguments.seconds)
        if arguments.only and names and len(results.added) == before and not visit.stopped_by:
            visit.record(Case("all"), {"error": "--only matches no case"})
        targets.run(visit)
    results.summarize()
    return 128 + visit.stopped_by if visit.stopped_by else int(not results.all_well())


if __name__ == "__main__":
    sys.exit(main())
