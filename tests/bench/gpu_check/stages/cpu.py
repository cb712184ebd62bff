"""The CPU back end at several numbers of threads, and what the machine allows at each."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_check import bundle
from gpu_check.results import Fields
from gpu_check.running import Command, cores, run_command
from gpu_check.visit import Case, Visit

THREADS = (2, 4, 8, 16)
# Shape, format, streams, and the prompt's and the reply's tokens.
WORKS = (
    ("smollm2-135m", "int8", 1, 512, 128),
    ("llama-3.2-1b", "int4", 1, 256, 32),
    ("llama-3.2-1b", "int4", 16, 16, 16),
    ("llama3-8b", "int4", 1, 32, 8),
)


def cases(visit: Visit) -> Iterator[Case]:
    for threads in THREADS:
        yield Case(f"limits/{threads}", {"threads": threads, "megabytes": visit.pick(2000, 1)})
    for shape, form, streams, prompt, new in visit.pick(
        WORKS, (("smollm2-135m", "int4", 1, 4, 2),)
    ):
        flags = f"--quantize {form} --streams {streams} --prompt-tokens {prompt} --new-tokens {new}"
        for threads in THREADS:
            spec = {"threads": threads, "shape": shape, "flags": flags}
            yield Case(f"{shape}/{form}/{streams}x{prompt}/{threads}", spec, seconds=45)


def measure(visit: Visit, case: Case) -> Fields:
    threads = case.spec["threads"]
    if threads > cores():
        return {"skipped": f"this machine has {cores()} cores"}
    command: Command
    if "megabytes" in case.spec:
        command = [bundle.MACHINE_LIMITS, str(threads), str(case.spec["megabytes"])]
    else:
        flags = f"--json --random-weights --device cpu --threads {threads} --repeat 2"
        shape = bundle.SHAPES / case.spec["shape"]
        command = [bundle.BITSIFT, "bench", shape, *flags.split(), *case.spec["flags"].split()]
    return run_command(visit, case, command).json()


def run(visit: Visit) -> None:
    visit.run_each(cases(visit), lambda case: measure(visit, case))
